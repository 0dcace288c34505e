"""Joins one worker's step to the others', so that together they are one step on the whole batch."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from monitrain._tf.graph import editing
from monitrain.checkpoints.contents import some
from monitrain.cluster.collectives import Collectives
from monitrain.cluster.gradients import (
    Gradients,
    batch_rows,
    follow_the_batch,
    mean_weight,
    source,
    supply,
)
from monitrain.errors import UsageError
from monitrain.graph import is_statistic

if TYPE_CHECKING:
    from monitrain.trainer.program import Program


def join_steps(program: "Program", calls: Sequence[Gradients], across: Collectives) -> None:
    """Average the gradients, the loss, the batch metrics and the normalisation statistics."""
    model = program.model

    def mean(tensor: Any) -> tf.Tensor:
        tensor = program.graph.as_graph_element(tensor)
        value = tf.reduce_mean(tensor if tensor.dtype.is_floating else tf.cast(tensor, tf.float64))
        return across.mean([value], mean_weight(model, [tensor]))[0]

    statistics = _statistics(program, calls)
    with editing(program.graph), program.graph.name_scope("all_reduce"):
        for call in calls:
            weight = mean_weight(model, call.losses)
            means = across.mean(list(map(source, call.dense)), weight) if call.dense else []
            for tap, value in zip(call.dense, means, strict=True):
                supply(tap, value)
            for values, indices in call.sparse:
                joined = across.slices(source(values), source(indices), weight)
                supply(values, joined[0])
                supply(indices, joined[1])
        metrics = {
            name: metric if isinstance(metric, tuple | list) else mean(metric)
            for name, metric in model.step_metrics.items()
        }
        loss = None if model.step_loss is None else mean(model.step_loss)
        program.model = dataclasses.replace(model, train_loss=loss, train_metrics=metrics)

        def average_statistics() -> list[Any]:
            rows = batch_rows(model, calls[-1].taps)
            means = across.mean([variable.read_value() for variable in statistics], rows)
            return [v.assign(m, read_value=False) for v, m in zip(statistics, means, strict=True)]

        if statistics:
            program.append(average_statistics)


def _statistics(program: "Program", calls: Sequence[Gradients]) -> list[Any]:
    """Of the variables that a worker's own batch changes, those that are right to average."""
    drifting = follow_the_batch(program.model, calls, [program.new_step], program.draw(0))
    if weights := [v.op.name for v in drifting if v.trainable]:
        raise UsageError(
            f"All-reduce would let the workers' weights drift apart: the update of {some(weights)} "
            "uses the batch or random numbers other than through gradients taken outside any "
            "tf.function, cond or loop. Use parameter servers, or one process."
        )
    if others := [v.op.name for v in drifting if not is_statistic(v.op)]:
        program.notes.append(f"Each worker has its own {some(others)}; the chief's is saved.")
    return [v for v in drifting if is_statistic(v.op)]
