"""Keeps one build from seeing or changing the process's generators and Keras's name counters."""

import contextlib
import contextvars
import random
import threading
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from monitrain._tf.keras_lookups import lookups_in_graph
from monitrain._tf.model import fresh_keras_state, with_constant_seeds

# NumPy's and Python's generators are shared by all threads, so builds take turns.
_BUILD_LOCK = threading.RLock()
_IS_BUILDING = contextvars.ContextVar("isolated", default=False)


@contextlib.contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Seed Python, NumPy and so Keras, and leave all three as they were."""
    with (
        _BUILD_LOCK,
        fresh_keras_state(),
        tf.variable_creator_scope(with_constant_seeds),
        lookups_in_graph(tf.compat.v1.get_default_graph()),
    ):
        python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
        random.seed(seed)
        np.random.seed(seed if seed < 2**32 else divmod(seed, 2**32))
        token = _IS_BUILDING.set(True)
        try:
            yield
        finally:
            _IS_BUILDING.reset(token)
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def isolated_unless_building(seed: int) -> contextlib.AbstractContextManager[None]:
    """`isolated`, unless a build is under way whose names and generators must carry on."""
    return contextlib.nullcontext() if _IS_BUILDING.get() else isolated(seed)
