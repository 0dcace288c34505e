"""Whole columns of data: arrays in memory, and arrays on disk that are never loaded whole."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.data.batches import copy_rows, is_scipy_sparse, label, require_unmasked
from monitrain.errors import UsageError

_CHUNK_BYTES = 1 << 24
_LABEL_NAMES = ("y", "label", "labels", "target", "targets", "class", "classes")


def as_columns(data: Any, role: str) -> dict[Any, Any]:
    """Return `data` as a dict of non-empty arrays of one length."""
    columns = {
        key: _as_column(value, f"Column {label(key)!r} of the {role}")
        for key, value in data.items()
    }
    lengths = {column.shape[0] for column in columns.values()}
    if len(lengths) > 1:
        each = ", ".join(f"{label(key)} has {column.shape[0]}" for key, column in columns.items())
        raise UsageError(f"The {role} has columns with different numbers of examples: {each}.")
    if not any(lengths):
        raise UsageError(f"The {role} is empty: it has no {'examples' if columns else 'columns'}.")
    return columns


def _as_column(value: Any, title: str) -> Any:
    if tf.is_tensor(value):
        if not isinstance(value, tf.Tensor | tf.Variable) or tf.is_symbolic_tensor(value):
            raise UsageError(
                f"{title} is a {type(value).__name__}, which cannot be cut into batches. "
                "Pass a NumPy array, or make the data a tf.data.Dataset."
            )
        value = value.numpy()
    if is_scipy_sparse(value):
        return value.tocsr()
    require_unmasked(value, title)
    if hasattr(value, "to_numpy"):
        value = value.to_numpy()
    if isinstance(value, np.ndarray | list | tuple) or not getattr(value, "shape", None):
        try:
            array = np.asarray(value)
            if array.dtype == object and array.ndim == 1 and array.size and np.ndim(array[0]):
                array = np.stack(list(array))  # A pandas column with an array in each cell.
        except ValueError:
            raise UsageError(
                f"{title} has examples of different shapes. Pad them to one shape, or pass an "
                "iterable of batches."
            ) from None
        if array.ndim == 0:
            raise UsageError(
                f"{title} is {reprlib.repr(value)}, not an array with a row for each example. "
                "To feed one value at every step, use mt.hooks.FeedHook."
            )
        return array
    return value


def take(column: Any, rows: np.ndarray) -> np.ndarray:
    """A copy of these rows of `column`; `rows` may have any shape."""
    if isinstance(column, np.ndarray):
        return column[rows]
    if is_scipy_sparse(column):
        return column[rows.ravel()].toarray().reshape(*rows.shape, *column.shape[1:])
    wanted, places = np.unique(rows, return_inverse=True)  # HDF5 reads only in rising order.
    first, last = int(wanted[0]), int(wanted[-1])
    read = column[first : last + 1] if last - first < len(wanted) else column[wanted]
    require_unmasked(read, "A column of the data")  # netCDF masks its missing values.
    return np.asarray(read)[places.reshape(rows.shape)]


def take_into(out: np.ndarray, column: Any, rows: np.ndarray) -> int:
    """Write the batches `column[rows]` to `out`, and return how many were written unchanged."""
    # np.take would copy the whole of a column that is not one aligned block.
    one_block = (
        isinstance(column, np.ndarray) and column.flags.c_contiguous and column.flags.aligned
    )
    if one_block and column.dtype == out.dtype and not out.dtype.hasobject:
        np.take(column, rows, axis=0, out=out, mode="clip")  # "raise" would buffer the output.
        return len(out)
    step = max(1, (1 << 20) // max(1, out[0].nbytes))  # What is cast should still be in the cache.
    for start in range(0, len(out), step):
        part = out[start : start + step]
        written = copy_rows(part, take(column, rows[start : start + step]))
        if written < len(part):
            return start + written
    return len(out)


def label_key(columns: Mapping[Any, Any]) -> Any:
    """The key of the column that looks like the labels, or None."""
    by_name = {label(key).lower(): key for key in columns}
    others = [key for key in columns if key != ("x" if "x" in columns else next(iter(columns)))]
    named = (by_name[name] for name in _LABEL_NAMES if name in by_name)
    return next(named, others[0] if len(others) == 1 else None)


def count_classes(column: Any, title: str) -> int:
    """How many classes one-hot rows or integer labels stand for."""
    if len(column.shape) == 2 and column.shape[1] > 1 and all(map(_is_one_hot, _chunks(column))):
        return int(column.shape[1])
    largest = 0
    for chunk in _chunks(column):
        wrong = chunk
        if chunk.dtype.kind in "biuf":
            wrong = chunk[~np.isfinite(chunk) | (chunk < 0) | (chunk != np.floor(chunk))]
        if wrong.size:
            raise UsageError(
                f"num_classes cannot be told from {title}, which holds "
                f"{wrong.ravel()[:1].tolist()[0]!r}. Labels must be whole numbers from 0 up, or "
                "one-hot rows; otherwise set num_classes yourself."
            )
        largest = max(largest, int(chunk.max()))
    return largest + 1


def _is_one_hot(chunk: np.ndarray) -> bool:
    """Smoothed labels count too."""
    numeric = chunk.dtype.kind in "biuf"
    return numeric and bool(chunk.min() >= 0) and np.allclose(chunk.sum(axis=1), 1, atol=1e-2)


def _chunks(column: Any) -> Iterator[np.ndarray]:
    length, step = (
        column.shape[0],
        max(1, _CHUNK_BYTES // max(1, take(column, np.arange(1)).nbytes)),
    )
    for start in range(0, length, step):
        yield take(column, np.arange(start, min(length, start + step)))
