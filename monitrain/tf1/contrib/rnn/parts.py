"""What the cells and decoders are built from."""

from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.impl.api import autograph_artifact

v1 = tf.compat.v1

RNNCell: Any = v1.nn.rnn_cell.RNNCell
LSTMStateTuple = v1.nn.rnn_cell.LSTMStateTuple

# Keras runs AutoGraph over each layer's `call`, which is slow, and needless for graph code.
skip_autograph = autograph_artifact


class Linear:
    """A product with the scope's `kernel`, plus its `bias`. Several inputs are joined first."""

    def __init__(
        self,
        args: Any,
        output_size: int,
        build_bias: bool,
        bias_initializer: Any = None,
        kernel_initializer: Any = None,
    ) -> None:
        inputs = tf.nest.flatten(args)
        dtype = inputs[0].dtype
        shape = [sum(map(width, inputs)), output_size]
        self._weights = v1.get_variable("kernel", shape, dtype, kernel_initializer)
        self._biases = None
        if build_bias:
            with v1.variable_scope(v1.get_variable_scope()) as scope:
                scope.set_partitioner(None)
                initializer = bias_initializer or v1.zeros_initializer()
                self._biases = v1.get_variable("bias", [output_size], dtype, initializer)

    def __call__(self, args: Any) -> tf.Tensor:
        product = tf.matmul(tf.concat(tf.nest.flatten(args), 1), self._weights)
        return product if self._biases is None else tf.nn.bias_add(product, self._biases)


def linear(
    args: Any,
    output_size: int,
    bias: bool,
    bias_initializer: Any = None,
    kernel_initializer: Any = None,
) -> tf.Tensor:
    return Linear(args, output_size, bias, bias_initializer, kernel_initializer)(args)


def width(tensor: Any) -> int:
    """The size of the last axis, on which a variable's shape depends."""
    size = tf.compat.dimension_value(tensor.shape[-1])
    if size is None:
        raise ValueError(f"The last axis of {tensor} must have a known size. Call its set_shape.")
    return size


def size_of(tensor: Any, axis: int) -> Any:
    """The size of an axis: a number if that is known, or else a tensor."""
    return tf.compat.dimension_value(tensor.shape[axis]) or tf.shape(tensor)[axis]


def additive_attention(keys: Any, query: Any, vector: Any) -> tf.Tensor:
    """Bahdanau's score of each of `keys`, [batch, time, units], for a [batch, units] query."""
    return tf.reduce_sum(vector * tf.tanh(keys + query[:, None]), 2)


def weighted_sum(weights: Any, values: Any) -> tf.Tensor:
    """Sum [batch, time, depth] values over time, with [batch, time] weights."""
    return tf.squeeze(tf.matmul(weights[:, None], values), 1)
