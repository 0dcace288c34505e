"""Attention mechanisms: from a query, a weight for each step of the memory.

Programs subclass these, so the attributes have the names that 1.15 gave them.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.tf1.contrib.rnn.parts import additive_attention, size_of, width

v1 = tf.compat.v1


class AttentionMechanism:
    @property
    def alignments_size(self) -> Any:
        raise NotImplementedError

    @property
    def state_size(self) -> Any:
        raise NotImplementedError


class BaseAttentionMechanism(AttentionMechanism):
    """Holds the memory, with zeros past each length, as `values` and projected as `keys`."""

    def __init__(
        self,
        query_layer: Any,
        memory: Any,
        probability_fn: Callable,
        memory_sequence_length: Any = None,
        memory_layer: Any = None,
        check_inner_dims_defined: bool = True,
        score_mask_value: Any = None,
        custom_key_value_fn: Callable | None = None,
        name: str | None = None,
    ) -> None:
        values = tf.convert_to_tensor(memory)
        self._query_layer, self._memory_layer, self._name = query_layer, memory_layer, name
        self.dtype = memory_layer.dtype if memory_layer else values.dtype
        self._probability_fn = probability_fn
        with v1.name_scope(name, "BaseAttentionMechanismInit"):
            if memory_sequence_length is not None:
                within = tf.sequence_mask(memory_sequence_length, tf.shape(values)[1])
                spread = (..., *[None] * (values.shape.rank - 2))
                values = tf.ensure_shape(
                    values * tf.cast(within, values.dtype)[spread], values.shape
                )
                fill = -np.inf if score_mask_value is None else score_mask_value
                self._probability_fn = lambda score, previous: probability_fn(
                    _masked(score, within, fill), previous
                )
            keys = memory_layer(values) if memory_layer else values
            if custom_key_value_fn:
                keys, values = custom_key_value_fn(keys, values)
            self._keys, self._values = keys, values
            self._batch_size, self._alignments_size = size_of(keys, 0), size_of(keys, 1)

    query_layer = property(lambda self: self._query_layer)
    memory_layer = property(lambda self: self._memory_layer)
    keys = property(lambda self: self._keys)
    values = property(lambda self: self._values)
    batch_size = property(lambda self: self._batch_size)

    @property
    def alignments_size(self) -> Any:
        return self._alignments_size

    @property
    def state_size(self) -> Any:
        return self._alignments_size

    def initial_alignments(self, batch_size: Any, dtype: Any) -> tf.Tensor:
        return tf.zeros([batch_size, self._alignments_size], dtype)

    def initial_state(self, batch_size: Any, dtype: Any) -> tf.Tensor:
        return self.initial_alignments(batch_size, dtype)


class _Scored(BaseAttentionMechanism):
    """A mechanism whose state is its last alignments."""

    _scope: str

    def __call__(self, query: Any, state: Any) -> tuple[Any, Any]:
        with v1.variable_scope(None, self._scope, [query]):
            score = self._score(query)
        alignments = self._probability_fn(score, state)
        return alignments, alignments

    def _score(self, query: Any) -> tf.Tensor:
        raise NotImplementedError


class LuongAttention(_Scored):
    """Scores by the product of query and key (arXiv:1508.04025)."""

    _scope = "luong_attention"

    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        scale: bool = False,
        probability_fn: Callable | None = None,
        score_mask_value: Any = None,
        dtype: Any = None,
        custom_key_value_fn: Callable | None = None,
        name: str = "LuongAttention",
    ) -> None:
        super().__init__(
            None,
            memory,
            lambda score, _: (probability_fn or tf.nn.softmax)(score),
            memory_sequence_length,
            _projection(num_units, "memory_layer", dtype),
            score_mask_value=score_mask_value,
            custom_key_value_fn=custom_key_value_fn,
            name=name,
        )
        self._num_units, self._scale = num_units, scale

    def _score(self, query: Any) -> tf.Tensor:
        gain = _constant_variable("attention_g", [], query.dtype, 1) if self._scale else None
        return luong_score(query, self._keys, gain)


class BahdanauAttention(_Scored):
    """Scores by a small network over query plus key (arXiv:1409.0473)."""

    _scope = "bahdanau_attention"

    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        normalize: bool = False,
        probability_fn: Callable | None = None,
        score_mask_value: Any = None,
        dtype: Any = None,
        custom_key_value_fn: Callable | None = None,
        name: str = "BahdanauAttention",
    ) -> None:
        super().__init__(
            _projection(num_units, "query_layer", dtype),
            memory,
            lambda score, _: (probability_fn or tf.nn.softmax)(score),
            memory_sequence_length,
            _projection(num_units, "memory_layer", dtype),
            score_mask_value=score_mask_value,
            custom_key_value_fn=custom_key_value_fn,
            name=name,
        )
        self._num_units, self._normalize = num_units, normalize

    def _score(self, query: Any) -> tf.Tensor:
        units, dtype = self._num_units, query.dtype
        query = self._query_layer(query)
        vector = v1.get_variable("attention_v", [units], dtype)
        if not self._normalize:
            return bahdanau_score(query, self._keys, vector)
        gain = _constant_variable("attention_g", [], dtype, math.sqrt(1 / units))
        bias = _constant_variable("attention_b", [units], dtype, 0)
        return bahdanau_score(query, self._keys, vector, gain, bias)


def luong_score(query: Any, keys: Any, scale: Any) -> tf.Tensor:
    if width(query) != width(keys):
        raise ValueError(
            f"The query has {width(query)} units and the keys have {width(keys)}. "
            f"Give LuongAttention num_units={width(query)}."
        )
    score = tf.squeeze(tf.matmul(query[:, None], keys, transpose_b=True), 1)
    return score if scale is None else scale * score


def bahdanau_score(
    processed_query: Any,
    keys: Any,
    attention_v: Any,
    attention_g: Any = None,
    attention_b: Any = None,
) -> tf.Tensor:
    if attention_g is not None and attention_b is not None:
        attention_v = attention_g * attention_v / tf.norm(attention_v)
        processed_query += attention_b
    return additive_attention(keys, processed_query, attention_v)


def hardmax(logits: Any, name: str | None = None) -> tf.Tensor:
    logits = tf.convert_to_tensor(logits)
    return tf.one_hot(tf.argmax(logits, -1), size_of(logits, -1), dtype=logits.dtype, name=name)


def _masked(score: Any, within: Any, fill: Any) -> tf.Tensor:
    # A softmax over nothing would be NaN.
    message = "Each memory_sequence_length must be greater than zero."
    with tf.control_dependencies([tf.Assert(tf.reduce_all(within[:, 0]), [message])]):
        return tf.ensure_shape(tf.where(within, score, tf.cast(fill, score.dtype)), score.shape)


def _projection(units: int, name: str, dtype: Any) -> Any:
    return v1.layers.Dense(units, use_bias=False, name=name, dtype=dtype or tf.float32)


def _constant_variable(name: str, shape: list[int], dtype: Any, start: float) -> Any:
    return v1.get_variable(name, shape, dtype, v1.constant_initializer(start))
