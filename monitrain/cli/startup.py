"""Loading TensorFlow with fast kernels, and without the lines it prints on every start."""

import contextlib
import functools
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator

from monitrain.compiler.kernels import use_fast_kernels

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_NOISE = (
    r"WARNING: All log messages before absl::InitializeLog"
    r"|oneDNN custom operations are on"
    r"|Unable to register cu\w+ factory"
    r"|failed call to cuInit.*(\(303\)|CUDA_ERROR_NO_DEVICE)"  # No driver, or no GPU.
)
_NOISE_TAIL = r"=== Source Location Trace|external/\S+:\d+$|$"
_FILTER = """
import re, sys
noise, tail = (re.compile(pattern.encode()) for pattern in sys.argv[1:])
dropped = False
for line in sys.stdin.buffer:
    dropped = noise.search(line) or (dropped and tail.match(line))
    if not dropped:
        sys.stderr.buffer.write(line)
        sys.stderr.flush()
"""


def configure() -> None:
    """Make the settings that TensorFlow reads as it loads, unless the user has made them."""
    if "tensorflow" not in sys.modules:
        use_fast_kernels()
        os.environ.setdefault(_LOG_LEVEL, "2")
    if not _verbose():
        logging.getLogger("tensorflow").addFilter(_is_news)


@functools.cache
def load_tensorflow() -> None:
    """Import TensorFlow and have it look for devices. Call this before anything imports it."""
    with quietly():
        import tensorflow as tf

        tf.config.list_physical_devices()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Drop the known start-up lines, which no setting turns off, from standard error.

    Another process filters them, so that the last words of a crash still get through.
    """
    if _verbose():
        yield
        return
    command = [sys.executable, "-I", "-S", "-c", _FILTER, _NOISE, _NOISE_TAIL]
    sieve = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    assert sieve.stdin
    original = os.dup(2)
    try:
        with sieve.stdin:
            os.dup2(sieve.stdin.fileno(), 2)
        with _dying_on_interrupt():
            yield
    finally:
        sys.stderr.flush()
        os.dup2(original, 2)
        os.close(original)
        # A process that the user's file started may keep the pipe open.
        with contextlib.suppress(subprocess.TimeoutExpired):
            sieve.wait(1)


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


def _is_news(record: logging.LogRecord) -> bool:
    """Whoever runs graph code knows that it is deprecated."""
    return " is deprecated" not in record.getMessage()
