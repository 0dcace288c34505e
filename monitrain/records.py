"""The JSON files of runs and sweeps: strict, versioned and written atomically."""

import contextlib
import json
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from monitrain import files
from monitrain.errors import CheckpointError

FORMAT_VERSION = 1
RUN = "run.json"


def to_json(value: Any) -> str:
    """Strict JSON: arrays become lists, NaN and infinity null, and other objects their `str`."""
    return json.dumps(_plain(value), indent=2, allow_nan=False)


def write_json(path: files.Path, value: Any, *, synced: bool = True) -> None:
    """Write `to_json(value)` atomically."""
    path = files.absolute(path)
    text = to_json(value) + "\n"
    with files.explained(f"write {path}"):
        files.make_directory(os.path.dirname(path))
        files.replace(path, text.encode(), synced=synced)


def write_versioned(path: files.Path, record: Mapping[str, Any], *, synced: bool = True) -> None:
    write_json(path, {**record, "format_version": FORMAT_VERSION}, synced=synced)


def write_record(directory: files.Path, record: Mapping[str, Any]) -> None:
    """Write `run.json`."""
    write_versioned(files.join(files.absolute(directory), RUN), record)


def read_record(directory: files.Path) -> dict[str, Any] | None:
    """Read `run.json`, if there is one."""
    path = files.join(files.absolute(directory), RUN)
    try:
        with files.explained(f"read {path}"):
            return read_versioned(path)
    except ValueError as error:
        raise CheckpointError(
            f"{path} is damaged, or is not monitrain's: {error}. Mend it or move it away; the "
            "checkpoints do not depend on it."
        ) from None


def require_own(path: files.Path, *keys: str) -> dict[str, Any] | None:
    """Read a file that is about to be replaced, and refuse if it is not ours, with these keys."""
    with files.explained(f"read {path}"):
        content = files.read(files.absolute(path))
    if content is None:
        return None
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(content), dict) and value.keys() >= set(keys):
            return value
    raise CheckpointError(
        f"{path} is damaged, or is not monitrain's, which keeps a file of its own under that name. "
        "Move it away, or use another directory."
    )


def read_versioned(path: str) -> dict[str, Any] | None:
    """Read a JSON object that has a `format_version`; anything else is a `ValueError`."""
    content = files.read(path)
    if content is None:
        return None
    value = json.loads(content)
    version = value.get("format_version") if isinstance(value, dict) else None
    if not isinstance(version, int):
        raise ValueError("it has no format_version")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format_version {version}, and this release of monitrain reads up to "
            f"{FORMAT_VERSION}. Upgrade monitrain to open it."
        )
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)
