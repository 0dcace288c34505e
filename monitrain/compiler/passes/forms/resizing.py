"""The gradients of bilinear and bicubic resizing, whose kernels use one core and no vectors."""

from collections.abc import Sequence

import tensorflow as tf

from monitrain.compiler import costs
from monitrain.compiler.draft import Draft
from monitrain.compiler.passes.base import Pass
from monitrain.compiler.passes.forms.shapes import known_sizes
from monitrain.compiler.step import Shapes


class ResizeProducts(Pass):
    """Resizing is one matrix applied along the height and another along the width."""

    name = "resizing gradients as products"
    op_types = ("ResizeBilinearGrad", "ResizeBicubicGrad")

    def wants(self, op: tf.Operation, shapes: Shapes) -> bool:
        after, before = (known_sizes(tensor, 4)[1:] for tensor in op.inputs)
        return (
            op.outputs[0].dtype == tf.float32
            and all(before + after)
            and max(before[:2]) <= 128
            and max(after[:2]) <= 1024
            and costs.elements(op.inputs[:1], shapes) >= 50_000
        )

    def rewrite(self, draft: Draft, ops: Sequence[tf.Operation]) -> None:
        for op in ops:
            gradient, image = op.inputs
            _, rows, columns, channels = known_sizes(gradient, 4)
            _, height, width, _ = known_sizes(image, 4)
            with draft.beside(op):
                result = tf.reshape(gradient, [-1, rows, columns * channels])
                result = _matrix(op, height, rows) @ result
                across = _matrix(op, width, columns)
                if channels < 8:  # Too few to be the columns of a product.
                    spread = across[:, None, :, None] * tf.eye(channels)[:, None, :]
                    spread = tf.reshape(spread, [width * channels, -1])
                    result = tf.reshape(result, [-1, columns * channels])
                    result = tf.matmul(result, spread, transpose_b=True)
                else:
                    result = across @ tf.reshape(result, [-1, columns, channels])
                result = tf.reshape(result, [-1, height, width, channels])
            draft.replace(op, [result])


def _matrix(op: tf.Operation, before: int, after: int) -> tf.Tensor:
    """What `op` does along one axis, found by giving it an identity matrix. It is a constant."""
    attrs = {name: op.get_attr(name) for name in ("align_corners", "half_pixel_centers")}
    identity, image = tf.eye(after)[None, :, None], tf.zeros([1, before, 1, after])
    matrix = getattr(tf.raw_ops, op.type)(grads=identity, original_image=image, **attrs)
    return tf.reshape(matrix, [before, after])
