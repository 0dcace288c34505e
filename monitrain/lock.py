"""One writer for each directory of a run or a sweep."""

import errno
import gc
import itertools
import os
import threading
import time
import uuid
import weakref

import filelock

from monitrain import files
from monitrain.errors import CheckpointError

_NO_LOCKS = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP}
RENEW_SECS = 1.0
EXPIRE_SECS = 10.0

_held = weakref.WeakValueDictionary[tuple[int, str], "WriterLock"]()  # By process and directory.


class WriterLock:
    """The operating system's lock, which dies with its process, or a lease where there is none.

    A URL is locked only within this process.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._directory = directory = os.fspath(directory)
        is_url = files.is_url(directory)
        self._key = (os.getpid(), directory if is_url else os.path.realpath(directory))
        if self._key in _held:
            gc.collect()  # The holder may be a session that nothing refers to any more.
        if _held.setdefault(self._key, self) is not self:
            raise CheckpointError(
                f"Another run is writing to {directory}: a session in this same process is still "
                "open. Close it first. A session that only reads needs save_checkpoint_secs=None."
            )
        try:
            self._file = None if is_url else _acquire(self._key[1])
        except BaseException:
            del _held[self._key]  # A traceback may keep this object alive.
            raise

    def check(self) -> None:
        """Raise if another process has taken over, as it can while this one is suspended."""
        if isinstance(self._file, _Lease) and not self._file.is_ours():
            raise _in_use(self._directory)

    def release(self) -> None:
        if self._file is not None:
            self._file.release()
        del _held[self._key]


def _in_use(directory: str) -> CheckpointError:
    return CheckpointError(
        f"Another run is writing to {directory}. Stop it, or give this run a directory of its "
        "own. Evaluating and inspecting are possible while it runs."
    )


def _acquire(directory: str) -> "filelock.BaseFileLock | _Lease":
    # The library's own fallback is a marker file, which would outlive a job killed on another node.
    path = os.path.join(directory, ".lock")
    lock = filelock.FileLock(path, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise _in_use(directory) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return _Lease(directory)
    return lock


class _Lease:
    """A file that its holder keeps changing. One that has stopped changing may be taken over."""

    def __init__(self, directory: str) -> None:
        self._path = os.path.join(directory, ".lease")
        self._token = uuid.uuid4().hex.encode()
        if (found := files.read(self._path)) is not None:
            deadline = time.monotonic() + EXPIRE_SECS  # Machines' clocks need not agree.
            while time.monotonic() < deadline and files.read(self._path) == found:
                time.sleep(RENEW_SECS / 4)
            if files.read(self._path) not in (found, None):
                raise _in_use(directory)
        files.replace(self._path, self._token, synced=False)
        self._released = threading.Event()
        arguments = (weakref.ref(self), self._released)  # A forgotten lease must expire.
        self._thread = threading.Thread(target=_keep_renewing, args=arguments, daemon=True)
        self._thread.start()

    def is_ours(self) -> bool:
        return (files.read(self._path) or self._token).startswith(self._token)

    def renew(self, count: int) -> None:
        try:
            if self.is_ours():
                files.replace(self._path, b"%s %d" % (self._token, count), synced=False)
        except OSError:
            pass  # The next save reports a disk that is full or out of reach.

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        if self.is_ours():
            files.remove(self._path)


def _keep_renewing(reference: "weakref.ref[_Lease]", released: threading.Event) -> None:
    for count in itertools.count():
        if released.wait(RENEW_SECS) or (lease := reference()) is None:
            return
        lease.renew(count)
        del lease
