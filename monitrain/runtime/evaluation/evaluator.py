"""`Evaluator`: a model's metrics over all of some data."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain._tf.graph import editing
from monitrain.errors import UsageError
from monitrain.graph import reads_input, state_read, upstream, variable_ops
from monitrain.runtime.evaluation.batches import Batches
from monitrain.runtime.evaluation.formulas import Formulas
from monitrain.runtime.evaluation.runner import BatchRunner, fed_tensors
from monitrain.runtime.evaluation.setup import Feeds, Setup
from monitrain.runtime.metric_set import MetricSet

logger = logging.getLogger("monitrain")


@dataclasses.dataclass
class _Prepared:
    """The ops for batches that feed certain tensors."""

    formulas: Formulas
    runner: BatchRunner
    notes: list[str]
    has_warned: bool = False


class Evaluator:
    """Means are combined as `Formulas` says, and `(value, update_op)` pairs start from zero.

    Attributes:
        fetches: What the metrics run on each batch.
    """

    def __init__(self, metrics: Mapping[str, Any], setup: Setup) -> None:
        if not metrics:
            raise UsageError(
                f"There is nothing for {setup.owner} to measure: give a loss or metrics."
            )
        self.setup, self._names = setup, list(metrics)
        checker = setup.checker
        self._means = {
            name: _tensor(name, metric, setup)
            for name, metric in metrics.items()
            if not isinstance(metric, tuple | list)
        }
        # A saved variable that the model itself uses is not a metric's total, whatever reads it.
        used = setup.training_state | state_read(upstream(self._means.values()))
        self._metrics = MetricSet(metrics, checker, keep=used - _local_state(setup.graph))
        self.fetches = checker.flatten(list(self._metrics.fetches.values()))
        self._prepared: dict[frozenset[int], _Prepared] = {}

    def problems(self, batches: Batches) -> Exception | None:
        """What would make an evaluation fail, as far as it shows without running one."""
        runner = self._prepare(batches).runner
        runner.input.require_an_end(batches.limit)
        return next(filter(None, map(runner.problems, batches.samples)), None)

    def notes(self, batches: Batches) -> list[str]:
        """About the metrics whose values may depend on the batch size."""
        return self._prepare(batches).notes

    def runner(self, batches: Batches) -> BatchRunner:
        return self._prepare(batches).runner

    def evaluate(
        self, session: v1.Session, batches: Batches, *, warn: bool = True
    ) -> dict[str, Any]:
        prepared, metrics = self._prepare(batches), self._metrics
        runner, width = prepared.runner, len(prepared.formulas.fetches)
        rows, sizes = [], []
        with runner.running(session, batches):
            metrics.reset(runner.stepper(session).runner)
            for batch, results in runner.results(session, batches, self.setup.feeds):
                size = runner.count_examples(batch) if batch else int(np.prod(results[-1]))
                if size:
                    rows.append(results[:width])
                    sizes.append(size)
            streamed = metrics.read(runner.stepper(session).runner)
        if not sizes:
            raise UsageError(f"The data for {self.setup.owner} has no examples.")
        if warn and len(sizes) > 1 and not prepared.has_warned:
            prepared.has_warned = True
            for note in prepared.notes:
                logger.warning("%s", note)
        found = prepared.formulas.combine(rows, sizes) | streamed
        return {k: found[k] if np.ndim(found[k]) else float(found[k]) for k in self._names}

    def _prepare(self, batches: Batches) -> _Prepared:
        sample = batches.samples[0]
        key = frozenset(map(id, fed_tensors(sample, self.setup)))
        if key not in self._prepared:
            with editing(self.setup.graph), self.setup.graph.name_scope(None):
                self._prepared[key] = self._add_ops(sample)
        return self._prepared[key]

    def _add_ops(self, sample: Feeds) -> _Prepared:
        setup = self.setup
        data, others = fed_tensors(sample, setup), fed_tensors(setup.feeds(0), setup)
        formulas = Formulas(self._means, data, others)
        # The metrics themselves run too, for their updates and their checks.
        fetches = [*formulas.fetches, *self.fetches]
        if not sample:
            fetches.append(_size_of_graph_batch(upstream(self.fetches, others)))
        notes = [
            f"The evaluated {name!r} may change with the batch size, as {doubt}. That part is "
            "averaged over the batches. For a value of the whole data, write it with sums and "
            "means over the examples, or as a (value, update_op) pair."
            for name, doubt in formulas.doubts.items()
        ]
        return _Prepared(formulas, BatchRunner(fetches, sample, setup), notes)


def _tensor(name: str, metric: Any, setup: Setup) -> tf.Tensor:
    found = setup.checker.flatten(metric)
    if len(found) != 1 or not isinstance(found[0], tf.Tensor):
        raise UsageError(
            f"The metric {name!r} must be a tensor of this graph or a (value, update_op) pair, "
            f"not {metric!r}."
        )
    return found[0]


def _local_state(graph: tf.Graph) -> set[tf.Operation]:
    return {
        op for v in graph.get_collection(v1.GraphKeys.LOCAL_VARIABLES) for op in variable_ops(v)
    }


def _size_of_graph_batch(ops: Mapping[tf.Operation, Any]) -> tf.Tensor:
    """The length of the first value that is read, as a vector of one number or none."""
    readers = (op for op in ops if reads_input(op) and op.graph.is_fetchable(op))
    values = [tensor for op in readers for tensor in op.outputs[:1] if tensor.dtype != tf.variant]
    return tf.shape(values[0])[:1] if values else tf.constant([1])
