"""Makes one step of the user's train op out of several batches.

Each batch but the last is a run that adds its gradients to running totals. The last is the user's
own run, whose gradients are replaced, before any clipping, by those of all the batches together.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain._tf.graph import editing
from monitrain.checkpoints.contents import some
from monitrain.cluster.gradients import (
    Gradients,
    follow_the_batch,
    loss_terms,
    mean_weight,
    source,
    supply,
    tapping,
    used_by,
)
from monitrain.errors import UsageError
from monitrain.graph import is_optimizer_update, name_and_line, upstream
from monitrain.model import InOrder, Model
from monitrain.model.building import Built
from monitrain.model.validation import flatten

GATHERING_RUNS = ("__monitrain_gathering_runs",)  # Collections under a tuple are not saved.


def build_accumulating(build: Callable[[], Built], count: int) -> Built:
    """Call `build`, and give its model `count` runs for each one that takes gradients."""
    with tapping() as tapped:
        built = build()
    model = built.model
    calls = used_by(model, tapped, "accumulate")
    if weights := [v.op.name for v in follow_the_batch(model, calls) if v.trainable]:
        raise UsageError(
            f"accumulate cannot train {some(weights)}, whose update uses the batch other than "
            "through gradients taken outside any tf.function, cond or loop."
        )
    with editing(model.graph), model.graph.name_scope("accumulate/"):
        distinct = {id(run): run for run in model.runs}
        owners = {key: _calls_of(run, calls) for key, run in distinct.items()}
        last = next(id(run) for run in reversed(model.runs) if owners[id(run)])
        expanded, measured = {key: [run] for key, run in distinct.items()}, {}
        for key, own in owners.items():
            if own:
                totals = _Totals()
                _combine_gradients(model, own, totals)
                if key == last and len(model.runs) == 1:
                    measured = _combine_measures(model, totals)
                expanded[key] = totals.runs(distinct[key], count)
    train_op = InOrder(each for run in model.runs for each in expanded[id(run)])
    return Built(dataclasses.replace(model, train_op=train_op, **measured), built.params)


class _Totals:
    """Running totals in local variables, which the user's run empties when it has read them."""

    def __init__(self) -> None:
        self._adds: list[tf.Operation] = []
        self._resets: list[tf.Operation] = []

    def sum(self, value: tf.Tensor) -> tf.Tensor:
        """The sum of `value` over the step's batches."""
        return self._keep(value, tf.zeros([], value.dtype), tf.add)

    def join(self, rows: tf.Tensor) -> tf.Tensor:
        """The `rows` of the step's batches, one after another."""
        empty = tf.zeros([0, *rows.shape.as_list()[1:]], rows.dtype)
        return self._keep(rows, empty, lambda earlier, new: tf.concat([earlier, new], 0))

    def mean(self, value: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
        weight = tf.cast(weight, value.dtype)
        weighted = self.sum(tf.math.multiply_no_nan(value, weight))
        return tf.math.divide_no_nan(weighted, self.sum(weight))

    def runs(self, last: Any, count: int) -> list[Any]:
        gather = tf.group(self._adds, name="gather")
        if update := next((op for op in upstream([gather]) if is_optimizer_update(op.type)), None):
            raise UsageError(
                f"accumulate cannot take gradients that wait for {name_and_line(update)}, which "
                "would then run for every batch. List the updates in an mt.InOrder."
            )
        v1.add_to_collection(GATHERING_RUNS, gather)
        return [*[gather] * (count - 1), [last, *self._resets]]

    def _keep(self, value: tf.Tensor, empty: tf.Tensor, combine: Callable[..., Any]) -> tf.Tensor:
        local = [v1.GraphKeys.LOCAL_VARIABLES]
        any_shape = tf.TensorShape(None)
        kept = v1.Variable(
            empty, False, collections=local, name="total", use_resource=True, shape=any_shape
        )
        total = combine(kept.read_value(), value)
        self._adds.append(kept.assign(total, read_value=False))
        with tf.control_dependencies([total]):
            self._resets.append(kept.assign(empty, read_value=False))
        return total


def _calls_of(run: Any, calls: Sequence[Gradients]) -> list[Gradients]:
    ops = upstream(each.graph.as_graph_element(each) for each in flatten(run))
    return [call for call in calls if call.taps[0].op in ops]


def _combine_gradients(model: Model, calls: Sequence[Gradients], totals: _Totals) -> None:
    for call in calls:
        scale = _weight(model, call.losses)
        share = None if scale is None else tf.math.reciprocal_no_nan(totals.sum(scale))
        for tap in call.dense:
            supply(tap, _scaled(totals.sum(_scaled(source(tap), scale)), share))
        for values, indices in call.sparse:
            supply(values, _scaled(totals.join(_scaled(source(values), scale)), share))
            supply(indices, totals.join(source(indices)))


def _weight(model: Model, losses: Sequence[tf.Tensor]) -> tf.Tensor | None:
    """How much this batch counts in the mean of all the batches. None if the loss is a sum."""
    terms = loss_terms(model, losses)
    if terms.sums and (others := terms.means + terms.constants):
        raise UsageError(
            f"accumulate cannot combine a loss in which {name_and_line(terms.sums[0])} is a sum "
            f"over the batch and {name_and_line(others[0])} is not. Make the first a mean."
        )
    if terms.mixes_counts:
        masked = next(iter(terms.counts))
        other = next(mean for mean in terms.means if mean is not masked)
        raise UsageError(
            f"accumulate cannot combine {name_and_line(masked)}, a mean over a mask, with "
            f"{name_and_line(other)}, which divides by another count. Divide both by one count, or "
            "by constants."
        )
    return None if terms.sums else mean_weight(model, losses)


def _scaled(value: tf.Tensor, factor: tf.Tensor | None) -> tf.Tensor:
    return value if factor is None else tf.math.multiply_no_nan(value, tf.cast(factor, value.dtype))


def _combine_measures(model: Model, totals: _Totals) -> dict[str, Any]:
    """The loss and the batch metrics of all the step's batches."""

    def combined(tensor: Any) -> tf.Tensor:
        tensor = model.graph.as_graph_element(tensor)
        value = tf.reduce_mean(tensor if tensor.dtype.is_floating else tf.cast(tensor, tf.float64))
        terms = loss_terms(model, [tensor])
        if terms.sums and not tensor.shape.rank:
            return totals.sum(value)
        return totals.mean(value, mean_weight(model, [tensor]))

    loss, trained = (
        model.step_loss,
        upstream(map(model.graph.as_graph_element, flatten(model.runs))),
    )

    def is_free(metric: Any) -> bool:  # It needs no input that training lacks.
        needed = upstream([model.graph.as_graph_element(metric)])
        return all(
            op in trained for op in needed if op.type == "Placeholder" or op.op_def.is_stateful
        )

    metrics = {
        name: combined(metric)
        if not isinstance(metric, tuple | list) and is_free(metric)
        else metric
        for name, metric in model.step_metrics.items()
    }
    return {"train_loss": None if loss is None else combined(loss), "train_metrics": metrics}
