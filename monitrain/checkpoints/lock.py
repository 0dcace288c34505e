"""One writer for each run directory."""

import gc
import os
import weakref

import filelock

from monitrain import files
from monitrain.errors import CheckpointError

_held = weakref.WeakValueDictionary[tuple[int, str], "WriterLock"]()  # By process and directory.


class WriterLock:
    """The operating system's lock, which dies with its process. A URL is locked in-process only."""

    def __init__(self, directory: str) -> None:
        is_url = files.is_url(directory)
        self._key = (os.getpid(), directory if is_url else os.path.realpath(directory))
        if self._key in _held:
            gc.collect()  # The holder may be a session that nothing refers to any more.
        if _held.setdefault(self._key, self) is not self:
            raise CheckpointError(
                f"Another run is writing to {directory}: a session in this same process is still "
                "open. Close it first. A session that only reads needs save_checkpoint_secs=None."
            )
        self._file: filelock.BaseFileLock | None = None
        try:
            if not is_url:
                self._file = filelock.FileLock(files.join(directory, ".lock"), thread_local=False)
                self._file.acquire(blocking=False)
        except filelock.Timeout:
            raise CheckpointError(
                f"Another run is writing to {directory}. Stop it, or give this run a directory "
                "of its own. Evaluating and inspecting are possible while it runs."
            ) from None
        finally:
            if not (is_url or (self._file and self._file.is_locked)):
                del _held[self._key]  # A traceback may keep this object alive.

    def release(self) -> None:
        if self._file is not None:
            self._file.release()
        del _held[self._key]
