"""Process-wide choices that make CPU steps faster. The kernels are chosen as TensorFlow loads."""

import ctypes
import logging
import os
import platform
import sys

_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_TUNABLES = "GLIBC_TUNABLES"
_HUGE_PAGES = "glibc.malloc.hugetlb=0x1"  # In hexadecimal, to tell it from a user's own setting.


def use_fast_kernels() -> None:
    """Have TensorFlow use oneDNN's CPU kernels. Call this before importing TensorFlow.

    They make convolutions about twice as fast, and TensorFlow leaves them off on many x86
    processors that support them. Results change by rounding only. On Linux it also has `malloc`
    keep freed memory for the next step. Whatever the environment already sets stays as it is.
    """
    _keep_freed_memory()
    if _ONEDNN in os.environ or platform.machine().lower() not in ("x86_64", "amd64"):
        return
    if "tensorflow" in sys.modules:
        logging.getLogger("monitrain").warning(
            "use_fast_kernels() cannot choose kernels, because TensorFlow is loaded already. Call "
            "it before `import tensorflow`, or set %s=1 in the environment.",
            _ONEDNN,
        )
    else:
        os.environ[_ONEDNN] = "1"


def ask_for_huge_pages() -> None:
    """Have the next process put its tensors in 2 MB pages. glibc reads this only as it starts."""
    if _may_tune_malloc():
        os.environ[_TUNABLES] = _HUGE_PAGES


def stop_asking_for_huge_pages() -> None:
    """Call it in that process, whose own children may be any programs."""
    if os.environ.get(_TUNABLES) == _HUGE_PAGES:
        del os.environ[_TUNABLES]


def _may_tune_malloc() -> bool:
    chosen = any(name.startswith(("MALLOC_", _TUNABLES)) for name in os.environ)
    return platform.libc_ver()[0] == "glibc" and not chosen


def _keep_freed_memory() -> None:
    """glibc hands a step's activations back to the system, which zeroes them for the next."""
    if _may_tune_malloc():
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it takes.
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        mallopt(_M_TOP_PAD, 64 << 20)  # A thread's heaps have this size. Less, and they are freed.
