"""Recurrent cells. Class and variable names are those of 1.15, as checkpoints depend on both."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from monitrain.tf1.contrib.rnn.parts import LSTMStateTuple, RNNCell, linear, skip_autograph, width

v1 = tf.compat.v1


class LSTMBlockCell(v1.nn.rnn_cell.LSTMCell):  # type: ignore[name-defined]
    """`LSTMCell` under other argument names. The fused kernel has lost its gradient."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        cell_clip: float | None = None,
        use_peephole: bool = False,
        dtype: Any = None,
        reuse: Any = None,
        name: str = "lstm_cell",
    ) -> None:
        if cell_clip is not None and cell_clip > 0:
            raise ValueError(
                "LSTMBlockCell's cell_clip is not available. Use LSTMCell's, which has the same "
                "variables and outputs, but passes no gradient through a clipped value."
            )
        super().__init__(
            num_units, use_peephole, forget_bias=forget_bias, reuse=reuse, name=name, dtype=dtype
        )


class GRUBlockCellV2(v1.nn.rnn_cell.GRUCell):  # type: ignore[name-defined]
    """`GRUCell` under other argument names."""

    def __init__(
        self,
        num_units: int | None = None,
        cell_size: int | None = None,
        reuse: Any = None,
        name: str = "gru_cell",
    ) -> None:
        if (num_units is None) == (cell_size is None):
            raise ValueError("Give the cell either num_units or cell_size.")
        super().__init__(num_units or cell_size, reuse=reuse, name=name)


class GRUBlockCell(GRUBlockCellV2):
    """The same cell, with older variable names."""

    def build(self, inputs_shape: Any) -> None:
        units = self._num_units
        rows = int(inputs_shape[-1]) + units
        self._gate_kernel = self.add_weight("w_ru", [rows, 2 * units])
        self._gate_bias = self.add_weight("b_ru", [2 * units], initializer=v1.ones_initializer())
        self._candidate_kernel = self.add_weight("w_c", [rows, units])
        self._candidate_bias = self.add_weight("b_c", [units], initializer=v1.zeros_initializer())
        self.built = True


class LayerNormBasicLSTMCell(RNNCell):
    """An LSTM that normalizes each gate and its memory, and drops out the memory's update."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        input_size: Any = None,
        activation: Any = tf.tanh,
        layer_norm: bool = True,
        norm_gain: float = 1.0,
        norm_shift: float = 0.0,
        dropout_keep_prob: Any = 1.0,
        dropout_prob_seed: int | None = None,
        reuse: Any = None,
    ) -> None:
        super().__init__(_reuse=reuse)
        self._num_units, self._forget_bias, self._activation = num_units, forget_bias, activation
        self._layer_norm, self._norm_gain, self._norm_shift = layer_norm, norm_gain, norm_shift
        self._keep_prob, self._seed = dropout_keep_prob, dropout_prob_seed

    @property
    def state_size(self) -> Any:
        return LSTMStateTuple(self._num_units, self._num_units)

    @property
    def output_size(self) -> int:
        return self._num_units

    @skip_autograph
    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        memory, output = state
        joined = linear([inputs, output], 4 * self._num_units, False)
        if not self._layer_norm:
            joined += v1.get_variable("bias", [width(joined)], joined.dtype)
        parts = tf.split(joined, 4, 1)
        names = ("input", "transform", "forget", "output")
        write, update, forget, read = map(self._norm, parts, names)
        update = v1.nn.dropout(self._activation(update), rate=1 - self._keep_prob, seed=self._seed)
        memory = memory * tf.sigmoid(forget + self._forget_bias) + tf.sigmoid(write) * update
        memory = self._norm(memory, "state")
        output = self._activation(memory) * tf.sigmoid(read)
        return output, LSTMStateTuple(memory, output)

    def _norm(self, values: Any, scope: str) -> tf.Tensor:
        if not self._layer_norm:
            return values
        with v1.variable_scope(scope):
            gain, shift = (
                v1.get_variable(name, [width(values)], values.dtype, v1.constant_initializer(start))
                for name, start in (("gamma", self._norm_gain), ("beta", self._norm_shift))
            )
        mean, variance = tf.nn.moments(values, [1], keepdims=True)
        epsilon = 1e-3 if values.dtype == tf.float16 else 1e-12
        return tf.nn.batch_normalization(values, mean, variance, shift, gain, epsilon)


class NASCell(RNNCell):
    """The cell that Zoph and Le found by architecture search (arXiv:1611.01578)."""

    def __init__(
        self,
        num_units: int,
        num_proj: int | None = None,
        use_bias: bool = False,
        reuse: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(_reuse=reuse, **kwargs)
        self._num_units, self._num_proj, self._use_bias = num_units, num_proj, use_bias

    @property
    def state_size(self) -> Any:
        return LSTMStateTuple(self._num_units, self.output_size)

    @property
    def output_size(self) -> int:
        return self._num_proj or self._num_units

    @skip_autograph
    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        memory, output = state
        size, dtype = 8 * self._num_units, inputs.dtype
        past = output @ v1.get_variable("recurrent_kernel", [self.output_size, size], dtype)
        present = inputs @ v1.get_variable("kernel", [width(inputs), size], dtype)
        if self._use_bias:
            past += v1.get_variable("bias", [size], dtype, v1.zeros_initializer())
        sigmoid, relu, tanh = tf.sigmoid, tf.nn.relu, tf.tanh
        activations = (sigmoid, relu, sigmoid, relu, tanh, sigmoid, tanh, sigmoid)
        leaves = zip(activations, tf.split(past, 8, 1), tf.split(present, 8, 1), strict=True)
        a, b, c, d, e, f, g, h = (
            activate(x * y if index == 3 else x + y)
            for index, (activate, x, y) in enumerate(leaves)
        )
        memory = tanh(tanh(a * b) + memory) * tanh(c + d)
        output = tanh(memory * tanh(tanh(e * f) + sigmoid(g + h)))
        if self._num_proj:
            shape = [self._num_units, self._num_proj]
            output @= v1.get_variable("projection_weights", shape, dtype)
        return output, LSTMStateTuple(memory, output)


class ConvLSTMCell(RNNCell):
    """An LSTM over images, whose products are convolutions (arXiv:1506.04214)."""

    def __init__(
        self,
        conv_ndims: int,
        input_shape: Sequence[int],
        output_channels: int,
        kernel_shape: Sequence[int],
        use_bias: bool = True,
        skip_connection: bool = False,
        forget_bias: float = 1.0,
        initializers: Any = None,
        name: str = "conv_lstm_cell",
    ) -> None:
        super().__init__(name=name)
        if len(input_shape) != conv_ndims + 1:
            raise ValueError(f"input_shape needs {conv_ndims} sizes and the number of channels.")
        if skip_connection:
            raise ValueError("skip_connection is not available. Join the inputs to the outputs.")
        self._channels, self._kernel_shape = output_channels, kernel_shape
        self._use_bias, self._forget_bias = use_bias, forget_bias
        self._output_shape = tf.TensorShape([*input_shape[:-1], output_channels])

    @property
    def state_size(self) -> Any:
        return LSTMStateTuple(self._output_shape, self._output_shape)

    @property
    def output_size(self) -> Any:
        return self._output_shape

    @skip_autograph
    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        memory, output = state
        joined, size = tf.concat([inputs, output], -1), 4 * self._channels
        kernel = v1.get_variable("kernel", [*self._kernel_shape, width(joined), size], joined.dtype)
        parts = tf.nn.convolution(joined, kernel, padding="SAME")
        if self._use_bias:
            parts += v1.get_variable("biases", [size], joined.dtype, v1.zeros_initializer())
        write, update, forget, read = tf.split(parts, 4, -1)
        memory *= tf.sigmoid(forget + self._forget_bias)
        memory += tf.sigmoid(write) * tf.tanh(update)
        output = tf.tanh(memory) * tf.sigmoid(read)
        return output, LSTMStateTuple(memory, output)


class Conv1DLSTMCell(ConvLSTMCell):
    def __init__(self, name: str = "conv_1d_lstm_cell", **kwargs: Any) -> None:
        super().__init__(1, name=name, **kwargs)


class Conv2DLSTMCell(ConvLSTMCell):
    def __init__(self, name: str = "conv_2d_lstm_cell", **kwargs: Any) -> None:
        super().__init__(2, name=name, **kwargs)


class Conv3DLSTMCell(ConvLSTMCell):
    def __init__(self, name: str = "conv_3d_lstm_cell", **kwargs: Any) -> None:
        super().__init__(3, name=name, **kwargs)
