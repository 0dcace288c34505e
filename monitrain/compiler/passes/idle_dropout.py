"""Dropout whose rate is fed. Evaluation feeds zero, and would still draw a mask."""

from collections.abc import Sequence

import tensorflow as tf

from monitrain.compiler import costs
from monitrain.compiler.draft import Draft, is_unseeded
from monitrain.compiler.passes.base import Pass
from monitrain.compiler.step import Shapes
from monitrain.graph import Frames, is_optimizer_update

_LEAST = 200_000  # Elements, which take about a millisecond to draw.


class IdleDropout(Pass):
    """Branches round the mask if the rate is zero. A seeded op must draw, to keep its numbers."""

    name = "dropout skipped at rate zero"
    op_types = ("SelectV2",)

    def wants(self, op: tf.Operation, shapes: Shapes) -> bool:
        mask, kept, zero = op.inputs
        if mask.op.type != "GreaterEqual" or zero.shape.rank != 0:
            return False
        noise, rate = mask.op.inputs
        return (
            noise.op.type == "RandomUniform"
            and is_unseeded(noise.op)
            and not any(tensor in shapes for tensor in (mask, noise))
            and kept.op.type in ("RealDiv", "Mul")
            and _is_as_large(kept, noise)
            and not rate.shape.rank
            and tf.get_static_value(rate) is None
            and costs.elements([noise], shapes) >= _LEAST
            and not Frames().enter_of(op)
        )

    def rewrite(self, draft: Draft, ops: Sequence[tf.Operation]) -> None:
        needed = draft.ops()
        if any(is_optimizer_update(op.type) for op in needed):
            return  # Training has a rate, and a branch would keep its dropout from being fused.
        for op in ops:
            mask, kept, zero = op.inputs
            if mask.op.type != "GreaterEqual" or mask.op.inputs[0].op.type != "RandomUniform":
                continue  # Another pass has changed it.
            noise, rate = mask.op.inputs
            users = [user for t in (mask, noise) for user in t.consumers() if user in needed]
            if len(users) > 2 or {mask, noise} & set(draft.fetches):
                continue  # A gradient reads the mask too.
            with draft.beside(op):
                is_idle = tf.reduce_all(rate <= 0)
                size, _ = tf.raw_ops.Switch(data=noise.op.inputs[0], pred=is_idle)
                thinned, whole = tf.raw_ops.Switch(data=kept, pred=is_idle)
                drawn = tf.raw_ops.RandomUniform(shape=size, dtype=noise.dtype)
                thinned = tf.where(drawn >= rate, thinned, zero)
                result, _ = tf.raw_ops.Merge(inputs=[thinned, whole])
            draft.replace(op, [result])


def _is_as_large(kept: tf.Tensor, noise: tf.Tensor) -> bool:
    """Whether the mask cannot broadcast `kept` to a larger shape."""
    size, x = noise.op.inputs[0].op, kept.op.inputs[0]
    if size.type == "Shape":
        return size.inputs[0] is x
    return x.shape.is_fully_defined() and x.shape.as_list() == noise.shape
