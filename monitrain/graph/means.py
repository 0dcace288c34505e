"""What a loss is made of: sums over the batch, means over it, and means over a mask."""

import dataclasses
from collections.abc import Collection, Sequence

import tensorflow as tf

from monitrain.graph.walks import downstream, upstream, walk

_ADDITIVE = {"Add", "AddV2", "AddN", "Sub", "Neg", "Identity", "Cast", "Reshape", "Squeeze"}
_DIVISIONS = {"RealDiv", "DivNoNan"}
_LINEAR = _ADDITIVE | _DIVISIONS | {"Mul", "MulNoNan", "Sum", "Mean", "Select", "SelectV2"}
_SIZES = {"Shape", "ShapeN", "Size"}


@dataclasses.dataclass(frozen=True)
class Terms:
    """The ops that a loss adds up.

    Attributes:
        sums: Those that plainly grow with the batch.
        means: The others that depend on the batch.
        constants: Those that do not, such as a penalty on the weights.
        counts: For each of `means` that is taken over a mask, the scalar that it is divided by.
    """

    sums: list[tf.Operation]
    means: list[tf.Operation]
    constants: list[tf.Operation]
    counts: dict[tf.Operation, tf.Tensor]

    @property
    def mixes_counts(self) -> bool:
        """Whether the means divide by different counts, so that no one weight suits them all."""
        return len({id(self.counts.get(mean)) for mean in self.means}) > 1


def terms_of(losses: Sequence[tf.Tensor], batch: Collection[tf.Tensor]) -> Terms:
    forward = upstream(losses)
    of_batch = downstream(batch, forward, control=False)
    of_values = downstream(batch, [op for op in forward if op.type not in _SIZES], control=False)
    sizes = {None, *(tensor.shape.as_list()[0] for tensor in batch if tensor.shape.rank)}

    def has_rows(tensor: tf.Tensor) -> bool:
        rows = tensor.shape.as_list()[0] if tensor.shape.rank else 1
        return tensor.op in of_batch and rows != 1 and rows in sizes

    def parts(op: tf.Operation) -> list[tf.Operation]:
        return [t.op for t in op.inputs if t.op.type != "Const"] if op.type in _ADDITIVE else []

    def count(term: tf.Operation) -> tf.Tensor | None:
        linear = walk([term], lambda op: [t.op for t in op.inputs if op.type in _LINEAR])
        divisors = (op.inputs[1] for op in linear if op.type in _DIVISIONS)
        return next((t for t in divisors if t.shape.rank == 0 and t.op in of_values), None)

    unreduced = [loss.op for loss in losses if has_rows(loss)]
    reached = walk([loss.op for loss in losses if not has_rows(loss)], parts)
    terms = [*unreduced, *(op for op in reached if not parts(op))]
    counts = {op: found for op in terms if (found := count(op)) is not None}
    totals = (op for op in terms if op.type in ("Sum", "L2Loss") and has_rows(op.inputs[0]))
    sums = [op for op in (*unreduced, *totals) if op not in counts]
    others = [op for op in terms if op not in sums]
    means = [op for op in others if op in of_batch]
    return Terms(sums, means, [op for op in others if op not in of_batch], counts)
