"""Batches cut from whole arrays, in an order that depends only on the seed and the epoch."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from monitrain.data.batches import Batch, flattened, is_scipy_sparse, label, leaves, spec_of
from monitrain.data.columns import as_columns, count_classes, label_key, take, take_into
from monitrain.data.source import ReadOptions, Source, logger
from monitrain.errors import UsageError


class _Span(NamedTuple):
    """Consecutive batches of one size in one epoch. `size` counts the rows of all workers."""

    epoch: int
    offset: int
    batches: int
    size: int


class ArraySource(Source):
    """The position is an epoch and a number of examples, so it survives a new batch size."""

    kind = "arrays"
    can_repeat = True

    def __init__(
        self, data: Any, options: ReadOptions, *, batch_size: int, seed: int | None
    ) -> None:
        super().__init__(options)
        self._data = data
        try:
            self._use(leaves(data, lists=False))
        except UsageError as error:  # Only the model can tell whether a list holds several columns.
            try:
                self._use(leaves(data, lists=True))
            except UsageError:
                raise error from None
        self._size = batch_size * options.workers
        self._seed = seed
        self._epoch = self._offset = 0

    def _use(self, columns: Mapping[Any, Any]) -> None:
        role, workers = self._options.role, self._options.workers
        self._columns = as_columns(columns, role)
        self.arrays = {k: c for k, c in self._columns.items() if not is_scipy_sparse(c)}
        self._length: int = next(iter(self._columns.values())).shape[0]
        if self._length < workers:
            raise UsageError(
                f"The {role} has {self._length} examples, too few for {workers} workers."
            )
        # Looking ahead crosses into the next epoch before this one is consumed.
        self._order = functools.lru_cache(maxsize=2)(functools.partial(_order, self._length))

    def bind(self, inputs: Collection[str], *, required: Iterable[str]) -> None:
        super().bind(inputs, required=required)
        columns = flattened(self._data, inputs)
        self._check_columns(columns)
        if columns.keys() != self._columns.keys():
            self._use(columns)

    def peek(self, n: int) -> list[Batch]:
        return [
            {key: self._take(key, column, rows) for key, column in self._columns.items()}
            for span in self._spans(n)
            for rows in self._rows(span)
        ]

    def samples(self) -> list[Batch]:
        batches, rows = self.peek(1), np.arange(self._length % self._size // self._options.workers)
        if batches and len(rows) and self._length > self._size:
            batches.append({key: self._take(key, c, rows) for key, c in self._columns.items()})
        return batches

    def _take(self, key: Any, column: Any, rows: np.ndarray) -> Any:
        return (
            self._from_scipy(key, column[rows]) if is_scipy_sparse(column) else take(column, rows)
        )

    def fill(self, buffers: Mapping[Any, np.ndarray], n: int) -> int:
        def fits(rows: np.ndarray) -> bool:
            return all(
                key in self._columns
                and out.shape[1:] == (rows.shape[1], *self._columns[key].shape[1:])
                for key, out in buffers.items()
            )

        filled = 0
        for span in self._spans(min([n, *map(len, buffers.values())])):
            rows = self._rows(span)
            if not fits(rows):
                break
            written = span.batches
            for key, out in buffers.items():
                part = out[filled : filled + span.batches]
                written = min(written, take_into(part, self._columns[key], rows))
            filled += written
            if written < span.batches:
                break
        return filled

    def advance(self, n: int) -> None:
        # Within an epoch, as most steps are, there are no spans to work out.
        if self._offset + (n + 1) * self._size < self._length and self._options.allows(self._epoch):
            self._offset += n * self._size
            self.consumed += n
            return
        for span in self._spans(n):
            self._epoch, self._offset = self._wrapped(
                span.epoch, span.offset + span.batches * span.size
            )
            self.consumed += span.batches

    @property
    def epoch(self) -> float:
        return self._epoch + self._offset / self._length

    @property
    def total_batches(self) -> int | None:
        if self._options.epochs is None:
            return None
        if self.finished_epochs:
            return self.consumed
        later_epochs = self._options.epochs - self._epoch - 1
        return (
            self.consumed + self._batches_from(self._offset) + later_epochs * self._batches_from(0)
        )

    @property
    def finished_epochs(self) -> bool:
        return not self._options.allows(self._epoch)

    def facts(self) -> dict[str, Any]:
        facts, key = super().facts(), label_key(self._columns)
        if key is not None:
            title = f"column {label(key)!r} of the {self._options.role}"
            facts["num_classes"] = functools.partial(count_classes, self._columns[key], title)
        return facts

    def close(self) -> None:
        self._order.cache_clear()
        # A finished run may wait long for the garbage collector.
        self._data = self._columns = self.arrays = {}

    def _specs(self) -> dict[Any, Any]:
        return {key: spec_of(column) for key, column in self._columns.items()}

    def _state(self) -> dict[str, Any]:
        layout = {"length": self._length, "batch_size": self._size, "seed": self._seed}
        return {"epoch": self._epoch, "offset": self._offset, **layout}

    def _restore(self, state: Mapping[str, Any]) -> None:
        role, epoch, offset = self._options.role, state["epoch"], state["offset"]
        if state["length"] != self._length:
            logger.warning(
                f"The {role} had {state['length']} examples and now has {self._length}, "
                f"so it goes on from the start of epoch {epoch + 1}."
            )
            offset = 0
        elif state["seed"] != self._seed and offset:
            logger.warning(
                f"The order of the {role} has changed with `seed` or `shuffle`, "
                f"so epoch {epoch + 1} starts again."
            )
            offset = 0
        elif state["batch_size"] != self._size:
            logger.warning(
                f"A step took {state['batch_size']} examples of the {role} and now takes "
                f"{self._size}. It goes on from the next unseen example."
            )
        self._epoch, self._offset = self._wrapped(epoch, offset)

    def _start_epoch(self, epoch: int) -> None:
        self._epoch, self._offset = epoch, 0

    def _wrapped(self, epoch: int, offset: int) -> tuple[int, int]:
        """Move on to the next epoch when too few examples remain to give each worker one."""
        return (epoch, offset) if self._length - offset >= self._options.workers else (epoch + 1, 0)

    def _batches_from(self, offset: int) -> int:
        whole, rest = divmod(self._length - offset, self._size)
        return whole + (rest >= self._options.workers)

    def _spans(self, n: int) -> Iterator[_Span]:
        epoch, offset = self._epoch, self._offset
        while n > 0 and self._options.allows(epoch):
            size = min(self._size, self._length - offset)
            batches = min(n, (self._length - offset) // size)
            yield _Span(epoch, offset, batches, size)
            epoch, offset = self._wrapped(epoch, offset + batches * size)
            n -= batches

    def _rows(self, span: _Span) -> np.ndarray:
        """This worker's row numbers, as `[batches, examples]`."""
        start, stop, seed = span.offset, span.offset + span.batches * span.size, self._seed
        rows = np.arange(start, stop) if seed is None else self._order(seed, span.epoch)[start:stop]
        if self._options.workers == 1:
            return rows.reshape(span.batches, span.size)
        share, spare = divmod(span.size, self._options.workers)
        worker = self._options.worker
        first = worker * share + min(worker, spare)
        return rows.reshape(span.batches, span.size)[:, first : first + share + (worker < spare)]


def _order(length: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy keeps RandomState's shuffle the same in every release, unlike Generator's.
    return np.random.RandomState(np.random.PCG64([epoch, seed])).permutation(length)
