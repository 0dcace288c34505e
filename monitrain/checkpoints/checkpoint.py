"""One checkpoint: its state, and the info file that monitrain writes beside it."""

import dataclasses
import hashlib
import json
import os
import re
import zlib
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from monitrain import files, records
from monitrain.checkpoints import state
from monitrain.checkpoints.reading import DamagedError

INDEX, META, INFO, STATE, BLOB = ".index", ".meta", ".info.json", ".state.json", ".state.bin"
_V1_SHARD = re.compile(r"(.+)-\d{5}(-of-\d{5})")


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

    def identity(self) -> str:
        """Changes with the content, whatever the files' names and times are."""
        with files.explained(f"read the checkpoint {self.prefix}"):
            # The index has a checksum of each tensor, and the info file one of the state.
            parts = [files.read(self.prefix + suffix) or b"" for suffix in (INDEX, INFO)]
            if not parts[0]:  # Format V1 has no index.
                found = sorted(tf.io.gfile.glob(self.prefix))
                parts += [b"%d" % tf.io.gfile.stat(path).mtime_nsec for path in found]
        return hashlib.sha256(b"".join(parts)).hexdigest()


@dataclasses.dataclass(frozen=True)
class Info:
    """What monitrain notes beside a checkpoint. The defaults describe one it did not write."""

    serial: int = 0
    pins: list[str] = dataclasses.field(default_factory=list)
    permanent: bool = False
    suffixes: list[str] = dataclasses.field(default_factory=list)
    nonfinite: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    state_crc32: int = 0
    negative_step: bool = False

    def encode(self) -> bytes:
        fields = {"format_version": records.FORMAT_VERSION, **dataclasses.asdict(self)}
        return json.dumps({**fields, "crc32": _fields_checksum(fields)}).encode()


def require(prefix: str) -> None:
    """Raise `DamagedError` unless the checkpoint has its index."""
    directory, name = os.path.split(prefix)
    names = files.names_in(directory)
    if name + INDEX not in names and name not in map(v1_name, names):
        raise DamagedError(prefix, f"its {INDEX} file is missing")


def v1_name(file: str) -> str:
    """The checkpoint that `file` would belong to in format V1, which has no suffixes."""
    shard = _V1_SHARD.fullmatch(file)
    return f"{shard[1]}-?????{shard[2]}" if shard else file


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
            known = {field.name for field in dataclasses.fields(Info)}
            return Info(**{name: value for name, value in fields.items() if name in known})
    except ValueError:
        pass
    raise DamagedError(prefix, f"its {INFO} file is altered")
