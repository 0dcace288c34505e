"""Which checkpoints a directory holds, and in what order. Nothing here changes a file."""

import collections
import dataclasses
import os
import re
from collections.abc import Iterable

import tensorflow as tf
from google.protobuf import text_format

from monitrain import files
from monitrain.checkpoints.checkpoint import (
    BLOB,
    INDEX,
    INFO,
    META,
    STATE,
    Checkpoint,
    Info,
    read_info,
    v1_name,
)
from monitrain.checkpoints.contents import some
from monitrain.checkpoints.reading import BUNDLE_FILE, V1_SHARDS, DamagedError, opened
from monitrain.errors import CheckpointError, unknown_name

POINTER = "checkpoint"
STAGING = ".staging"
STAND_IN = ".new"  # Added to the basename while a step's checkpoint is being replaced.
_COMPANION = re.compile(r".+-\d+\.(meta|info\.json|state\.json)")
CheckpointState = type(tf.compat.v1.train.generate_checkpoint_state_proto("/", "/", ["/"]))


@dataclasses.dataclass
class Entry:
    """A checkpoint as found on disk, perhaps damaged or superseded."""

    checkpoint: Checkpoint
    name: str
    basename: str
    files: list[str]
    info: Info
    listed: bool  # In the `checkpoint` file.
    complete: bool  # Its index is there, or its format has none.

    @property
    def managed(self) -> bool:
        """Whether rotation counts it. Stock keeps a checkpoint for good by no longer listing it."""
        return self.complete and (self.listed or self.info.serial > 0)


def listed_paths(directory: str) -> list[str]:
    """The `checkpoint` file's entries, latest last."""
    content = files.read(files.join(directory, POINTER)) or b""
    try:
        pointer = text_format.Parse(content.decode("utf-8-sig"), CheckpointState())
    except (text_format.ParseError, ValueError):
        return []
    return list(filter(None, [*pointer.all_model_checkpoint_paths, pointer.model_checkpoint_path]))


def listed_as(path: str) -> set[str]:
    """An entry of the `checkpoint` file as it is, and without the directory that it once was in."""
    return {path, re.split(r"[/\\]", path)[-1]}


def _unnamed_step(prefix: str) -> int:
    try:
        with opened(prefix) as (reader, _):
            return int(reader.get_tensor("global_step")) if reader.has_tensor("global_step") else 0
    except DamagedError:
        return 0


def _entry(directory: str, name: str, parts: Iterable[str], names: set[str]) -> Entry:
    """The entry for `name`, given its index and data files and all the directory's `names`."""
    prefix = files.join(directory, name)
    try:
        info = read_info(prefix) or Info()
    except DamagedError:  # Reported when the checkpoint is used.
        info = Info()
    stem = V1_SHARDS.sub("", name)
    # Only here can a second dash be a minus sign: stock's basenames often end with a dash.
    numbered = re.fullmatch(r"(.*?)-(-?[0-9]+)" if info.negative_step else r"(.*)-([0-9]+)", stem)
    basename, step = (numbered[1], int(numbered[2])) if numbered else (stem, _unnamed_step(prefix))
    beside = {stem + suffix for suffix in (META, INFO, STATE, BLOB, *info.suffixes)}
    owned = sorted({*parts, *(beside & names)})
    if info.serial:
        basename = basename.removesuffix(STAND_IN)
    complete = name + INDEX in owned or name in map(v1_name, owned)
    return Entry(Checkpoint(step, prefix), name, basename, owned, info, False, complete)


def _entry_elsewhere(directory: str, path: str) -> list[Entry]:
    """The checkpoint in another local directory that `path` names. Its files are not ours."""
    if files.is_url(path) or files.is_url(directory):
        return []
    home, name = os.path.split(os.path.join(directory, path))
    if name + INDEX not in (names := set(files.names_in(home))):
        return []
    checkpoint = _entry(home, name, [name + INDEX], names).checkpoint
    return [Entry(checkpoint, path, path, [], Info(), listed=True, complete=True)]


def scan(directory: str) -> list[Entry]:
    """Everything that is or was a checkpoint. The one to resume from is last."""
    with files.explained(f"read {directory}"):
        paths = listed_paths(directory)
        order = {name: place for place, path in enumerate(paths) for name in listed_as(path)}
        names = set(files.names_in(directory))
        parts = collections.defaultdict(list)
        for file in names:
            if match := BUNDLE_FILE.fullmatch(file):
                parts[match[1]].append(file)
            elif (name := v1_name(file)) in order:
                parts[name].append(file)
        entries = [
            _entry(directory, name, found, names)
            for name, found in parts.items()
            # Other things are called *.index too.
            if found != [name + INDEX] or name in order or {name + META, name + INFO} & names
        ]
        for entry in entries:
            entry.listed = entry.name in order
        # The `checkpoint` file gives the order, as it does for stock. The rest come before.
        entries.sort(
            key=lambda e: (order.get(e.name, -1), e.checkpoint.step, e.info.serial, e.name)
        )
        if paths and listed_as(paths[-1]).isdisjoint(parts):
            entries += _entry_elsewhere(directory, paths[-1])

    by_serial = sorted(current(entries), key=lambda entry: entry.info.serial)
    for pin, owner in {pin: entry for entry in by_serial for pin in entry.info.pins}.items():
        owner.checkpoint.pins += (pin,)
    return entries


def current(entries: list[Entry]) -> list[Entry]:
    """Leave out what is half written or half deleted, or was saved again at the same step."""
    whole = [entry for entry in entries if entry.complete]
    newest = {(entry.basename, entry.checkpoint.step): entry for entry in whole}
    return [entry for entry in whole if newest[entry.basename, entry.checkpoint.step] is entry]


def require_unused(directory: str) -> None:
    """For a directory with no whole checkpoint: raise if there are signs that it once had one."""
    with files.explained(f"read {directory}"):
        names = files.names_in(directory)
        staged = files.names_in(files.join(directory, STAGING))
        if any(name.endswith(INDEX) for name in staged) and POINTER not in names:
            return  # The first save is under way, or was cut short.
        signs = {name for name in names if name == POINTER or _COMPANION.fullmatch(name)}
        entries = scan(directory)
        signs.update(file for entry in entries for file in entry.files)
        latest = listed_paths(directory)[-1:]
    if signs and not current(entries):  # Another process may just have finished its first save.
        named = f" Its {POINTER} file names {latest[0]!r} as the latest." if latest else ""
        raise CheckpointError(
            f"No checkpoint in {directory} is whole, but an earlier run left "
            f"{some(sorted(signs))}.{named} To resume, put the checkpoint's files back. To start "
            "again, use another directory or empty this one."
        )


def _consistent_scan(directory: str) -> list[Entry]:
    """Scan until two scans agree, since a writer may be in the middle of a commit."""
    entries = scan(directory)
    for _ in range(20):
        previous, entries = entries, scan(directory)
        if previous == entries:
            break
    return entries


def list_checkpoints(directory: files.Path) -> list[Checkpoint]:
    """The directory's checkpoints, the latest last. One that does not exist has none."""
    return [entry.checkpoint for entry in current(_consistent_scan(files.absolute(directory)))]


def find_checkpoint(path: files.Path, which: str | int = "latest") -> Checkpoint:
    """Choose "latest", a pin such as "best", or a step; or the checkpoint that `path` names."""
    return candidates(path, which)[-1].checkpoint


def candidates(path: files.Path, which: str | int) -> list[Entry]:
    """The checkpoints that would do, the first choice last."""
    path = files.absolute(path)
    directory, name = os.path.split(path)
    entries = current(_consistent_scan(path))
    if not entries and name == POINTER and not files.is_directory(path):
        entries = current(_consistent_scan(directory))
    if not entries:
        return [_named(directory, name)]
    if which == "latest":
        return entries
    choices = {str(entry.checkpoint.step): entry for entry in entries}
    choices |= {pin: entry for entry in entries for pin in entry.checkpoint.pins}
    if str(which) in choices:
        return [choices[str(which)]]
    if which == "best":
        raise CheckpointError(
            f"{path} has no best checkpoint. To keep one, train with a KeepBestHook, or with "
            "--keep_best=METRIC on the command line."
        )
    problem = unknown_name("checkpoint", which, ["latest", *choices])
    raise CheckpointError(f"In {path}: {problem}")


def _named(directory: str, name: str) -> Entry:
    path = files.join(directory, name)
    if name in files.names_in(directory) and files.is_directory(path):
        raise CheckpointError(f"{path} holds no checkpoint. Train first, or check the path.")
    entries = scan(directory)
    for entry in entries:
        if name == entry.name or name in entry.files:
            return entry
    others = ", ".join(entry.name for entry in current(entries))
    there = f" {directory} holds: {others}." if others else ""
    raise CheckpointError(f"There is no run directory or checkpoint at {path}.{there}")
