"""Process-wide choices that make CPU steps faster. The kernels are chosen as TensorFlow loads."""

import ctypes
import logging
import os
import platform
import sys

_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
_MALLOC_SIZES = {  # Each with its number for `mallopt`.
    "trim_threshold": (-1, 256 << 20),
    "top_pad": (-2, 64 << 20),  # A thread's heaps have this size. With less, they are freed.
    "mmap_threshold": (-3, 32 << 20),  # The most that glibc takes.
}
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
    if _is_glibc() and _TUNABLES not in os.environ:
        os.environ[_TUNABLES] = _HUGE_PAGES


def stop_asking_for_huge_pages() -> None:
    """Call it in that process, whose own children may be any programs."""
    if os.environ.get(_TUNABLES) == _HUGE_PAGES:
        del os.environ[_TUNABLES]


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _keep_freed_memory() -> None:
    """glibc hands a step's activations back to the system, which zeroes them for the next."""
    tunables = os.environ.get(_TUNABLES, "")
    for name, (number, size) in _MALLOC_SIZES.items():
        is_set = f"MALLOC_{name.upper()}_" in os.environ or f"glibc.malloc.{name}=" in tunables
        if _is_glibc() and not is_set:
            ctypes.CDLL(None).mallopt(number, size)
