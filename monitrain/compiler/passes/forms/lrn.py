"""Local response normalisation, whose sums over neighbouring channels are one matrix product."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from monitrain.compiler import costs
from monitrain.compiler.draft import Draft
from monitrain.compiler.passes.base import Pass
from monitrain.compiler.passes.forms.shapes import known_sizes
from monitrain.compiler.step import Shapes


class BandedLrn(Pass):
    """The op is `x * norm ** -beta`, with `norm = bias + alpha * sum(neighbours ** 2)`."""

    name = "LRN as a banded product"
    op_types = ("LRN", "LRNGrad")

    def wants(self, op: tf.Operation, shapes: Shapes) -> bool:
        result = op.outputs[0]
        return (
            result.dtype == tf.float32
            and 0 < (known_sizes(result, 4)[3] or 0) <= 512
            and op.get_attr("bias") > 0
            and op.get_attr("alpha") >= 0
            and costs.elements([result], shapes) >= 10_000
        )

    def rewrite(self, draft: Draft, ops: Sequence[tf.Operation]) -> None:
        # The graph optimiser sees that an op and its gradient have the same norm and scale.
        for op in ops:
            with draft.beside(op):
                result = _lrn(op)
            draft.replace(op, [result])


def _lrn(op: tf.Operation) -> tf.Tensor:
    radius, bias, alpha, beta = map(op.get_attr, ("depth_radius", "bias", "alpha", "beta"))
    channels = known_sizes(op.outputs[0], 4)[3]
    band = np.float32(abs(np.subtract.outer(*[np.arange(channels)] * 2)) <= radius)
    image = op.inputs[0 if op.type == "LRN" else 1]
    x = tf.reshape(image, [-1, channels])
    norm = tf.nn.bias_add(tf.square(x) @ (alpha * band), tf.fill([channels], bias))
    if beta == 0.75:  # Nearly every model's choice, and roots are much quicker than a power.
        root = tf.math.rsqrt(norm)
        scale = root * tf.sqrt(root)
    else:
        scale = tf.math.rsqrt(norm) if beta == 0.5 else tf.exp(-beta * tf.math.log(norm))
    if op.type == "LRN":
        result = x * scale
    else:
        direct = tf.reshape(op.inputs[0], [-1, channels]) * scale
        result = direct - x * ((direct * x / norm) @ (2 * alpha * beta * band))
    return tf.reshape(result, tf.shape(image))
