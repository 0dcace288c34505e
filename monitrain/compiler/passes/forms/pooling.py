"""The gradients of a bias and a ReLU, taken before that of the max pool which follows them."""

from collections.abc import Sequence

import tensorflow as tf

from monitrain.compiler import costs
from monitrain.compiler.draft import Draft
from monitrain.compiler.passes.base import Pass
from monitrain.compiler.step import Shapes


class PooledRelu(Pass):
    """A pool's gradient reaches only the maxima, so the pooled values tell where ReLU passes it.

    It also only moves values within a channel, so the bias has the same sums before it as after.
    """

    name = "ReLU and bias gradients at the pooled size"
    op_types = ("ReluGrad",)

    def wants(self, op: tf.Operation, shapes: Shapes) -> bool:
        pool = _pool_gradient(op)
        if pool is None or any(tensor in shapes for tensor in (*op.inputs, pool.inputs[1])):
            return False
        whole, pooled = (costs.elements([tensor], shapes) for tensor in pool.inputs[:2])
        return whole >= max(100_000, 2 * pooled)

    def rewrite(self, draft: Draft, ops: Sequence[tf.Operation]) -> None:
        for op in ops:
            if (pool := _pool_gradient(op)) is None:
                continue
            image, pooled, gradient = pool.inputs
            attrs = {name: pool.get_attr(name) for name in ("ksize", "strides", "padding")}
            layout = pool.get_attr("data_format")
            with draft.beside(pool), tf.control_dependencies(op.control_inputs):
                passed = tf.raw_ops.ReluGrad(gradients=gradient, features=pooled)
                result = tf.raw_ops.MaxPoolGrad(
                    orig_input=image, orig_output=pooled, grad=passed, data_format=layout, **attrs
                )
            for user in op.outputs[0].consumers():
                if user.type == "BiasAddGrad" and user.get_attr("data_format") == layout:
                    with (
                        draft.graph.device(user.device),
                        tf.control_dependencies(user.control_inputs),
                    ):
                        total = tf.raw_ops.BiasAddGrad(out_backprop=passed, data_format=layout)
                    draft.replace(user, [total])
            draft.replace(op, [result])


def _pool_gradient(relu_gradient: tf.Operation) -> tf.Operation | None:
    """The op that gives `relu_gradient` its input, if that is a pool over this very ReLU."""
    gradient, activated = relu_gradient.inputs
    pool = gradient.op
    if pool.type != "MaxPoolGrad" or pool.inputs[0] is not activated:
        return None
    forward = pool.inputs[1].op
    is_plain = forward.type == "MaxPool" and pool.get_attr("padding") != b"EXPLICIT"
    return pool if is_plain and forward.inputs[0] is activated else None
