"""One writer for each run directory."""

import weakref

import filelock

from monitrain.checkpoints import files
from monitrain.errors import CheckpointError

_held_urls = weakref.WeakValueDictionary[str, "WriterLock"]()


class WriterLock:
    """The operating system's lock, which dies with its process. A URL is locked in-process only."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._file: filelock.BaseFileLock | None = None
        if not self._acquire():
            raise CheckpointError(
                f"Another run is writing to {directory}. Stop it, or give this run a directory "
                "of its own. Evaluating and inspecting are possible while it runs."
            )

    def _acquire(self) -> bool:
        if files.is_url(self._directory):
            return _held_urls.setdefault(self._directory, self) is self
        self._file = filelock.FileLock(files.join(self._directory, ".lock"), thread_local=False)
        try:
            self._file.acquire(blocking=False)
        except filelock.Timeout:
            return False
        return True

    def release(self) -> None:
        if self._file is None:
            del _held_urls[self._directory]
        else:
            self._file.release()
