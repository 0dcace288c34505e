"""Finds where a graph's gradients leave backpropagation, which is where replicas' are combined.

Clipping and every optimiser come after that point, so they see what one process would give them.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import tensorflow as tf

from monitrain._tf.cluster import passing_gradients
from monitrain._tf.rewiring import set_input
from monitrain.errors import UsageError
from monitrain.graph import downstream, is_handle, name_and_line, upstream, walk
from monitrain.model import Model
from monitrain.model.validation import flatten

_ADDITIVE = {"Add", "AddV2", "AddN", "Sub", "Neg", "Identity", "Cast", "Reshape", "Squeeze"}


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


def of_step(model: Model, calls: Iterable[Gradients]) -> list[Gradients]:
    """The gradients that training uses, once it is certain that they can be averaged."""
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
            "All-reduce found no gradients to average. It needs a build function, not a built "
            "Model, in which minimize(), tf.gradients or a GradientTape differentiates the loss "
            "with respect to variables, outside any tf.function, cond or loop."
        )
    losses = [loss for call in found for loss in call.losses]
    forward = upstream(losses)
    of_batch = downstream(input_tensors(model), forward, control=False)
    of_gradients = downstream([tap for call in found for tap in call.taps], forward, control=False)
    for loss in losses:
        if loss.op in of_gradients:
            raise UsageError(
                f"All-reduce cannot average the gradient of {name_and_line(loss.op)}, which "
                "is itself computed from variables' gradients. Use parameter servers, or one "
                "device."
            )
        if total := _batch_sum(loss, of_batch):
            raise UsageError(
                f"All-reduce averages gradients, so the loss must be a mean over the batch, but "
                f"{name_and_line(total)} makes it a sum. Use tf.reduce_mean."
            )
    return found


def input_tensors(model: Model) -> list[tf.Tensor]:
    return tf.nest.flatten(list(model.inputs.values()), expand_composites=True)


def batch_rows(model: Model, needed: Iterable[tf.Tensor]) -> tf.Tensor:
    """How many examples are in the batch, as the plainest input that `needed` uses tells."""
    ops = upstream(needed)
    dense = (t for t in model.inputs.values() if isinstance(t, tf.Tensor) and t.shape.rank != 0)
    columns = [t for t in dense if t.op in ops and t.op.type != "PlaceholderWithDefault"]
    if not columns:
        return tf.constant(1)
    return tf.shape(min(columns, key=lambda t: t.shape.rank or 99))[0]


def _batch_sum(loss: tf.Tensor, of_batch: Collection[tf.Operation]) -> tf.Operation | None:
    """The op that plainly makes `loss` grow with the size of the batch, if one does."""
    if loss.op in of_batch and loss.shape.rank and loss.shape.num_elements() != 1:
        return loss.op

    def terms(op: tf.Operation) -> list[tf.Operation]:
        return [t.op for t in op.inputs] if op.type in _ADDITIVE else []

    sums = (op for op in walk([loss.op], terms) if op.type in ("Sum", "L2Loss"))
    over_rows = (op for op in sums if op.inputs[0].shape.rank and op.inputs[0].shape[0] is None)
    return next((op for op in over_rows if op in of_batch), None)
