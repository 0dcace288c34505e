"""Loading TensorFlow with fast kernels, and without the lines it prints on every start."""

import atexit
import contextlib
import ctypes
import faulthandler
import functools
import gc
import logging
import os
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import TextIO

from monitrain.compiler.kernels import use_fast_kernels

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_NOISE = re.compile(
    rb"^.*(?:WARNING: All log messages before absl::InitializeLog"
    rb"|oneDNN custom operations are on"
    rb"|Unable to register cu\w+ factory"
    rb"|failed call to cuInit.*(?:\(303\)|CUDA_ERROR_NO_DEVICE)).*\n"  # No driver, or no GPU.
    rb"(?:=== Source Location Trace.*\n|external/\S+:\d+\n|\n)*",
    re.MULTILINE,
)


def configure() -> None:
    """Make the settings that TensorFlow reads as it loads, unless the user has made them."""
    if "tensorflow" not in sys.modules:
        use_fast_kernels()
        os.environ.setdefault(_LOG_LEVEL, "2")
    if not _verbose():
        logging.getLogger("tensorflow").addFilter(_is_no_deprecation)


@functools.cache
def load_tensorflow() -> None:
    """Import TensorFlow and have it look for devices. Call this before anything imports it."""
    is_new = "tensorflow" not in sys.modules
    with quietly(), _never_collected() if is_new else contextlib.nullcontext():
        import tensorflow as tf

        tf.config.list_physical_devices()


@contextlib.contextmanager
def importing_tensorflow() -> Iterator[None]:
    """`quietly`, for a script's own import of TensorFlow.

    With no CUDA driver, the first search for devices prints an error, so it is made here. With a
    driver it must wait, as the script may yet set `CUDA_VISIBLE_DEVICES`.
    """
    with quietly(), _never_collected():
        yield
        import tensorflow as tf

        if tf.test.is_built_with_cuda() and not _has_cuda_driver():
            tf.config.list_physical_devices()


@contextlib.contextmanager
def _never_collected() -> Iterator[None]:
    """TensorFlow's objects live for ever, and searching them for garbage takes 0.2 s each time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # The program's own objects must still be finalised.
        if was_enabled:
            gc.enable()


def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Drop the known start-up lines, which no setting turns off, from standard error.

    Native code's output waits in a file until the block ends. Python's own is shown at once, and
    so is the place of a crash.
    """
    if _verbose():
        yield
        return
    with tempfile.TemporaryFile() as held:
        real, before = _real_stderr(), os.dup(2)
        try:
            with contextlib.ExitStack() as stack:
                if sys.stderr is sys.__stderr__:
                    stack.enter_context(contextlib.redirect_stderr(real))
                if not faulthandler.is_enabled():
                    faulthandler.enable(real)
                    stack.callback(faulthandler.disable)
                stack.enter_context(_dying_on_interrupt())
                os.dup2(held.fileno(), 2)
                yield
        finally:
            os.dup2(before, 2)
            os.close(before)
            held.seek(0)
            with open(2, "wb", closefd=False) as stderr:
                stderr.write(_NOISE.sub(b"", held.read()))


@functools.cache
def _real_stderr() -> TextIO:
    """It stays open, because log handlers that are made in `quietly` keep writing to it."""
    return open(os.dup(2), "w", buffering=1, errors="backslashreplace")


@contextlib.contextmanager
def _dying_on_interrupt() -> Iterator[None]:
    """A native module turns Ctrl-C into an ImportError, and there is nothing to save yet."""
    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if usual := usual and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        if usual and signal.getsignal(signal.SIGINT) is signal.SIG_DFL:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _verbose() -> bool:
    return os.environ.get(_LOG_LEVEL) in ("0", "1")


def _is_no_deprecation(record: logging.LogRecord) -> bool:
    """Whoever runs graph code knows that it is deprecated."""
    return " is deprecated" not in record.getMessage()
