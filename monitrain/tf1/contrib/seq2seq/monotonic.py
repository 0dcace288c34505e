"""Attention that only moves forward through the memory (Raffel et al., arXiv:1704.00784)."""

from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.tf1.contrib.seq2seq.mechanisms import BahdanauAttention, LuongAttention

v1 = tf.compat.v1


def safe_cumprod(x: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
    """`tf.cumprod` of probabilities, as a sum of logarithms, so that its gradient is finite."""
    x = tf.convert_to_tensor(x)
    logs = tf.math.log(tf.clip_by_value(x, np.finfo(x.dtype.as_numpy_dtype).tiny, 1))
    return tf.exp(tf.cumsum(logs, *args, **kwargs))


def monotonic_attention(p_choose_i: Any, previous_attention: Any, mode: str) -> tf.Tensor:
    """The chance of stopping at each step, on moving forward from `previous_attention`."""
    stop, start = tf.convert_to_tensor(p_choose_i), tf.convert_to_tensor(previous_attention)
    if mode == "parallel":
        passed = safe_cumprod(1 - stop, axis=1, exclusive=True)
        return stop * passed * tf.cumsum(start / tf.clip_by_value(passed, 1e-10, 1), axis=1)
    if mode == "recursive":
        go_on = tf.pad(1 - stop[:, :-1], [[0, 0], [1, 0]])
        reached = tf.scan(
            lambda before, step: before * step[0] + step[1],
            (tf.transpose(go_on), tf.transpose(start)),
            tf.zeros_like(stop[:, 0]),
        )
        return stop * tf.transpose(reached)
    if mode == "hard":
        stop *= tf.cumsum(start, axis=1)
        return stop * tf.math.cumprod(1 - stop, axis=1, exclusive=True)
    raise ValueError(f"mode must be 'recursive', 'parallel' or 'hard', and is {mode!r}.")


class _Monotonic:
    """Goes before a mechanism among a class's bases, and turns its scores into chances to stop."""

    _probability_fn: Any

    def __init__(
        self, noise: float, seed: int | None, bias: float, mode: str, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(*args, probability_fn=tf.identity, **kwargs)  # type: ignore[call-arg]
        self._score_bias_init = bias
        mask = self._probability_fn

        def alignments(score: Any, previous: Any) -> tf.Tensor:
            score = mask(score, previous)
            if noise > 0:
                score += tf.random.normal(tf.shape(score), 0, noise, score.dtype, seed)
            stop = tf.cast(score > 0, score.dtype) if mode == "hard" else tf.sigmoid(score)
            return monotonic_attention(stop, previous, mode)

        self._probability_fn = alignments

    def initial_alignments(self: Any, batch_size: Any, dtype: Any) -> tf.Tensor:
        return tf.one_hot(tf.zeros([batch_size], tf.int32), self.alignments_size, dtype=dtype)

    def _score(self, query: Any) -> tf.Tensor:
        score = super()._score(query)  # type: ignore[misc]
        start = self._score_bias_init
        return score + v1.get_variable("attention_score_bias", None, query.dtype, start)


class BahdanauMonotonicAttention(_Monotonic, BahdanauAttention):
    _scope = "bahdanau_monotonic_attention"

    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        normalize: bool = False,
        score_mask_value: Any = None,
        sigmoid_noise: float = 0.0,
        sigmoid_noise_seed: int | None = None,
        score_bias_init: float = 0.0,
        mode: str = "parallel",
        dtype: Any = None,
        name: str = "BahdanauMonotonicAttention",
    ) -> None:
        stopping = (sigmoid_noise, sigmoid_noise_seed, score_bias_init, mode)
        scoring = (num_units, memory, memory_sequence_length, normalize)
        super().__init__(
            *stopping, *scoring, score_mask_value=score_mask_value, dtype=dtype, name=name
        )


class LuongMonotonicAttention(_Monotonic, LuongAttention):
    _scope = "luong_monotonic_attention"

    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        scale: bool = False,
        score_mask_value: Any = None,
        sigmoid_noise: float = 0.0,
        sigmoid_noise_seed: int | None = None,
        score_bias_init: float = 0.0,
        mode: str = "parallel",
        dtype: Any = None,
        name: str = "LuongMonotonicAttention",
    ) -> None:
        stopping = (sigmoid_noise, sigmoid_noise_seed, score_bias_init, mode)
        scoring = (num_units, memory, memory_sequence_length, scale)
        super().__init__(
            *stopping, *scoring, score_mask_value=score_mask_value, dtype=dtype, name=name
        )
