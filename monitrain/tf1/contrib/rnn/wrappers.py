"""Cells that add something before or after another cell."""

import math
from typing import Any

import tensorflow as tf

from monitrain.tf1.contrib.rnn.parts import (
    RNNCell,
    additive_attention,
    linear,
    skip_autograph,
    weighted_sum,
    width,
)

v1 = tf.compat.v1


class _Wrapper(RNNCell):
    def __init__(self, cell: Any, reuse: Any = None) -> None:
        super().__init__(_reuse=reuse)
        self._cell = cell

    @property
    def state_size(self) -> Any:
        return self._cell.state_size

    @property
    def output_size(self) -> Any:
        return self._cell.output_size

    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        return self._cell.zero_state(batch_size, dtype)


class OutputProjectionWrapper(_Wrapper):
    """Passes the cell's output through a dense layer."""

    def __init__(
        self, cell: Any, output_size: int, activation: Any = None, reuse: Any = None
    ) -> None:
        super().__init__(cell, reuse)
        self._output_size, self._activation = output_size, activation or tf.identity

    @property
    def output_size(self) -> int:
        return self._output_size

    @skip_autograph
    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        output, state = self._cell(inputs, state)
        return self._activation(linear(output, self._output_size, True)), state


class InputProjectionWrapper(_Wrapper):
    """Passes the cell's input through a dense layer."""

    def __init__(
        self,
        cell: Any,
        num_proj: int,
        activation: Any = None,
        input_size: Any = None,
        reuse: Any = None,
    ) -> None:
        super().__init__(cell, reuse)
        self._num_proj, self._activation = num_proj, activation or tf.identity

    @skip_autograph
    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        return self._cell(self._activation(linear(inputs, self._num_proj, True)), state)


class EmbeddingWrapper(_Wrapper):
    """Takes ids, and gives the cell their embeddings."""

    def __init__(
        self,
        cell: Any,
        embedding_classes: int,
        embedding_size: int,
        initializer: Any = None,
        reuse: Any = None,
    ) -> None:
        super().__init__(cell, reuse)
        self._classes, self._size = embedding_classes, embedding_size
        self._initializer = initializer

    @skip_autograph
    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        unit_variance = v1.random_uniform_initializer(-math.sqrt(3), math.sqrt(3))
        initializer = self._initializer or v1.get_variable_scope().initializer or unit_variance
        dtype = tf.nest.flatten(state)[0].dtype
        table = v1.get_variable("embedding", [self._classes, self._size], dtype, initializer)
        return self._cell(v1.nn.embedding_lookup(table, tf.reshape(inputs, [-1])), state)


class HighwayWrapper(_Wrapper):
    """Mixes the cell's input into its output through a learned gate (arXiv:1505.00387)."""

    def __init__(
        self, cell: Any, couple_carry_transform_gates: bool = True, carry_bias_init: float = 1.0
    ) -> None:
        super().__init__(cell)
        self._coupled, self._carry_bias = couple_carry_transform_gates, carry_bias_init

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> tuple[Any, Any]:
        output, state = self._cell(inputs, state, scope=scope)
        carry = self._gate(inputs, "carry", self._carry_bias)
        change = 1 - carry if self._coupled else self._gate(inputs, "transform", -self._carry_bias)
        return carry * inputs + change * output, state

    @staticmethod
    def _gate(inputs: Any, name: str, start: float) -> tf.Tensor:
        size = width(inputs)
        kernel = v1.get_variable(f"{name}_w", [size, size])
        bias = v1.get_variable(f"{name}_b", [size], initializer=v1.constant_initializer(start))
        return tf.sigmoid(inputs @ kernel + bias)


class AttentionCellWrapper(RNNCell):
    """Lets a cell attend to its own last `attn_length` outputs (arXiv:1601.06733)."""

    def __init__(
        self,
        cell: Any,
        attn_length: int,
        attn_size: int | None = None,
        attn_vec_size: int | None = None,
        input_size: int | None = None,
        state_is_tuple: bool = True,
        reuse: Any = None,
    ) -> None:
        super().__init__(_reuse=reuse)
        if attn_length < 1:
            raise ValueError(f"attn_length must be at least 1, and is {attn_length}.")
        if not state_is_tuple and tf.nest.is_nested(cell.state_size):
            raise ValueError("The cell's state is a tuple, so pass state_is_tuple=True.")
        self._cell, self._length, self._input_size = cell, attn_length, input_size
        self._size = attn_size or cell.output_size
        self._key_size = attn_vec_size or self._size
        self._state_is_tuple = state_is_tuple

    @property
    def state_size(self) -> Any:
        return self._sizes() if self._state_is_tuple else sum(self._sizes())

    @property
    def output_size(self) -> int:
        return self._size

    @skip_autograph
    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        inner, context, window = (
            state if self._state_is_tuple else tf.split(state, self._sizes(), 1)
        )
        window = tf.reshape(window, [-1, self._length, self._size])
        mixed = linear([inputs, context], self._input_size or width(inputs), True)
        output, inner = self._cell(mixed, inner)
        with v1.variable_scope("attention"):
            kernel = v1.get_variable("attn_w", [1, 1, self._size, self._key_size])
            vector = v1.get_variable("attn_v", [self._key_size])
            query = linear(inner, self._key_size, True)
            scores = additive_attention(window @ kernel[0, 0], query, vector)
            context = weighted_sum(tf.nn.softmax(scores), window)
        with v1.variable_scope("attn_output_projection"):
            output = linear([output, context], self._size, True)
        window = tf.concat([window[:, 1:], output[:, None]], 1)
        state = (inner, context, tf.reshape(window, [-1, self._length * self._size]))
        return output, state if self._state_is_tuple else tf.concat(state, 1)

    def _sizes(self) -> tuple[Any, int, int]:
        return self._cell.state_size, self._size, self._size * self._length
