"""Data that comes in ready-made batches, one after another, and so must be queued to be peeked."""

import abc
import collections
import itertools
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from monitrain.data.batches import (
    Batch,
    copy_rows,
    flattened,
    is_batch,
    is_mapping,
    is_scipy_sparse,
    label,
    leaves,
    require_unmasked,
)
from monitrain.data.source import ReadOptions, Source, logger
from monitrain.errors import UsageError

_LONGEST_FILL_SECS = 0.2  # Data that slows down must not hold up a signal.


class Position(NamedTuple):
    """An epoch, and how many of its batches come before, those of other workers included."""

    epoch: int
    read: int


class StreamSource(Source):
    """Subclasses open an epoch at a position; this queues, shares out and names the batches."""

    def __init__(self, options: ReadOptions, length: int | None) -> None:
        super().__init__(options)
        self._length = length  # Batches in an epoch: as declared, or as last counted.
        self._declared_length = length
        self._move_to(Position(0, 0))

    def peek(self, n: int) -> list[Batch]:
        batches: list[Batch] = []
        try:
            batches.extend(self._upcoming(n))
        except Exception:
            if not batches:
                raise
        return batches

    def fill(self, buffers: Mapping[Any, np.ndarray], n: int) -> int:
        filled, deadline = 0, time.monotonic() + _LONGEST_FILL_SECS
        if not self.reads_ahead:
            n = min(n, max(1, len(self._queue)))
        try:
            for batch in self._upcoming(min([n, *map(len, buffers.values())])):
                if len(batch) != len(buffers):
                    return filled
                for key, out in buffers.items():
                    value = np.asarray(batch[key])[np.newaxis]
                    row = out[filled : filled + 1]
                    if value.shape != row.shape or not copy_rows(row, value):
                        return filled
                filled += 1
                if time.monotonic() > deadline:
                    break
        except Exception:  # The batch stays next, and whoever peeks it is told what is wrong.
            pass
        return filled

    def advance(self, n: int) -> None:
        for _ in range(n):
            if not (self._queue or self._read()):
                break
            self._queue.popleft()
            self.consumed += 1

    @property
    def epoch(self) -> float:
        epoch, read = self._position
        return epoch + (min(1.0, read / self._length) if self._length else 0.0)

    @property
    def total_batches(self) -> int | None:
        epochs, workers = self._options.epochs, self._options.workers
        if epochs is None or self._length is None:
            return None
        epoch, read = self._position
        return self.consumed + max(
            0, (epochs - epoch) * (self._length // workers) - read // workers
        )

    @property
    def finished_epochs(self) -> bool:
        return not self._options.allows(self._position.epoch)

    @abc.abstractmethod
    def _open(self, position: Position) -> Iterator[Any]:
        """The rest of an epoch's batches."""

    @property
    def _position(self) -> Position:
        return self._queue[0][0] if self._queue else self._cursor

    def _move_to(self, position: Position) -> None:
        self._cursor = position  # Of the next batch to be read.
        self._batches: Iterator[Any] | None = None
        self._queue: collections.deque[tuple[Position, Any]] = collections.deque()
        self._error: Exception | None = None
        self._exhausted = False

    def _start_epoch(self, epoch: int) -> None:
        self._move_to(Position(epoch, 0))

    def _state(self) -> dict[str, Any]:
        return {**self._position._asdict(), "length": self._declared_length}

    def _restore(self, state: Mapping[str, Any]) -> None:
        if state["length"] == self._declared_length:
            self._resume(state)
            return
        before, now = (
            n or "an unknown number of" for n in (state["length"], self._declared_length)
        )
        logger.warning(
            f"The {self._options.role} had {before} batches and now has {now} batches, "
            f"so it goes on from the start of epoch {state['epoch'] + 1}."
        )
        self._start_epoch(state["epoch"])

    def _resume(self, state: Mapping[str, Any]) -> None:
        self._move_to(Position(state["epoch"], state["read"]))

    def _skip(self, batches: Iterator[Any], count: int) -> Iterator[Any]:
        if count:
            logger.info(f"Reading past {count} batches of the {self._options.role} to resume.")
        return itertools.islice(batches, count, None)

    def _upcoming(self, n: int) -> Iterator[Batch]:
        for i in range(n):
            if i == len(self._queue) and not self._read():
                break
            yield self._named(*self._queue[i])

    def _read(self) -> bool:
        """Queue one more batch if there is one. After an error, raise it every time."""
        if self._error is not None:
            raise self._error
        try:
            while not self._exhausted and self._options.allows(self._cursor.epoch):
                if self._batches is None:
                    self._batches = self._open(self._cursor)
                group = self._next_group(self._batches)
                if len(group) == self._options.workers:
                    self._queue.append((self._cursor, group[self._options.worker]))
                    self._cursor = Position(self._cursor.epoch, self._cursor.read + len(group))
                    return True
                self._end_epoch(self._cursor.read + len(group))
        except Exception as error:
            self._error = error
            raise
        return False

    def _next_group(self, batches: Iterator[Any]) -> list[Any]:
        """A batch for each worker, or fewer at the end of an epoch."""
        return list(itertools.islice(batches, self._options.workers))

    def _end_epoch(self, length: int) -> None:
        options, epoch = self._options, self._cursor.epoch
        self._batches = None
        if self._cursor.read:
            self._length, self._cursor = length, Position(epoch + 1, 0)
            self._exhausted = not self.rewindable
        elif length:
            raise UsageError(
                f"The {options.role} has {length} batches, too few for {options.workers} workers."
            )
        elif epoch == 0:
            used = "" if self.rewindable else " An iterator can be read only once."
            raise UsageError(f"The {options.role} is empty: it gave no batches.{used}")
        else:
            self._exhausted = True
        expected_more = self.rewindable or options.epochs is not None
        if self._exhausted and expected_more and options.allows(self._cursor.epoch):
            logger.warning(
                f"The {options.role} has no batches for epoch {self._cursor.epoch + 1}, as an "
                "iterator can be read only once. Pass a function that makes one for each epoch."
            )

    def _named(self, position: Position, raw: Any) -> Batch:
        where = f"Batch {position.read + 1} of the"
        batch, values = split(raw)
        batch = flattened(batch, self._names or ())
        if values:
            if self._names is None:
                raise UsageError(
                    f"{where} {self._options.role} is a {type(raw).__name__}. It must be a "
                    "mapping, as there are no model inputs to match it to by position."
                )
            free = [name for name in self._names if name not in batch]
            if len(values) > len(free):
                raise UsageError(
                    f"{where} {self._options.role} has {len(batch) + len(values)} values, but the "
                    f"model has {len(self._names)} inputs: {', '.join(map(str, self._names))}."
                )
            batch.update(zip(free, values, strict=False))
        self._check_columns(batch, where)
        for key, value in batch.items():
            if type(value) is np.ndarray:
                continue
            require_unmasked(value, f"{label(key)!r} in {where.lower()} {self._options.role}")
            if is_scipy_sparse(value):
                batch[key] = self._from_scipy(key, value)
        return batch

    def _by_name(self, raw: Any) -> Batch:
        """Name a batch or its spec without checking it; unbound, as Keras names a tuple."""
        batch, values = split(raw)
        batch = leaves(batch, lists=False)
        usual = ("y", "sample_weight") if batch else ("x", "y", "sample_weight")
        free = (name for name in self._names or usual if name not in batch)
        return batch | dict(zip(free, values, strict=False))


def _holds_arrays(item: Any) -> bool:
    """Whether `item` is a tuple of arrays, at any depth, as opposed to one value."""
    is_tuple = isinstance(item, tuple) and is_batch(item)
    return is_tuple and all(hasattr(part, "shape") or _holds_arrays(part) for part in item)


def split(raw: Any) -> tuple[Batch, list[Any]]:
    """The values of a batch that have names, and those that have only a position."""
    if is_mapping(raw):
        return dict(raw.items()), []
    named: Batch = {}
    values: list[Any] = []
    for item in raw if is_batch(raw) else (raw,):
        if is_mapping(item):
            named.update(item.items())
        elif _holds_arrays(item):
            values += tf.nest.flatten(item)
        else:
            values.append(item)
    return named, values
