"""Batches from Python: sequences, other iterables, iterators and functions that return them."""

import contextlib
import inspect
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.data import eagerly
from monitrain.data.batches import is_batch, is_mapping, is_scipy_sparse, spec_of
from monitrain.data.datasets import read_epoch
from monitrain.data.source import ReadOptions
from monitrain.data.streams import Position, StreamSource
from monitrain.errors import UsageError

# Batches taken from an iterator but never consumed, kept for the next source that reads it.
_unconsumed: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def is_indexed(data: Any) -> bool:
    return isinstance(data, Sequence) or (
        isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, Iterable)
    )


class IterableSource(StreamSource):
    kind = "an iterable"

    def __init__(self, data: Any, options: ReadOptions) -> None:
        self._data = data
        # The user's code may build ops, and by then the model's finished graph is the default.
        is_eager = tf.executing_eagerly()
        self._as_given = eagerly if is_eager else tf.compat.v1.get_default_graph().as_default
        self._is_function = not isinstance(data, Iterable) and not is_indexed(data)
        self.rewindable = not isinstance(data, Iterator)
        self.can_repeat = self.reads_ahead = type(data) in (list, tuple)
        if is_indexed(data) and len(data) == 0:
            raise UsageError(f"The {options.role} is empty: it has no batches.")
        if self._is_function:
            _check_takes_nothing(data, options.role)
        length = None
        with contextlib.suppress(TypeError, NotImplementedError):  # Endless loaders refuse len().
            length = len(data) if self.rewindable else None
        super().__init__(options, length)

    def _inexact(self) -> str | None:
        role = self._options.role
        if is_indexed(self._data):
            return None
        if not self.rewindable:
            return (
                f"the {role} is a Python iterator, whose position cannot be saved; a resumed run "
                "takes whatever it yields next"
            )
        return (
            f"the {role} comes from Python code, whose state cannot be saved; a resumed run skips "
            "the batches it has seen, which is exact only if the code yields the same ones again"
        )

    def close(self) -> None:
        if not self.rewindable and self._queue:
            with contextlib.suppress(TypeError):  # Built-in iterators take no weak references.
                _unconsumed.setdefault(self._data, [])[:0] = [raw for _, raw in self._queue]
        self._move_to(self._position)

    def _specs(self) -> dict[Any, Any]:
        if not (self._queue or self._read()):
            return {}
        return {key: spec_of(value) for key, value in self._by_name(self._queue[0][1]).items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # An iterator cannot give again what was peeked, so that stays queued.
        kept = [] if self.rewindable else [raw for _, raw in self._queue]
        super().load_state_dict(state)
        for raw in kept:
            self._queue.append((self._cursor, raw))
            self._cursor = self._cursor._replace(read=self._cursor.read + self._options.workers)

    def _read(self) -> bool:
        if self.reads_ahead:
            return super()._read()
        with self._as_given():
            return super()._read()

    def _next_group(self, batches: Iterator[Any]) -> list[Any]:
        self.waiting = True
        try:
            return super()._next_group(batches)
        finally:
            self.waiting = False

    def _open(self, position: Position) -> Iterator[Any]:
        data = self._data() if self._is_function else self._data
        if isinstance(data, tf.data.Dataset):
            return self._skip(read_epoch(data, position.epoch, self._options), position.read)
        if is_mapping(data) or hasattr(data, "shape") or _is_arrays(data) or not _is_readable(data):
            raise UsageError(
                f"The function given as {self._options.role} returned a {type(data).__name__}, "
                "not an iterable of batches. If it loads whole arrays, call it and pass them as a "
                "mapping."
            )
        if is_indexed(data):
            batches = map(data.__getitem__, range(position.read, len(data)))
            return batches if self.reads_ahead else map(snapshot, batches)
        if self.rewindable:
            return map(snapshot, self._skip(iter(data), position.read))
        return itertools.chain(_left_over(data), map(snapshot, data))


def _is_arrays(data: Any) -> bool:
    return isinstance(data, tuple) and bool(data) and not is_batch(data[0])


def _is_readable(data: Any) -> bool:
    return isinstance(data, Iterable) or is_indexed(data)


def _check_takes_nothing(function: Any, role: str) -> None:
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise UsageError(
            f"The function given as {role} is called with no arguments, but is {error}."
        ) from None


def _left_over(iterator: Any) -> Iterator[Any]:
    batches: list[Any] = []
    with contextlib.suppress(TypeError):
        batches = _unconsumed.get(iterator, [])
    while batches:
        yield batches.pop(0)


def snapshot(raw: Any) -> Any:
    """Copy a batch, as the code that made it may write the next one into the same arrays."""
    if isinstance(raw, np.ndarray) or is_scipy_sparse(raw):
        return raw.copy()
    if isinstance(raw, tf.Tensor) and not tf.is_symbolic_tensor(raw):
        return raw.numpy()
    if isinstance(raw, Mapping):
        return {key: snapshot(value) for key, value in raw.items()}
    if isinstance(raw, list) and not is_batch(raw):
        return list(map(snapshot, raw)) if raw and isinstance(raw[0], list) else raw.copy()
    if type(raw) in (list, tuple):
        return type(raw)(map(snapshot, raw))
    if hasattr(raw, "_make"):  # A named tuple, such as a SparseTensorValue.
        return raw._make(map(snapshot, raw))
    return raw
