"""How many threads the kernels that this thread runs may split their work among."""

import ctypes
from collections.abc import Callable

from tensorflow.python.client import _pywrap_tf_session as c_library

NO_LIMIT = 1_000_000  # What TensorFlow starts each thread with.

# None where TensorFlow's build does not export it.
limit_threads: Callable[[int], None] | None = getattr(
    ctypes.PyDLL(c_library.__file__), "_ZN10tensorflow26SetPerThreadMaxParallelismEi", None
)
