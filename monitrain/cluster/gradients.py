"""Finds where gradients leave backpropagation, which is where several batches' are combined.

Clipping and every optimiser come after that point, so they see what one process would give them.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from monitrain._tf.cluster import passing_gradients
from monitrain._tf.rewiring import set_input
from monitrain.errors import UsageError
from monitrain.graph import (
    downstream,
    is_handle,
    name_and_line,
    reads_input,
    upstream,
    writers,
)
from monitrain.graph.means import Terms, terms_of
from monitrain.model import Model
from monitrain.model.validation import flatten


@dataclasses.dataclass
class Gradients:
    """What one call gave for the variables. Each tensor is a tap: an op that passes its input on.

    Attributes:
        losses: What was differentiated.
        sparse: `(values, indices)` pairs.
    """

    losses: list[tf.Tensor]
    dense: list[tf.Tensor]
    sparse: list[tuple[tf.Tensor, tf.Tensor]]

    @property
    def taps(self) -> list[tf.Tensor]:
        return [*self.dense, *(part for pair in self.sparse for part in pair)]


def source(tap: tf.Tensor) -> tf.Tensor:
    return tap.op.inputs[0]


def supply(tap: tf.Tensor, value: tf.Tensor) -> None:
    """Give those who use `tap` this value instead."""
    set_input(tap.op, 0, value)


@contextlib.contextmanager
def tapping() -> Iterator[list[Gradients]]:
    """Put a tap on each gradient of a variable that is taken meanwhile."""
    calls: list[Gradients] = []

    def tap(ys: list[Any], xs: list[Any], gradients: list[Any]) -> list[Any]:
        if tf.executing_eagerly():
            return gradients
        calls.append(call := Gradients([y for y in ys if tf.is_symbolic_tensor(y)], [], []))
        for place, (x, gradient) in enumerate(zip(xs, gradients, strict=True)):
            if gradient is None or not is_variable(x):
                continue
            if isinstance(gradient, tf.IndexedSlices):
                values, indices = map(_of_any_length, (gradient.values, gradient.indices))
                gradients[place] = tf.IndexedSlices(values, indices, gradient.dense_shape)
                call.sparse.append((values, indices))
            else:
                gradients[place] = tf.identity(gradient, name="gradient")
                call.dense.append(gradients[place])
        return gradients

    with passing_gradients(tap):
        yield calls


def is_variable(x: Any) -> bool:
    return isinstance(x, tf.Variable) or (tf.is_tensor(x) and is_handle(x))


def _of_any_length(tensor: tf.Tensor) -> tf.Tensor:
    shape = tf.TensorShape([None]).concatenate(tensor.shape[1:])
    return tf.compat.v1.placeholder_with_default(tensor, shape, name="gradient")


def used_by(model: Model, calls: Iterable[Gradients], who: str) -> list[Gradients]:
    """The gradients that training uses, for `who` to combine over several batches."""
    graph = model.graph
    ops = upstream(map(graph.as_graph_element, flatten(model.runs)))

    def used(tap: tf.Tensor) -> bool:  # What is inside a v1 `cond` cannot be fetched.
        return tap.op in ops and graph.is_fetchable(tap.op)

    kept = (
        Gradients(c.losses, list(filter(used, c.dense)), [p for p in c.sparse if used(p[0])])
        for c in calls
    )
    found = [call for call in kept if call.taps]
    if not found:
        raise UsageError(
            f"{who} found no gradients to average. It needs a build function, not a built "
            "Model, in which minimize(), tf.gradients or a GradientTape differentiates the loss "
            "with respect to variables, outside any tf.function, cond or loop."
        )
    losses = [loss for call in found for loss in call.losses]
    taps = [tap for call in found for tap in call.taps]
    of_gradients = downstream(taps, upstream(losses), control=False)
    if loss := next((loss.op for loss in losses if loss.op in of_gradients), None):
        raise UsageError(
            f"{who} cannot average the gradient of {name_and_line(loss)}, which is itself "
            "computed from variables' gradients. Train it on one device, with whole batches."
        )
    return found


def require_means(model: Model, calls: Iterable[Gradients]) -> None:
    losses = [loss for call in calls for loss in call.losses]
    if total := next(iter(loss_terms(model, losses).sums), None):
        raise UsageError(
            f"All-reduce averages gradients, so the loss must be a mean over the batch, but "
            f"{name_and_line(total)} makes it a sum. Use tf.reduce_mean."
        )


def follow_the_batch(
    model: Model, calls: Sequence[Gradients], step: Iterable[Any] = (), noise: Iterable[Any] = ()
) -> list[tf.Variable]:
    """The variables that the batch or `noise` changes other than through the gradients."""
    ops = upstream(map(model.graph.as_graph_element, [*flatten(model.runs), *step]))
    taps = {tap.op for call in calls for tap in call.taps}
    reached = downstream([*batch_tensors(model, ops), *noise], ops.keys() - taps, control=False)
    variables = model.graph.get_collection("variables")
    return [variable for variable in variables if any(op in reached for op in writers(variable))]


def batch_tensors(model: Model, ops: Iterable[tf.Operation]) -> list[tf.Tensor]:
    """The model's inputs, and what those of `ops` that read input inside the graph give."""
    return [*input_tensors(model), *(t for op in ops if reads_input(op) for t in op.outputs)]


def input_tensors(model: Model) -> list[tf.Tensor]:
    return tf.nest.flatten(list(model.inputs.values()), expand_composites=True)


def batch_rows(model: Model, needed: Iterable[tf.Tensor]) -> tf.Tensor:
    """How many examples are in the batch, as the plainest input that `needed` uses tells."""
    ops = upstream(needed)
    inputs = [*model.inputs.values(), *(t for op in ops if reads_input(op) for t in op.outputs)]
    dense = (t for t in inputs if isinstance(t, tf.Tensor) and t.shape.rank != 0)
    columns = [t for t in dense if t.op in ops and t.op.type != "PlaceholderWithDefault"]
    if not columns:
        return tf.constant(1)
    return tf.shape(min(columns, key=lambda t: t.shape.rank or 99))[0]


def loss_terms(model: Model, losses: Sequence[tf.Tensor]) -> Terms:
    return terms_of(losses, batch_tensors(model, upstream(losses)))


def mean_weight(model: Model, values: Sequence[tf.Tensor]) -> tf.Tensor:
    """How much this batch's `values` count in the mean over several batches, as a float64.

    That is the count that they are divided by or, if there is no one count, the batch's size.
    """
    terms, rows = loss_terms(model, values), batch_rows(model, values)
    if len(terms.means) == 1 and terms.means[0].type == "Mean":
        rows = tf.size(terms.means[0].inputs[0])  # Sequences may differ in length between batches.
    weight = tf.cast(rows, tf.float64)
    if not terms.counts or terms.mixes_counts:
        return weight
    count = next(iter(terms.counts.values()))
    wide = tf.cast(count, tf.float64)
    return tf.math.multiply_no_nan(wide, weight) if count.op.type == "Mean" else wide
