"""Products with a large transposed matrix, such as the input gradient of a wide dense layer."""

from collections.abc import Sequence

import tensorflow as tf

from monitrain._tf.runtime import onednn_enabled
from monitrain.compiler import costs
from monitrain.compiler.draft import Draft
from monitrain.compiler.passes.base import Pass
from monitrain.compiler.passes.forms.shapes import batch_size
from monitrain.compiler.step import Shapes

_LEAST_WEIGHTS = 1_200_000


class TransposedWeights(Pass):
    """oneDNN copies the whole of a transposed second matrix, so the small one is put second."""

    name = "large transposed matrices left in place"
    op_types = ("MatMul",)

    def suits(self, config: tf.compat.v1.ConfigProto) -> bool:
        return onednn_enabled() and super().suits(config)

    def wants(self, op: tf.Operation, shapes: Shapes) -> bool:
        rows, weights = op.inputs
        return (
            op.get_attr("transpose_b")
            and not op.get_attr("transpose_a")
            and op.outputs[0].dtype == tf.float32
            and (size := weights.shape.num_elements() or 0) >= _LEAST_WEIGHTS
            and swapping_pays(batch_size(rows, shapes) or costs.sizes(rows, shapes)[0], size)
        )

    def rewrite(self, draft: Draft, ops: Sequence[tf.Operation]) -> None:
        for op in ops:
            with draft.beside(op):
                result = swapped_product(*op.inputs)
            draft.replace(op, [result])


def swapping_pays(rows: int, weights: int) -> bool:
    return 16 <= rows <= 256 and weights >= _LEAST_WEIGHTS


def swapped_product(rows: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """`rows` times the transpose of `weights`."""
    return tf.transpose(tf.matmul(weights, rows, transpose_b=True), [1, 0])
