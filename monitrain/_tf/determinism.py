"""TensorFlow's public API can turn deterministic ops on, but not off again."""

import contextlib
from collections.abc import Iterator

from tensorflow.python.framework import config


@contextlib.contextmanager
def deterministic_ops(wanted: bool) -> Iterator[None]:
    if not wanted or config.is_op_determinism_enabled():
        yield
        return
    config.enable_op_determinism()
    try:
        yield
    finally:
        config.disable_op_determinism()
