"""Every change to a run directory's checkpoints, in an order that is safe to cut off anywhere.

A checkpoint exists while its index is in the directory. The index enters last and leaves first,
and meanwhile it lies in the staging directory, which marks the other files as ours to delete.
A save is finished when the `checkpoint` file names it as the latest.
"""

import dataclasses
import itertools
import re

import tensorflow as tf
from google.protobuf import text_format

from monitrain import files
from monitrain.checkpoints import catalog
from monitrain.checkpoints.catalog import POINTER, STAND_IN, Entry
from monitrain.checkpoints.checkpoint import INDEX, INFO, META, Info
from monitrain.errors import CheckpointError

_DRAFT = "draft"
_GRAPH = "graph"
_GRAPH_TEXT = "graph.pbtxt"
_KEPT = "kept"
_STAGED = re.compile(rf"{_DRAFT}|{_GRAPH}|.+\.index|\..+")  # The last: unfinished files.


class Store:
    """The writer's side of a directory. The caller holds the lock."""

    def __init__(self, directory: str, basename: str, keep: int | None) -> None:
        self.directory = directory
        self._basename = basename
        self._keep = keep
        self._staging = files.join(directory, catalog.STAGING)
        self.drafts = files.join(self._staging, _DRAFT)

    def _path(self, name: str) -> str:
        return files.join(self.directory, name)

    def _staged(self, name: str) -> str:
        return files.join(self._staging, name)

    def tidy(self) -> None:
        """Remove what an unfinished save or deletion left."""
        staged = files.names_in(self._staging)
        if foreign := [name for name in staged if not _STAGED.fullmatch(name)]:
            raise CheckpointError(
                f"{self._staged(foreign[0])} is not monitrain's, which empties that directory. "
                "Move it away."
            )
        if any(name.endswith(INDEX) for name in staged):
            for entry in catalog.scan(self.directory):
                if entry.name + INDEX in staged and not entry.complete:
                    self._remove_parts(entry)
        if catalog.STAGING in files.names_in(self.directory):
            tf.io.gfile.rmtree(self._staging)

    @property
    def has_graph(self) -> bool:
        return _GRAPH in files.names_in(self._staging)

    def write_graph(self, meta_graph: bytes, graph_text: bytes) -> None:
        """Write `graph.pbtxt`, and the one copy of the meta graph that checkpoints link to."""
        path = self._path(_GRAPH_TEXT)
        # Before the first checkpoint, a file of that name may be the user's.
        if not catalog.scan(self.directory) and files.read(path) not in (None, graph_text):
            self._copy([_GRAPH_TEXT], _KEPT)
        files.replace(path, graph_text, self._staging)
        files.replace(self._staged(_GRAPH), meta_graph)

    def commit(self, name: str, step: int, info: Info) -> None:
        """Turn the files drafted under `name` into the newest checkpoint, and rotate."""
        draft = files.join(self.drafts, name)
        if self.has_graph:
            files.link(self._staged(_GRAPH), draft + META)
        suffixes = [f.removeprefix(name) for f in files.names_in(self.drafts) if f.startswith(name)]
        entries = catalog.scan(self.directory)
        same = [e for e in entries if (e.basename, e.checkpoint.step) == (self._basename, step)]
        pins = set(info.pins)
        for entry in same:
            if pins.issuperset(entry.checkpoint.pins):
                continue
            if files.read(entry.checkpoint.prefix + INDEX) == files.read(draft + INDEX):
                pins.update(entry.checkpoint.pins)
            else:  # A pin belongs to the weights, not to the step.
                self._duplicate(entry, f"{self._basename}.pinned{entry.info.serial}-{step}")
        info = dataclasses.replace(
            info,
            serial=1 + max((entry.info.serial for entry in entries), default=0),
            pins=sorted(pins),
            permanent=info.permanent or any(entry.info.permanent for entry in same),
            suffixes=sorted(suffixes),
        )
        files.write(draft + INFO, info.encode())
        suffixes.append(INFO)
        for suffix in suffixes:
            files.sync(draft + suffix)

        holder = catalog.current(same)
        for entry in same:
            if entry not in holder:
                self._delete(entry)
        if holder and holder[0].name == name:
            # Several files cannot be replaced at once, so the new ones first go in by another name.
            stand_in = f"{self._basename}{STAND_IN}-{step}"
            for suffix in suffixes:
                files.link(draft + suffix, files.join(self.drafts, stand_in + suffix))
            self._enter(stand_in, suffixes)
            self._rotate(stand_in, added=0)
        self._enter(name, suffixes)
        self._rotate(name, added=0 if holder else 1)
        for other in files.names_in(self.drafts):  # A Saver subclass may write files of its own.
            files.move(files.join(self.drafts, other), self._path(other))

    def _duplicate(self, entry: Entry, name: str) -> None:
        suffixes = [file.removeprefix(entry.name) for file in entry.files]
        for file, suffix in zip(entry.files, suffixes, strict=True):
            files.link(self._path(file), files.join(self.drafts, name + suffix))
        self._enter(name, suffixes)
        for suffix in suffixes:  # Renaming a file onto a link to itself leaves both.
            files.remove(files.join(self.drafts, name + suffix))
        files.remove(self._staged(name + INDEX))

    def _enter(self, name: str, suffixes: list[str]) -> None:
        files.move(files.join(self.drafts, name + INDEX), self._staged(name + INDEX))
        files.sync(self._staging)
        for suffix in sorted(set(suffixes) - {INDEX}, key=lambda s: not s.startswith(".data")):
            files.move(files.join(self.drafts, name + suffix), self._path(name + suffix))
        files.sync(self.directory)
        files.move(self._staged(name + INDEX), self._path(name + INDEX))
        files.sync(self.directory)

    def _rotate(self, newest: str, added: int) -> None:
        """Delete what `newest` replaces, and at most as many other checkpoints as were `added`."""
        entries = sorted(catalog.scan(self.directory), key=lambda entry: entry.name == newest)
        known = [entry for entry in entries if entry.managed]
        own = [entry for entry in known if entry.basename == self._basename]
        live = catalog.current(own)
        old = live[: -(self._keep or len(live))]
        surplus = [entry for entry in old if not (entry.checkpoint.pins or entry.info.permanent)]
        kept = {entry.name for entry in live} - {entry.name for entry in surplus[:added]}
        spent = {entry.name: entry for entry in own if entry.name not in kept}
        self.point_at([entry.name for entry in known if entry.name not in spent])
        for entry in spent.values():
            self._delete(entry)

    def point_at(self, names: list[str]) -> None:
        """Write the `checkpoint` file. The last name is the latest."""
        pointer = catalog.CheckpointState(
            model_checkpoint_path=names[-1], all_model_checkpoint_paths=names
        )
        files.make_directory(self._staging)
        text = text_format.MessageToString(pointer)
        files.replace(self._path(POINTER), text.encode(), self._staging)

    def _delete(self, entry: Entry) -> None:
        index = entry.name + INDEX
        if index in entry.files:
            files.move(self._path(index), self._staged(index))
        self._remove_parts(entry)
        files.remove(self._staged(index))

    def _remove_parts(self, entry: Entry) -> None:
        # The data goes last, since a scan finds the rest by it.
        for file in sorted(entry.files, key=lambda file: ".data-" in file):
            files.remove(self._path(file))

    def set_aside(self, entry: Entry, folder: str) -> str:
        """Move a checkpoint to a subdirectory, overwriting nothing there. Returns its prefix."""
        if not entry.files:  # It is in another directory.
            return entry.checkpoint.prefix
        prefix = files.join(self._copy(entry.files, folder), entry.name)
        files.make_directory(self._staging)
        self._delete(entry)
        return prefix

    def keep_copy(self, entry: Entry) -> str:
        """Link a checkpoint into a subdirectory, out of rotation's reach. Returns its prefix."""
        if not entry.files:  # It is in another directory.
            return entry.checkpoint.prefix
        prefix = files.join(self.directory, _KEPT, entry.name)
        index = files.read(prefix + INDEX)  # It has a checksum for every tensor.
        if index and index == files.read(entry.checkpoint.prefix + INDEX):
            return prefix
        return files.join(self._copy(entry.files, _KEPT), entry.name)

    def _copy(self, names: list[str], folder: str) -> str:
        """Link files into `folder`, or `folder-2` if a name is taken. Returns the one used."""
        for number in itertools.count(1):
            target = self._path(folder if number == 1 else f"{folder}-{number}")
            if set(names).isdisjoint(files.names_in(target)):
                break
        files.make_directory(target)
        for file in sorted(names, key=lambda file: file.endswith(INDEX)):
            files.link(self._path(file), files.join(target, file))
        files.sync(target)
        files.sync(self.directory)
        return target
