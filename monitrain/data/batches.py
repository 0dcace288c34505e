"""What a batch is, and how its values go into the buffers of a block of steps."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.errors import UsageError

Batch = dict[Any, Any]


def is_mapping(value: Any) -> bool:
    """Whether `value` has named columns, as a dict, a DataFrame and an HDF5 group do."""
    return isinstance(value, Mapping) or (hasattr(value, "columns") and hasattr(value, "items"))


def is_batch(value: Any) -> bool:
    """Whether `value` is a mapping or a tuple of values, as opposed to one value."""
    if isinstance(value, list):
        return bool(value) and all(hasattr(item, "shape") or is_mapping(item) for item in value)
    return is_mapping(value) or (isinstance(value, tuple) and not hasattr(value, "dense_shape"))


def is_scipy_sparse(value: Any) -> bool:
    return hasattr(value, "tocsr")


def flattened(batch: Mapping[Any, Any], names: Collection[Any]) -> Batch:
    """Open the lists and dicts that the model nests too: `{"state": [c, h]}` gives "state/0"."""
    flat = {}
    for key, value in batch.items():
        nests = key not in names and (isinstance(value, list | tuple) or is_mapping(value))
        if nests and any(str(name).startswith(f"{key}/") for name in names):
            items = value.items() if is_mapping(value) else enumerate(value)
            flat.update(flattened({f"{key}/{part}": item for part, item in items}, names))
        else:
            flat[key] = value
    return flat


def leaves(batch: Mapping[Any, Any], *, lists: bool) -> Batch:
    """`flattened`, before there is a model. A list of arrays may be columns, or one's rows."""
    flat = {}
    for key, value in batch.items():
        is_list = lists and isinstance(value, list | tuple) and is_batch(list(value))
        if is_list or isinstance(value, Mapping):
            items = enumerate(value) if is_list else value.items()
            flat.update(leaves({f"{key}/{part}": item for part, item in items}, lists=lists))
        else:
            flat[key] = value
    return flat


def require_unmasked(value: Any, title: str) -> None:
    """TensorFlow drops a mask, and would train on whatever lies under it."""
    rows = isinstance(value, list | tuple) and value and hasattr(value[0], "shape")
    if any(map(np.ma.is_masked, value if rows else [value])):
        raise UsageError(
            f"{title} is a masked array with masked values, and TensorFlow has no masks. Drop "
            "those examples, or pass array.filled(0) and feed array.mask as another input."
        )


def sparse_value(matrix: Any) -> tf.compat.v1.SparseTensorValue:
    """A SciPy matrix in the row-major order that TensorFlow's sparse ops expect."""
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    order = np.lexsort((entries.col, entries.row))
    indices = np.stack([entries.row, entries.col], axis=1).astype(np.int64)[order]
    return tf.compat.v1.SparseTensorValue(indices, entries.data[order], np.int64(matrix.shape))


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
