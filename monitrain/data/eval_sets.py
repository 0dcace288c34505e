"""Tells several named evaluation sets, `{"val": ..., "test": ...}`, from one set's arrays."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from monitrain.errors import UsageError

_NAME = re.compile(r"\w[\w-]*")
_TAKEN = {"train", "evaluator", "kept", "export", "checkpoint"}  # In a run directory.


def named_sets(data: Any, inputs: Collection[str] = ()) -> dict[str, Any] | None:
    """The sets by name, or None if `data` is a single one.

    Args:
        inputs: The names of the model's inputs, since those can be nested too.
    """
    if not isinstance(data, Mapping) or not data or not all(map(_is_data, data.values())):
        return None
    columns = {name.partition("/")[0] for name in inputs}
    if any(not isinstance(name, str) or name in columns for name in data):
        return None
    seen: set[str] = set()
    for name in data:
        if not _NAME.fullmatch(name) or name.lower() in _TAKEN | seen:
            raise UsageError(
                f"An evaluation set cannot be called {name!r}, as its name becomes a folder of the "
                f"run directory. Use letters, digits, _ and -, and none of "
                f'{", ".join(sorted(_TAKEN | seen))}. For training data, try "train_eval".'
            )
        seen.add(name.lower())
    return dict(data)


def _is_data(value: Any) -> bool:
    """Whether it is a whole set, as opposed to one input's values."""
    if isinstance(value, Mapping) or hasattr(value, "columns"):
        return True
    if isinstance(value, list | tuple):
        first = value[0] if value else None
        has_arrays = isinstance(first, list | tuple) and any(getattr(v, "ndim", 0) for v in first)
        return isinstance(first, Mapping) or has_arrays
    is_column = hasattr(value, "shape") or isinstance(value, str | bytes | range)
    is_indexed = hasattr(value, "__getitem__")
    return not is_column and (callable(value) or isinstance(value, Iterable) or is_indexed)
