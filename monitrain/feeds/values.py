"""Casts a value for a tensor, and refuses it where the cast would change what it means."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.feeds import SymbolicTensor, TensorHandle, handle_value, stock_feeds
from monitrain.feeds.problems import FeedValueError, Problem, introduce, quote

_WIDE_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Unfit(Exception):
    """Says why a tensor cannot take a value."""


class Slot:
    """One dense tensor, with what it takes to check its values quickly.

    Attributes:
        is_read: Says whether the run uses the tensor. If not, it may be fed None, as in stock.
    """

    def __init__(self, tensor: tf.Tensor) -> None:
        self.tensor = tensor
        self.is_read: Callable[[], bool] = lambda: True
        self._type = tensor.dtype.base_dtype
        opaque = self._type in (tf.resource, tf.variant)
        self._dtype: Any = None if opaque else np.dtype(self._type.as_numpy_dtype)
        self._is_wide_float = not opaque and self._dtype in _WIDE_FLOATS
        self._sizes = None if tensor.shape.rank is None else tensor.shape.as_list()
        self._good_shape: tuple[int, ...] | None = None

    def convert(self, value: Any) -> np.ndarray:
        """`value` as an array for the tensor. Raises `Unfit`."""
        if type(value) is not np.ndarray or self._dtype is None or value.dtype != self._dtype:
            value = self._cast(value)
        if value.shape != self._good_shape:
            self._check_shape(value.shape)
        return value

    def problem(self, value: Any, owner: str, reason: Unfit) -> Problem:
        stock = None
        try:
            with warnings.catch_warnings(action="ignore"):
                stock_feeds(self.tensor.graph, {self.tensor: value})
        except Exception as error:
            stock = type(error)
        name = self.tensor.name
        summary = f"{name} cannot take the value that {owner} feeds."
        return Problem(
            FeedValueError, summary, [introduce(self.tensor), str(reason)], (name,), stock
        )

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if not _fits(shape, self._sizes):
            raise Unfit(f"The value has shape {list(shape)}.{self._shape_hint(shape)}")
        self._good_shape = shape

    def _shape_hint(self, shape: tuple[int, ...]) -> str:
        if _fits((1, *shape), self._sizes):
            return " If it is one example, add the batch axis: value[None]."
        if _fits((*shape, 1), self._sizes):
            return " Add the last axis: value[..., None]."
        if shape[-1:] == (1,) and _fits(shape[:-1], self._sizes):
            return " Drop the last axis: value[..., 0]."
        return ""

    def _cast(self, value: Any) -> np.ndarray:
        kind = type(value)
        if kind is float and self._is_wide_float and abs(value) <= _FLOAT32_MAX:
            return np.array(value, self._dtype)
        if value is None and self._type.is_floating and not self.is_read():
            return np.array(np.nan, self._dtype)
        if self._dtype is None:
            raise Unfit(f"No array can stand for a {self._type.name} tensor.")
        if kind is SymbolicTensor:
            raise Unfit(f"The value is the tensor {value.name}. Run it, and feed the result.")
        if kind is TensorHandle:
            value = handle_value(value)
        try:
            _refuse_masked(value)
            if self._dtype.hasobject:
                return _as_text(value)
            if self._dtype.names:  # Quantised types are records.
                return np.asarray(value, self._dtype)
            return self._as_numbers(value)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            if "inhomogeneous" in str(error):
                raise Unfit("The value's rows differ in length. Pad them to one length.") from None
            reason = f"{quote(value)} does not convert to {self._type.name}: {error}"
            raise Unfit(reason) from None

    def _as_numbers(self, value: Any) -> np.ndarray:
        given = np.asarray(value)
        if given.dtype == self._dtype:
            return given
        if self._is_wide_float and given.dtype.kind in "biuf":
            # The processor reports an overflow, which spares a scan.
            with contextlib.suppress(FloatingPointError), np.errstate(all="ignore", over="raise"):
                return given.astype(self._dtype)
        if given.dtype.hasobject:
            nones = np.array([item is None for item in given.flat], bool).reshape(given.shape)
            if nones.any():
                raise Unfit(f"{_first(given, nones)} is not a number.")
        if given.dtype.kind == "c" and self._dtype.kind != "c":
            if given.imag.any():
                raise Unfit(f"{_first(given, given.imag != 0)} would lose its imaginary part.")
            given = given.real
        with np.errstate(all="ignore"):
            # Stock casts the value itself, and NumPy 1 reads "0" as True there but not in an array.
            source = value if given.dtype.kind in "SU" else given
            return self._compare(given, np.asarray(source, self._dtype))

    def _compare(self, given: np.ndarray, cast: np.ndarray) -> np.ndarray:
        meant = given
        if given.dtype.kind not in "biufc":
            try:
                meant = given.astype(complex if self._dtype.kind == "c" else float)
            except ValueError:
                raise Unfit(f"{quote(given.tolist())} is text, not a {self._type.name}.") from None
        if self._type.is_floating or self._type.is_complex:
            changed = np.isfinite(meant) & ~np.isfinite(cast)
        else:
            changed = cast != meant
        if changed.any():
            raise Unfit(
                f"{_first(given, changed)} would become {cast[changed].item(0)}. "
                "Fix the value or the tensor's dtype, or cast it yourself if you mean that."
            )
        return cast


def _fits(shape: tuple[int, ...], sizes: list[int | None] | None) -> bool:
    if sizes is None:
        return True
    pairs = zip(shape, sizes, strict=True)
    return len(shape) == len(sizes) and all(size in (None, given) for given, size in pairs)


def _refuse_masked(value: Any) -> None:
    """A cast drops the mask of a masked array, and with it the fact that values are missing."""
    rows = [value]
    while rows and isinstance(rows[0], list | tuple):  # Down to arrays or the last lists.
        if not (rows[0] and isinstance(rows[0][0], list | tuple | np.ndarray)):
            return  # NumPy itself warns of a masked number in a list, and makes it NaN.
        rows = [item for row in rows if isinstance(row, list | tuple) for item in row]
    for row in rows:
        if isinstance(row, np.ma.MaskedArray) and np.ma.is_masked(row):
            raise Unfit(
                "The value is a masked array, and what lies under its mask would be used as data. "
                "Drop the masked rows, or choose a value for them with .filled(...)."
            )


def _as_text(value: Any) -> np.ndarray:
    array = np.asarray(value, object)
    wrong = np.array([not isinstance(item, str | bytes) for item in array.flat], bool)
    if wrong.any():
        raise Unfit(f"{_first(array, wrong.reshape(array.shape))} is not str or bytes.")
    return array


def _first(array: np.ndarray, wrong: np.ndarray) -> str:
    """The first wrong element and its place, as `1.9 at [2]`."""
    index = tuple(np.argwhere(wrong)[0].tolist())
    item = array[index]
    text = str(item) if isinstance(item, np.number) else quote(array.item(*index))
    return f"{text} at {list(index)}" if index else text
