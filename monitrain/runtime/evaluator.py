"""Runs tensors over data in a live session, and leaves the session as it was."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain.compiler.isolation import isolate
from monitrain.compiler.runner import Runner
from monitrain.data import Source, batch_length, input_ops
from monitrain.errors import UsageError
from monitrain.feeds import FeedChecker, Request
from monitrain.graph import upstream
from monitrain.runtime.metric_set import MetricSet, changed_by

Feeds = Mapping[Any, Any]

_TABLE_EDITS = ("LookupTableInsertV2", "LookupTableRemoveV2")


def require_an_end(source: Source, limit: int | None) -> None:
    if source.endless and limit is None:
        raise UsageError(
            "This Dataset repeats for ever, so a pass over it would never end. Drop its "
            "repeat(), add take(n), or pass max_batches."
        )


def batches_of(source: Source, inputs: Feeds | None, limit: int | None = None) -> Iterator[Feeds]:
    """Consume `source`, keying its batches by tensor where `inputs` gives the names' tensors."""
    require_an_end(source, limit)
    for _ in itertools.count() if limit is None else range(limit):
        if not (batches := source.peek(1)):
            return
        source.advance(1)
        yield batches[0] if inputs is None else {inputs[k]: v for k, v in batches[0].items()}


class _TableCopy:
    """Fetch `entries` to copy a mutable table; feed them to `put_back` to restore it."""

    def __init__(self, table: tf.Operation) -> None:
        handle, keys, values = table.outputs[0], *map(table.get_attr, ("key_dtype", "value_dtype"))
        export = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values)
        self.entries = list(export)
        self.put_back = tf.raw_ops.LookupTableImportV2(
            table_handle=handle, keys=export[0], values=export[1]
        )


class Pass:
    """The same fetches over many batches. Make it while the graph is open.

    Args:
        fetches: Tensors and ops.
        fed: The keys that will be fed.
        checker: Checks each batch.
        owner: What errors call this pass.

    Attributes:
        readers: The ops through which the fetches would use up the graph's own input.
    """

    def __init__(
        self, fetches: Sequence[Any], fed: Iterable[Any], checker: FeedChecker, owner: str
    ) -> None:
        self._checker, self._owner = checker, owner
        self._fed = [tensor for key in fed for tensor in checker.resolve(key)]
        flat = checker.flatten(fetches)
        copies = dict(zip(map(id, flat), isolate(flat, self._fed), strict=True))
        self._fetches = [copies.get(id(fetch), fetch) for fetch in fetches]
        self._ops = upstream(flat, self._fed)
        self.readers = input_ops(self._ops)
        self._changed = changed_by(self._ops)
        edits = (op for op in self._ops if op.type in _TABLE_EDITS)
        self._tables = [_TableCopy(table) for table in {op.inputs[0].op for op in edits}]

    def problems(self, batch: Feeds, extra: Feeds) -> Exception | None:
        """What would keep this batch from running."""
        return self._checker.problems(self._requests(batch, extra))

    def results(
        self, runner: Runner, batches: Iterable[Feeds], extra: Callable[[int], Feeds]
    ) -> Iterator[tuple[Feeds, list[Any]]]:
        """Each batch with its results, until the batches or the graph's own input run out."""
        for index, batch in enumerate(batches):
            prepared = self._checker.prepare(self._requests(batch, extra(index)), None)
            try:
                flat = runner.run(prepared.signature, prepared.values)
            except tf.errors.OutOfRangeError as error:
                if index and error.op in self.readers:
                    return
                raise
            except tf.errors.InvalidArgumentError as error:
                raise prepared.explain(error) from None
            yield batch, prepared.results(flat)[0]

    @contextlib.contextmanager
    def harmless(self, session: v1.Session) -> Iterator[None]:
        """Put back afterwards whatever variables and tables the fetches change."""
        before = [np.array(value) for value in session.run(self._changed)] if self._changed else []
        entries = [session.run(table.entries) for table in self._tables]
        try:
            yield
        finally:
            for table, saved in zip(self._tables, entries, strict=True):
                session.run(table.put_back, dict(zip(table.entries, saved, strict=True)))
            for variable, value in zip(self._changed, before, strict=True):
                session.run(variable.initializer, {variable.initializer.inputs[1]: value})

    def _requests(self, batch: Feeds, extra: Feeds) -> list[Request]:
        return [Request(self._owner, self._fetches, batch, extra)]


class Evaluator(Pass):
    """Metrics over all of some data: batch means weighted by size, and streaming metrics."""

    def __init__(
        self, metrics: Mapping[str, Any], fed: Iterable[Any], checker: FeedChecker, owner: str
    ) -> None:
        if not metrics:
            raise UsageError(f"There is nothing for {owner} to measure: give a loss or metrics.")
        self._names = list(metrics)
        self._metrics = MetricSet(metrics, checker)
        super().__init__(list(self._metrics.fetches.values()), fed, checker, owner)
        self._counted: tuple[Any, int] | None = None
        if self.readers:  # Nothing fed tells such a batch's size.
            self._fetches.append(tf.shape(self.readers[0].outputs[0])[:1])

    def evaluate(
        self,
        session: v1.Session,
        runner: Runner,
        batches: Iterable[Feeds],
        extra: Callable[[int], Feeds],
    ) -> dict[str, Any]:
        metrics = self._metrics
        sums, count = dict.fromkeys(self._names, 0.0), 0
        with self.harmless(session):
            metrics.reset(runner)
            for batch, results in self.results(runner, batches, extra):
                size = int(np.prod(results.pop())) if self.readers else self._size(batch)
                count += size
                for name, value in zip(self._names, results, strict=True):
                    if size and name not in metrics.streaming:
                        sums[name] += size * float(value.mean() if value.ndim else value)
            streamed = metrics.read(runner)
        if not count:
            raise UsageError(f"The data for {self._owner} has no examples.")
        found = {name: total / count for name, total in sums.items()} | streamed
        return {name: v if np.ndim(v) else float(v) for name, v in found.items()}

    def _size(self, batch: Feeds) -> int:
        """The number of examples. They lie along an open axis, which need not be the first."""
        if self._counted is None:
            tensors = {k: self._checker.resolve(k) for k in batch}
            shapes = {k: t[0].shape.as_list() for k, t in tensors.items() if t[0].shape.rank}
            open_ = [k for k, shape in shapes.items() if None in shape and len(tensors[k]) == 1]
            key = min(open_, key=lambda k: shapes[k].count(None), default=None)
            self._counted = key, 0 if key is None else shapes[key].index(None)
        key, axis = self._counted
        return np.shape(batch[key])[axis] if key in batch else batch_length(batch)
