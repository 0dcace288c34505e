"""A trial's own view of the working directory, in which it reads all and overwrites nothing.

The view starts as a directory of links. Before something is written under a link, the link gives
way to a real directory of further links, or to a copy of the file.
"""

import os
import re
import shutil
import threading
from pathlib import Path

from monitrain.errors import UsageError

_OUTPUTS = ("events", "checkpoints")
_ADVICE = (
    "Give each trial a place of its own, with {run_dir} in the script's arguments, as in "
    "--train_dir={run_dir}, or with a relative path."
)
# A bare ".keras" is the directory of settings that Keras makes on its first import.
_CHECKPOINT = re.compile(r".\.(?:data-\d{5}-of-\d{5}|keras)$")
_LOCK = threading.RLock()
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)


class Workspace:
    """The view for the trial in the directory `trial`.

    Args:
        trial: Its directory, in the sweep's.
        depth: How many parents of the working directory the view has too, for paths with `..`.
    """

    def __init__(self, trial: Path, depth: int) -> None:
        self._trial, cwd = trial.resolve(), Path.cwd()
        self._root, self._original = self._trial / "work", [cwd, *cwd.parents][: depth + 1][-1]
        self.cwd = self._root / cwd.relative_to(self._original)
        self._cleared: list[Path] = []
        self.own = [self._trial]
        """The directories that no other trial has."""

    def open(self) -> None:
        self._link(self._root)
        self._walk(self.cwd)

    def close(self) -> None:
        """Leave only what the trial wrote."""
        self._unlink(self._root)

    def before_write(self, path: str, kind: str) -> None:
        """Make `path` the trial's own, or refuse. The kinds are those of `_tf.writes`."""
        head, name = os.path.split(path if kind in _OUTPUTS else path.rstrip(os.sep))
        if "tfevents" in name:
            kind = "events"
        elif _CHECKPOINT.search(name) or (name, kind) == ("checkpoint", "file"):
            kind = "checkpoints"
        if "://" in path:
            self._require_harmless(Path(path), kind, path)
            return
        with _LOCK:
            parent = self._walk(Path.cwd() / head)
            target = parent / name
            if kind == "tree":
                target = self._walk(target)
                self._unlink(target)
                self._cleared.append(target)
            elif kind != "entry" and self._is_ours(target) and target.is_file():
                source = target.readlink()
                target.unlink()
                shutil.copyfile(source, target)
            if not any(map(target.resolve().is_relative_to, self.own)):
                self._require_harmless(target, kind, path)
            elif kind in _OUTPUTS:
                above = (each for each in parent.parents if not self.cwd.is_relative_to(each))
                for each in (parent, *above):
                    self._require_no_earlier_run(each)

    def _require_harmless(self, target: Path, kind: str, typed: str) -> None:
        if kind in _OUTPUTS:
            place = os.path.dirname(typed)
            raise UsageError(f"Every trial would write its {kind} in {place}. {_ADVICE}")
        if kind == "tree" and any(any(target.rglob(p)) for p in ("*tfevents*", "*.index")):
            raise UsageError(f"Every trial would delete the run in {typed}. {_ADVICE}")

    def _require_no_earlier_run(self, view: Path) -> None:
        """Checkpoints that are only read are a warm start. Beside the output, they are a resume."""
        if not view.is_relative_to(self._root) or any(map(view.is_relative_to, self._cleared)):
            return
        if any((source := self._source(view)).glob("*.index")):
            raise UsageError(
                f"The script writes in {source}, where every trial could restore the checkpoints "
                "of an earlier run. Move those away, or name another place in the script's "
                "arguments, as in --train_dir={run_dir}."
            )

    def _walk(self, directory: Path) -> Path:
        """Follow a path as the system would, with each of our links on the way made real."""
        here = Path(directory.anchor)
        for name in directory.parts[1:]:
            if self._is_ours(here / name) and (here / name).is_dir():
                (here / name).unlink()
                self._link(here / name)
            here = (here / name).resolve()
        return here

    def _source(self, path: Path) -> Path:
        return self._original / path.relative_to(self._root)

    def _is_ours(self, path: Path) -> bool:
        inside = path.is_relative_to(self._root)
        return inside and path.is_symlink() and path.readlink() == self._source(path)

    def _link(self, directory: Path) -> None:
        directory.mkdir(exist_ok=True)
        source = self._source(directory)
        for entry in source.iterdir() if os.access(source, os.R_OK) else ():
            view = directory / entry.name
            if entry in (self._trial.parent, self._trial) or view.is_symlink():
                continue
            if entry.is_dir() and (view.is_dir() or entry in self._trial.parents):
                self._link(view)  # From an earlier start; or a link to it would make a loop.
            elif not view.exists():
                view.symlink_to(entry)

    def _unlink(self, directory: Path) -> None:
        if directory.is_relative_to(self._root):
            for top, directories, names in os.walk(directory):
                for path in (Path(top, name) for name in (*directories, *names)):
                    if self._is_ours(path):
                        path.unlink()
