"""What the CPU kernels demand of their inputs. XLA drops assertions and clamps indices."""

import math

import tensorflow as tf

from monitrain.compiler.backends.xla import sparse
from monitrain.compiler.backends.xla.nodes import Node
from monitrain.compiler.backends.xla.ops import DIVISIONS, SPARSE_WRITES


def checks(node: Node, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """Conditions without which the op's CPU kernel fails, or has a result that XLA cannot match."""
    op = node.op
    match node.kind:
        case "Assert":
            return [tf.reshape(inputs[0], [])]
        case "SparseSoftmaxCrossEntropyWithLogits":
            return [_within(inputs[1], tf.shape(inputs[0])[1])]
        case "GatherV2":
            return [_within(inputs[1], tf.shape(inputs[0])[inputs[2]])]
        case "ResourceGather":
            shape = tf.raw_ops.VariableShape(input=inputs[0])
            return [_within(inputs[1], shape[op.get_attr("batch_dims")])]
        case "GatherNd":
            return [_within(inputs[1], tf.shape(inputs[0])[: tf.shape(inputs[1])[-1]])]
        case "Unique":
            return [_within(inputs[0], tf.raw_ops.VariableShape(input=inputs[1])[0])]
        case kind if kind in SPARSE_WRITES:
            rows = sparse.rows_of(node)
            indices = inputs[node.inputs.index(rows)]
            size = tf.raw_ops.VariableShape(input=inputs[0])[0]
            return [_within(tf.maximum(indices, 0) if rows.is_padded else indices, size)]
        case "UnsortedSegmentSum":
            return [_within(tf.maximum(inputs[1], 0), inputs[2])]
        case "ArgMax" | "ArgMin" if inputs[0].dtype.is_floating:
            return [~tf.reduce_any(tf.math.is_nan(inputs[0]))]
        case "Softmax":  # With NaN or +inf in a row, Eigen's and oneDNN's kernels differ.
            return [tf.reduce_all(inputs[0] < math.inf)]
        case "SoftmaxCrossEntropyWithLogits" | "CheckNumerics":
            return [tf.reduce_all(tf.math.is_finite(inputs[0]))]
        case "SeluGrad":  # With NaN, TensorFlow's versions differ.
            return [~tf.reduce_any(tf.math.is_nan(inputs[1]))]
        case "Erf" if inputs[0].dtype == tf.float64:
            return [tf.reduce_all(tf.math.is_finite(inputs[0]))]
        case "Cast" if inputs[0].dtype.is_floating and (wanted := op.outputs[0].dtype).is_integer:
            # Out of range, the kernel's result depends on the processor.
            low, high = float(wanted.min - 1), float(wanted.max + 1)
            return [tf.reduce_all((inputs[0] > low) & (inputs[0] < high))]
        case kind if kind in DIVISIONS and inputs[1].dtype.is_integer:
            return [tf.reduce_all(tf.not_equal(inputs[1], 0))]
    return []


def _within(indices: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    indices = tf.cast(indices, tf.int64)
    return tf.reduce_all((indices >= 0) & (indices < tf.cast(size, tf.int64)))
