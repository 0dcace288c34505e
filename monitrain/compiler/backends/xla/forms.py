"""How each op is built for XLA: as it is, unless that is slow or differs from its CPU kernel."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from monitrain._tf.compiler import xla_barrier
from monitrain._tf.graph import op_def
from monitrain.compiler.backends.xla import batch_norm, ops, philox, sparse
from monitrain.compiler.backends.xla.nodes import Node

_SELU_SCALE = 1.0507009873554805
_NARROW = 32  # XLA vectorises along the last axis only, and poorly if that is shorter than this.


def build(node: Node, inputs: list[Any]) -> list[tf.Tensor]:
    """Do to `inputs` what the CPU kernel of the node's op does."""
    op = node.op
    match node.kind:
        case "Assert":
            return []
        case "CheckNumerics":
            return inputs
        case "Merge":  # Unlike `tf.where`, it refuses values that differ in shape.
            return [
                tf.raw_ops.Select(condition=tf.reshape(inputs[0], []), x=inputs[2], y=inputs[1])
            ]
        case "FusedBatchNormV3":
            return batch_norm.forward(op, inputs)
        case "FusedBatchNormGradV3":
            return batch_norm.gradient(op, inputs)
        case "Unique":
            return sparse.distinct(inputs[0], inputs[1], op.get_attr("out_idx"))
        case kind if kind in sparse.ROW_UPDATES:
            sparse.update_rows(node, inputs)
            return []
        case kind if kind in ops.RANDOM:
            return [philox.draw(*inputs[:3], normal=kind == "StatelessRandomNormalV2")]
        case "StatelessRandomGetKeyCounter":
            return philox.key_and_counter(inputs[0])
        case "MatMul" if op.get_attr("transpose_a") and not op.get_attr("transpose_b"):
            a, b = inputs  # The gradient of a layer's weights.
            if _is_narrow(b) and not _is_narrow(a):
                return [tf.transpose(*xla_barrier(tf.matmul(b, a, transpose_a=True)))]
        case "ResourceApplyAdam" if _is_narrow(inputs[-1]):
            _flat_adam(inputs[:3], *inputs[3:], nesterov=op.get_attr("use_nesterov"))
            return []
        case "Round" if inputs[0].dtype.is_integer:
            return inputs
        case "Mean" if inputs[0].dtype == tf.int32:  # The kernel adds up in 64 bits.
            mean = tf.reduce_mean(tf.cast(inputs[0], tf.int64), inputs[1], op.get_attr("keep_dims"))
            return [tf.cast(mean, tf.int32)]
        case "Div" | "RealDiv" if inputs[0].dtype == tf.float32 and node.inputs[1].varies:
            return [_divide(*inputs)]
        case "Rsqrt" if inputs[0].dtype == tf.float32:  # XLA's own is not vectorised.
            return [_divide(tf.constant(1.0), tf.sqrt(inputs[0]))]
        case "FloorDiv" if inputs[0].dtype == tf.float32:
            return [tf.floor(_divide(*inputs))]
        case kind if kind in _CORRECTIONS and inputs[0].dtype.is_floating:
            return [_CORRECTIONS[kind](op, *_same(node, inputs), *inputs)]
    return _same(node, inputs)


def _divide(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """XLA may multiply by the reciprocal, and in float32, 41 * (1 / 41) is less than 1."""
    return tf.cast(tf.cast(a, tf.float64) / tf.cast(b, tf.float64), tf.float32)


def _keep_nan(op: tf.Operation, result: tf.Tensor, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.math.is_nan(a) | tf.math.is_nan(b), a + b, result)


def _keep_nan_in_reduction(op: tf.Operation, result: tf.Tensor, x: tf.Tensor, axes: Any) -> Any:
    has_nan = tf.reduce_any(tf.math.is_nan(x), axes, keepdims=op.get_attr("keep_dims"))
    return tf.where(has_nan, tf.constant(math.nan, x.dtype), result)


def _keep_zero_gradient(op: tf.Operation, result: tf.Tensor, y: tf.Tensor, dy: tf.Tensor) -> Any:
    return tf.where(tf.equal(dy, 0), dy, result)


def _selu_gradient(op: tf.Operation, result: tf.Tensor, dy: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.where(y >= 0, dy * _SELU_SCALE, result)


# Each is given the op, XLA's result and the inputs, and returns the CPU kernel's result.
_CORRECTIONS: dict[str, Callable[..., tf.Tensor]] = {
    "Maximum": _keep_nan,
    "Minimum": _keep_nan,
    "Relu6": lambda op, result, x: tf.where(tf.math.is_nan(x), x, result),
    "Erf": lambda op, result, x: tf.where(tf.math.is_nan(x), x, result),
    "Max": _keep_nan_in_reduction,
    "Min": _keep_nan_in_reduction,
    "SqrtGrad": _keep_zero_gradient,
    "RsqrtGrad": _keep_zero_gradient,
    "ReciprocalGrad": _keep_zero_gradient,
    # The kernels multiply by a mask, so a gradient that is not finite gives NaN where it is 0.
    "ReluGrad": lambda op, result, dy, x: tf.where(x > 0, dy, dy * 0),
    "Relu6Grad": lambda op, result, dy, x: tf.where((x > 0) & (x < 6), dy, dy * 0),
    "EluGrad": lambda op, result, dy, y: tf.where(y < 0, result, dy),
    "SeluGrad": _selu_gradient,
    "SigmoidGrad": lambda op, result, y, dy: dy * ((1 - y) * y),
}


def _same(node: Node, inputs: list[Any]) -> list[tf.Tensor]:
    given = dict(node.op.node_def.attr)
    given.setdefault("dtype", given.get("T"))  # The ops on reference variables call it T.
    attrs = {attr.name: given[attr.name] for attr in op_def(node.kind).attr if attr.name in given}
    return tf.compat.v1.get_default_graph().create_op(node.kind, inputs, attrs=attrs).outputs


def _is_narrow(matrix: tf.Tensor) -> bool:
    shape = matrix.shape
    return shape.rank == 2 and shape.is_fully_defined() and shape[1] < _NARROW


def _flat_adam(handles: list[tf.Tensor], *inputs: tf.Tensor, nesterov: bool) -> None:
    beta1_power, beta2_power, rate, beta1, beta2, epsilon, gradient = inputs
    state = [tf.raw_ops.ReadVariableOp(resource=h, dtype=gradient.dtype) for h in handles]
    weights, m, v, g = (xla_barrier(tf.reshape(t, [-1]))[0] for t in (*state, gradient))
    m += (g - m) * (1 - beta1)
    v += (g * g - v) * (1 - beta2)
    direction = g * (1 - beta1) + m * beta1 if nesterov else m
    rate *= tf.sqrt(1 - beta2_power) / (1 - beta1_power)
    weights -= direction * rate / (tf.sqrt(v) + epsilon)
    for handle, value in zip(handles, xla_barrier(weights, m, v), strict=True):
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.reshape(value, gradient.shape))
