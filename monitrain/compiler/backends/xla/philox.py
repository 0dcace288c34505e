"""The random numbers of TensorFlow's CPU kernels, in arithmetic that XLA vectorises.

XLA's own random ops make different numbers from the same key, and take several times as long.
The generator is Philox4x32-10, with each pair of 32-bit words held in one of 64 bits.
"""

import math

import numpy as np
import tensorflow as tf

from monitrain._tf.compiler import xla_barrier

_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_LOW = 0xFFFFFFFF
_SCRAMBLING_KEY = 0x02461E29_3EC8F720


def draw(shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, *, normal: bool) -> tf.Tensor:
    """float32 values, uniform in [0, 1) or standard normal."""
    size = tf.reduce_prod(shape)
    words = xla_barrier(*_blocks((size + 3) // 4, key[0], counter))
    pairs = [(_uniform(pair), _uniform(_high(pair))) for pair in words]
    if normal:
        pairs = [_box_muller(*pair) for pair in pairs]
    lanes = xla_barrier(*pairs[0], *pairs[1])
    (numbers,) = xla_barrier(tf.reshape(tf.stack(lanes, axis=1), [-1]))
    return tf.reshape(numbers[:size], shape)


def key_and_counter(seed: tf.Tensor) -> list[tf.Tensor]:
    """Where the stream of a stateless op's `seed` starts: one block, with the seed as counter."""
    counter = tf.bitcast(tf.cast(seed, tf.int64), tf.uint64)
    key, high = _blocks(tf.constant(1), tf.constant(_SCRAMBLING_KEY, tf.uint64), counter)
    return list(xla_barrier(key, tf.concat([tf.zeros_like(high), high], 0)))


def _blocks(count: tf.Tensor, key: tf.Tensor, counter: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    rounds = np.arange(_ROUNDS, dtype=np.uint64)
    keys = [
        tf.unstack((half + rounds * np.uint64(step)) & _LOW, _ROUNDS)
        for half, step in zip((key, _high(key)), _KEY_STEPS, strict=True)
    ]
    a = counter[0] + tf.cast(tf.range(count), tf.uint64)
    b = counter[1] + tf.cast(a < counter[0], tf.uint64)
    for key_a, key_b in zip(*keys, strict=True):
        from_a, from_b = (a & _LOW) * _MULTIPLIERS[0], (b & _LOW) * _MULTIPLIERS[1]
        a, b = _swapped(from_b) ^ _high(a) ^ key_a, _swapped(from_a) ^ _high(b) ^ key_b
    return a, b


def _high(pair: tf.Tensor) -> tf.Tensor:
    return tf.bitwise.right_shift(pair, 32)


def _swapped(pair: tf.Tensor) -> tf.Tensor:
    return tf.bitwise.left_shift(pair, 32) | _high(pair)


def _uniform(word: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.cast(word & 0x7FFFFF, tf.int32), tf.float32) * 2.0**-23


def _box_muller(first: tf.Tensor, second: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    radius, angle = tf.sqrt(-2 * tf.math.log(tf.maximum(first, 1e-7))), 2 * math.pi * second
    return radius * tf.sin(angle), radius * tf.cos(angle)
