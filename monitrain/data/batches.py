"""What a batch is, and how its values go into the engine's buffers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

Batch = dict[Any, Any]


def is_mapping(value: Any) -> bool:
    """Whether `value` has named columns, as a dict, a DataFrame and an HDF5 group do."""
    return isinstance(value, Mapping) or (hasattr(value, "columns") and hasattr(value, "items"))


def is_batch(value: Any) -> bool:
    """Whether `value` is a mapping or a tuple of values, as opposed to one value."""
    if isinstance(value, list):
        return bool(value) and all(hasattr(item, "shape") or is_mapping(item) for item in value)
    return is_mapping(value) or (isinstance(value, tuple) and not hasattr(value, "dense_shape"))


def batch_length(batch: Mapping[Any, Any]) -> int:
    """The number of examples in a batch: the length of its first value that has one, or 1."""
    for value in batch.values():
        if hasattr(value, "dense_shape"):
            return int(value.dense_shape[0])
        if hasattr(value, "row_splits"):
            return len(value.row_splits) - 1
        if shape := getattr(value, "shape", None):
            return int(shape[0])
        if isinstance(value, list | tuple):
            return len(value)
    return 1


def label(key: Any) -> str:
    """How messages name a column, whose key is a name or a tensor."""
    return str(getattr(key, "name", key))


def copy_rows(out: np.ndarray, values: np.ndarray) -> int:
    """Copy `values` to `out`; return how many leading rows lost no more than float rounding."""
    if values.dtype == out.dtype and not out.dtype.hasobject:
        out[...] = values
        return len(out)
    if values.dtype.kind not in "biuf" or out.dtype.kind not in "biuf":
        return 0
    with np.errstate(all="ignore"):
        out[...] = values
    if np.can_cast(values.dtype, out.dtype):
        return len(out)
    changed = np.isinf(out) if out.dtype.kind == "f" else out != values
    if not changed.any():
        return len(out)
    changed &= out != values  # An infinity that was one before is no loss.
    rows = np.flatnonzero(changed.reshape(len(out), -1).any(axis=1))
    return int(rows[0]) if len(rows) else len(out)


def spec_of(value: Any) -> tf.TensorSpec | None:
    """The spec of batches like the array `value`, or None if TensorFlow has no such type."""
    if not isinstance(getattr(value, "dtype", None), np.dtype) or not value.shape:
        return None
    try:
        return tf.TensorSpec((None, *value.shape[1:]), tf.as_dtype(value.dtype.newbyteorder("=")))
    except TypeError:
        return None
