"""Sums over all axes but the last: batch statistics, and the gradient of a bias added with `+`."""

from collections.abc import Sequence

import tensorflow as tf

from monitrain.compiler import costs
from monitrain.compiler.draft import Draft
from monitrain.compiler.passes.base import Pass
from monitrain.compiler.step import Shapes


class ColumnSums(Pass):
    """`Sum` walks down the columns, which thrashes the cache if rows are a multiple of 1 KB long.

    `BiasAddGrad` finds the same sums row by row.
    """

    name = "sums of columns row by row"
    op_types = ("Sum", "Mean")

    def wants(self, op: tf.Operation, shapes: Shapes) -> bool:
        x, axes = op.inputs
        if x.dtype != tf.float32 or (x.shape.rank or 0) < 2 or axes in shapes:
            return False
        columns = x.shape.as_list()[-1]
        if not columns or columns % 256 or costs.elements([x], shapes) < max(2e6, 2000 * columns):
            return False
        if axes.op.type == "BroadcastGradientArgs":
            # It may leave out axes of size 1, which matters to nothing but the result's rank.
            wanted = tf.get_static_value(axes.op.inputs[axes.value_index])
            reshaped = {user.type for user in op.outputs[0].consumers()} == {"Reshape"}
            is_row = (
                wanted is not None and wanted.size > 0 and wanted[-1] == wanted.prod() == columns
            )
            return is_row and (op.get_attr("keep_dims") or reshaped)
        known = tf.get_static_value(axes)
        return known is not None and set(known.ravel() % x.shape.rank) == set(
            range(x.shape.rank - 1)
        )

    def rewrite(self, draft: Draft, ops: Sequence[tf.Operation]) -> None:
        for op in ops:
            *others, columns = op.inputs[0].shape.as_list()
            with draft.beside(op):
                rows = tf.reshape(op.inputs[0], [-1, columns])
                result = tf.raw_ops.BiasAddGrad(out_backprop=rows)
                if op.type == "Mean":
                    result /= tf.cast(tf.shape(rows)[0], tf.float32)
                if op.get_attr("keep_dims"):
                    result = tf.reshape(result, [1] * len(others) + [columns])
            draft.replace(op, [result])
