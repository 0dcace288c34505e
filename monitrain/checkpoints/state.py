"""Python state as strict JSON plus a file of raw bytes. Reading it back runs no code.

What JSON lacks is written as an object with one key, such as `{"$tuple": [1, 2]}`.
"""

import io
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from monitrain.errors import UsageError


def encode(state: Mapping[str, Any]) -> tuple[bytes, bytes]:
    """Return the JSON text and the bytes that it points into."""
    blob = io.BytesIO()

    def array(value: np.ndarray) -> list[Any]:
        start = blob.tell()
        # The .npy format cannot name added types such as bfloat16, so it gets only their bytes.
        is_added = _is_added(value.dtype)
        np.save(blob, value.view(f"V{value.itemsize}") if is_added else value, allow_pickle=False)
        return [start, value.dtype.name if is_added else None]

    def convert(value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            if not (
                value.dtype.hasobject or np.ma.isMaskedArray(value) or _has_added_field(value.dtype)
            ):
                tag = "$array" if isinstance(value, np.ndarray) else "$scalar"
                return {tag: array(np.asarray(value))}
        elif value is None or isinstance(value, str | int):
            return value
        elif isinstance(value, float):
            return value if math.isfinite(value) else {"$float": repr(value)}
        elif isinstance(value, bytes):
            return {"$bytes": [blob.tell(), blob.write(value)]}
        elif isinstance(value, list | tuple):
            items = [convert(item, (*path, index)) for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"$tuple": items}
        elif isinstance(value, Mapping):
            pairs = {key: convert(item, (*path, key)) for key, item in value.items()}
            if all(type(key) is str and not key.startswith("$") for key in pairs):
                return pairs
            return {"$dict": [[convert(key, (*path, key)), item] for key, item in pairs.items()]}
        kind = type(value).__name__ + (f" of {value.dtype}" if hasattr(value, "dtype") else "")
        raise UsageError(
            f"state{''.join(f'[{key!r}]' for key in path)} cannot be saved: its type is {kind}. "
            "Use dicts, lists, tuples, strings, bytes, numbers, None and plain NumPy arrays."
        )

    return json.dumps(convert(state, ()), separators=(",", ":")).encode(), blob.getvalue()


def _is_added(dtype: np.dtype) -> bool:
    return dtype.isbuiltin == 2


def _has_added_field(dtype: np.dtype) -> bool:
    """Whether a record type has a field of an added type, which would come back as raw bytes."""
    fields = [dtype[name].base for name in dtype.names or ()]
    return any(_is_added(field) or _has_added_field(field) for field in fields)


def decode(text: bytes, blob: bytes) -> dict[str, Any]:
    stream = io.BytesIO(blob)

    def array(start: int, dtype: str | None) -> np.ndarray:
        stream.seek(start)
        value = np.load(stream, allow_pickle=False, max_header_size=len(blob))
        return value.view(dtype) if dtype else value

    def revive(value: dict[str, Any]) -> Any:
        match value:
            case {"$tuple": items}:
                return tuple(items)
            case {"$float": name}:
                return float(name)
            case {"$bytes": [start, length]}:
                return blob[start : start + length]
            case {"$array": place}:
                return array(*place)
            case {"$scalar": place}:
                return array(*place)[()]
            case {"$dict": pairs}:
                return dict(pairs)
        return value

    return json.loads(text, object_hook=revive)
