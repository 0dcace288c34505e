"""Runs tensors over data in a live session, and leaves the session as it was."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain import graphs
from monitrain.data import Source, batch_length, input_ops
from monitrain.engine.isolation import isolate
from monitrain.engine.runner import Runner
from monitrain.errors import UsageError
from monitrain.feeds import FeedChecker, Request
from monitrain.hooks.core.metric_set import MetricSet, changed_by

Feeds = Mapping[Any, Any]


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
        self._ops = graphs.upstream(flat, self._fed)
        self.readers = input_ops(self._ops)
        self._changed = changed_by(self._ops)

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
        """Put back afterwards whatever variables the fetches change."""
        before = [np.array(value) for value in session.run(self._changed)] if self._changed else []
        try:
            yield
        finally:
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
                size = int(np.prod(results.pop())) if self.readers else batch_length(batch)
                count += size
                for name, value in zip(self._names, results, strict=True):
                    if size and name not in metrics.streaming:
                        sums[name] += size * float(value.mean() if value.ndim else value)
            streamed = metrics.read(runner)
        if not count:
            raise UsageError(f"The data for {self._owner} has no examples.")
        found = {name: total / count for name, total in sums.items()} | streamed
        return {name: v if np.ndim(v) else float(v) for name, v in found.items()}
