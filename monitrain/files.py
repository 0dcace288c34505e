"""File operations for local paths and URLs alike. Only local files can be synced and linked.

A local path needs no TensorFlow, so a process that only starts runs never has to load it.
"""

import contextlib
import errno
import os
import sys
import uuid
from collections.abc import Iterator
from typing import Any

from monitrain.errors import CheckpointError

Path = str | os.PathLike[str]

_NO_SYNC = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


def _gfile() -> Any:
    import tensorflow as tf

    return tf.io.gfile


def _tf_errors(*names: str) -> tuple[type[Exception], ...]:
    """TensorFlow's errors of these names. Until it is loaded, nothing can raise one."""
    tf = sys.modules.get("tensorflow")
    return tuple(getattr(tf.errors, name) for name in names) if tf else ()


def _missing() -> tuple[type[Exception], ...]:
    return (FileNotFoundError, NotADirectoryError, *_tf_errors("NotFoundError"))


def is_url(path: str) -> bool:
    return "://" in path


def absolute(path: Path) -> str:
    """`path` in a form that a later change of working directory does not affect."""
    text = os.fspath(path)
    return text.rstrip("/") if is_url(text) else os.path.abspath(text)


def join(directory: str, *names: str) -> str:
    return "/".join((directory, *names)) if is_url(directory) else os.path.join(directory, *names)


def names_in(directory: str) -> list[str]:
    """What `directory` holds; nothing if there is no such directory."""
    try:
        names = _gfile().listdir(directory) if is_url(directory) else os.listdir(directory)
    except _missing():
        return []
    return [name.rstrip("/") for name in names]


def is_directory(path: str) -> bool:
    return bool(_gfile().isdir(path)) if is_url(path) else os.path.isdir(path)


def make_directory(path: str) -> None:
    if is_url(path):
        _gfile().makedirs(path)
    else:
        os.makedirs(path, exist_ok=True)


def read(path: str) -> bytes | None:
    """The file's bytes, or None if it does not exist."""
    try:
        # Python's own file holds on to one version of a file that a writer replaces meanwhile.
        with _gfile().GFile(path, "rb") if is_url(path) else open(path, "rb") as file:
            return file.read()
    except _missing():
        return None


def write(path: str, content: bytes) -> None:
    with _gfile().GFile(path, "wb") if is_url(path) else open(path, "wb") as file:
        file.write(content)


def sync(path: str) -> None:
    """Make a file's content, or a directory's list of names, survive a power cut."""
    if is_url(path) or os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NO_SYNC:  # Some shared folders and FUSE mounts have no such call.
            raise
    finally:
        os.close(descriptor)


def move(source: str, target: str) -> None:
    if is_url(source):
        _gfile().rename(source, target, overwrite=True)
    else:
        os.replace(source, target)


def link(source: str, target: str) -> None:
    """Give a file a second name, or a copy where the file system has no hard links."""
    try:
        os.link(source, target)
    except OSError:
        _gfile().copy(source, target, overwrite=True)
        sync(target)


def remove(path: str) -> None:
    delete = _gfile().remove if is_url(path) else os.remove
    with contextlib.suppress(*_missing()):
        delete(path)


def replace(path: str, content: bytes, scratch: str | None = None, *, synced: bool = True) -> None:
    """Write a file so that a reader, or a crash, finds either the old content or the new."""
    directory, name = os.path.split(path)
    draft = join(scratch or directory, f".{name}.{uuid.uuid4().hex}")
    try:
        write(draft, content)
        if synced:
            sync(draft)
        move(draft, path)
    except BaseException:
        remove(draft)
        raise
    if synced:
        sync(directory)


@contextlib.contextmanager
def explained(what: str, advice: str = "") -> Iterator[None]:
    """Turn a file system's error into a `CheckpointError` that says what could not be done."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, (OSError, *_tf_errors("OpError"))) or hasattr(error, "lost_task"):
            raise
        raise CheckpointError(f"Could not {what}: {reason(error)}. {advice}".strip()) from error


@contextlib.contextmanager
def session_runs(session: Any) -> Iterator[None]:
    """Let a cluster's lost task pass through `explained`, for the session to recover from.

    An object store that is down raises errors of the same types, but only after its own retries.
    """
    try:
        yield
    except _tf_errors("UnavailableError", "AbortedError") as error:
        if session.sess_str and "retry attempts failed" not in str(error):
            vars(error)["lost_task"] = True
        raise


def reason(error: Exception) -> str:
    """An error's cause, without the graph and stack that TensorFlow prints around it."""
    text = str(getattr(error, "message", error))
    lines = text.partition("[[{{node")[0].partition("[[node")[0].strip().splitlines()
    return lines[-1].strip().rstrip(".") if lines else type(error).__name__
