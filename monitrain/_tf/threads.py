"""How many threads kernels may split their work among."""

import copy
import ctypes
from collections.abc import Callable

import tensorflow as tf
from tensorflow.python.client import _pywrap_tf_session as c_library

from monitrain._tf.compiler import session_config

NO_LIMIT = 1_000_000  # What TensorFlow starts each thread with.

_library = ctypes.PyDLL(c_library.__file__)
_SHARES_POOL = "_ZN10tensorflow11LocalDevice22use_global_threadpool_E"

# For the kernels that this thread runs. None where TensorFlow's build does not export it.
limit_threads: Callable[[int], None] | None = getattr(
    _library, "_ZN10tensorflow26SetPerThreadMaxParallelismEi", None
)
HAS_OWN_POOLS = hasattr(_library, _SHARES_POOL)


class SideSession(tf.compat.v1.Session):
    """An empty session like `owner`, which runs `count` ops at a time, each on one thread.

    Its errors name the ops of `owner`. It needs `HAS_OWN_POOLS`.
    """

    def __init__(self, owner: tf.compat.v1.Session, count: int) -> None:
        config = copy.deepcopy(session_config(owner))
        config.intra_op_parallelism_threads = 1
        config.inter_op_parallelism_threads, config.use_per_session_threads = count, True
        self._empty_graph = tf.Graph()
        # The setting is otherwise ignored by all but the first session of a process.
        shares_pool = ctypes.c_bool.in_dll(_library, _SHARES_POOL)
        before, shares_pool.value = shares_pool.value, False
        try:
            super().__init__(graph=self._empty_graph, config=config)
        finally:
            shares_pool.value = before
        self._graph = owner.graph  # Only Python looks here, for the op that an error names.
