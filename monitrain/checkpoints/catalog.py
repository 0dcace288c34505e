"""Which checkpoints a directory holds, and in what order. Nothing here changes a file."""

import collections
import dataclasses
import json
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf
from google.protobuf import text_format

from monitrain import files, records
from monitrain.checkpoints import state
from monitrain.checkpoints.reading import BUNDLE_FILE, DamagedError, opened
from monitrain.errors import CheckpointError, unknown_name

POINTER = "checkpoint"
STAGING = ".staging"
INDEX, META, INFO, STATE, BLOB = ".index", ".meta", ".info.json", ".state.json", ".state.bin"
STAND_IN = ".new"  # Added to the basename while a step's checkpoint is being replaced.
CheckpointState = type(tf.compat.v1.train.generate_checkpoint_state_proto("/", "/"))


@dataclasses.dataclass
class Checkpoint:
    """One checkpoint. `prefix` is what `Saver.restore` takes; `pins` are names such as "best"."""

    step: int
    prefix: str
    pins: tuple[str, ...] = ()

    def state(self) -> dict[str, Any]:
        """The Python state saved with the variables; empty if monitrain did not write them."""
        with files.explained(f"read the checkpoint {self.prefix}"):
            info = read_info(self.prefix)
            if info is None:
                require(self.prefix)
                if files.read(self.prefix + STATE) is not None:
                    raise DamagedError(self.prefix, f"its {INFO} file is missing")
                return {}
            text = files.read(self.prefix + STATE) or b""
            blob = (BLOB in info.suffixes and files.read(self.prefix + BLOB)) or b""
        if checksum(text, blob) != info.state_crc32:
            raise DamagedError(self.prefix, "its saved state is missing or altered")
        return state.decode(text, blob)


@dataclasses.dataclass(frozen=True)
class Info:
    """What monitrain notes beside a checkpoint. The defaults describe one it did not write."""

    serial: int = 0
    pins: list[str] = dataclasses.field(default_factory=list)
    permanent: bool = False
    suffixes: list[str] = dataclasses.field(default_factory=list)
    nonfinite: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    state_crc32: int = 0

    def encode(self) -> bytes:
        fields = {"format_version": records.FORMAT_VERSION, **dataclasses.asdict(self)}
        return json.dumps({**fields, "crc32": _fields_checksum(fields)}).encode()


@dataclasses.dataclass
class Entry:
    """A checkpoint as found on disk, perhaps damaged or superseded."""

    checkpoint: Checkpoint
    name: str
    basename: str
    files: list[str]
    info: Info
    listed: bool  # In the `checkpoint` file.

    @property
    def complete(self) -> bool:
        return self.name + INDEX in self.files or self.name in self.files

    @property
    def managed(self) -> bool:
        """Stock drops from its list the checkpoints that it keeps for good; so they stay out."""
        return self.complete and (self.listed or self.info.serial > 0)


def require(prefix: str) -> None:
    """Raise `DamagedError` unless the checkpoint has its index."""
    directory, name = os.path.split(prefix)
    if {name + INDEX, name}.isdisjoint(files.names_in(directory)):
        raise DamagedError(prefix, f"its {INDEX} file is missing")


def checksum(text: bytes, blob: bytes) -> int:
    return zlib.crc32(blob, zlib.crc32(text))


def _fields_checksum(fields: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def read_info(prefix: str) -> Info | None:
    try:
        fields = records.read_versioned(prefix + INFO)
        if fields is None:
            return None
        if fields.pop("crc32", None) == _fields_checksum(fields):
            return Info(**{field.name: fields[field.name] for field in dataclasses.fields(Info)})
    except ValueError:
        pass
    raise DamagedError(prefix, f"its {INFO} file is altered")


def listed_names(directory: str) -> list[str]:
    """The `checkpoint` file's entries, latest last, without the directory they once were in."""
    content = files.read(files.join(directory, POINTER)) or b""
    try:
        pointer = text_format.Parse(content.decode("utf-8-sig"), CheckpointState())
    except (text_format.ParseError, ValueError):
        return []
    paths = [*pointer.all_model_checkpoint_paths, pointer.model_checkpoint_path]
    return [re.split(r"[/\\]", path)[-1] for path in paths if path]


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
    numbered = re.fullmatch(r"(.*)-([0-9]+)", name)
    basename, step = (numbered[1], int(numbered[2])) if numbered else (name, _unnamed_step(prefix))
    beside = {name + suffix for suffix in (META, INFO, STATE, BLOB, *info.suffixes)}
    owned = sorted({*parts, *(beside & names)})
    if info.serial:
        basename = basename.removesuffix(STAND_IN)
    return Entry(Checkpoint(step, prefix), name, basename, owned, info, listed=False)


def scan(directory: str) -> list[Entry]:
    """Everything that is or was a checkpoint, oldest first."""
    with files.explained(f"read {directory}"):
        order = {name: place for place, name in enumerate(listed_names(directory))}
        names = set(files.names_in(directory))
        parts = collections.defaultdict(list)
        for file in names:
            if match := BUNDLE_FILE.fullmatch(file):
                parts[match[1]].append(file)
            elif file in order:  # TensorFlow's first format: one file, with no suffix.
                parts[file].append(file)
        entries = [
            _entry(directory, name, found, names)
            for name, found in parts.items()
            # Other things are called *.index too.
            if found != [name + INDEX] or name in order or {name + META, name + INFO} & names
        ]
    for entry in entries:
        entry.listed = entry.name in order

    # The `checkpoint` file gives the order, as it does for stock, unless a save outran it.
    listed = sorted((entry for entry in entries if entry.listed), key=lambda e: order[e.name])
    serial = max((entry.info.serial for entry in listed), default=0)
    step = listed[-1].checkpoint.step if listed else float("inf")
    earlier: list[Entry] = []
    later: list[Entry] = []
    for entry in sorted(entries, key=lambda e: (e.checkpoint.step, e.info.serial, e.name)):
        if not entry.listed:
            is_later = entry.info.serial > serial and entry.checkpoint.step >= step
            (later if is_later else earlier).append(entry)
    entries = earlier + listed + later

    by_serial = sorted(current(entries), key=lambda entry: entry.info.serial)
    for pin, owner in {pin: entry for entry in by_serial for pin in entry.info.pins}.items():
        owner.checkpoint.pins += (pin,)
    return entries


def current(entries: list[Entry]) -> list[Entry]:
    """Leave out what is half written or half deleted, or was saved again at the same step."""
    whole = [entry for entry in entries if entry.complete]
    newest = {(entry.basename, entry.checkpoint.step): entry for entry in whole}
    return [entry for entry in whole if newest[entry.basename, entry.checkpoint.step] is entry]


def _settled_scan(directory: str) -> list[Entry]:
    """A scan that no writer's commit fell into the middle of."""
    entries = scan(directory)
    for _ in range(20):
        previous, entries = entries, scan(directory)
        if previous == entries:
            break
    return entries


def list_checkpoints(directory: files.Path) -> list[Checkpoint]:
    """The directory's checkpoints, oldest first."""
    return [entry.checkpoint for entry in current(_settled_scan(files.absolute(directory)))]


def find_checkpoint(path: files.Path, which: str | int = "latest") -> Checkpoint:
    """Choose "latest", a pin such as "best", or a step; or the checkpoint that `path` names."""
    return candidates(path, which)[-1].checkpoint


def candidates(path: files.Path, which: str | int) -> list[Entry]:
    """The checkpoints that would do, the first choice last."""
    path = files.absolute(path)
    directory, name = os.path.split(path)
    entries = current(_settled_scan(path)) if tf.io.gfile.isdir(path) else []
    if not entries and name == POINTER and not tf.io.gfile.isdir(path):
        entries = current(_settled_scan(directory))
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
    if name in files.names_in(directory) and tf.io.gfile.isdir(path):
        raise CheckpointError(f"{path} holds no checkpoint. Train first, or check the path.")
    entries = scan(directory)
    for entry in entries:
        if name == entry.name or name in entry.files:
            return entry
    others = ", ".join(entry.name for entry in current(entries))
    there = f" {directory} holds: {others}." if others else ""
    raise CheckpointError(f"There is no run directory or checkpoint at {path}.{there}")
