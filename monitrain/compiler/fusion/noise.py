"""Draws large arrays of uniform numbers, such as dropout's, with vector instructions.

A keyed op gives the same bits as its kernel. An op with no seed has no numbers to keep, so it gets
a cheaper generator. One with a seed is left as it is.
"""

import functools
from collections.abc import Callable, Iterable

import tensorflow as tf

from monitrain.compiler.backends.xla import philox
from monitrain.compiler.draft import Draft, is_unseeded
from monitrain.compiler.fusion.calls import Functions, compiled

_LEAST = 32_768  # Elements.
_PHILOX = 1
_SPLITMIX_STEP = 0x9E3779B97F4A7C15
_SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def draw_faster(draft: Draft, ops: Iterable[tf.Operation], functions: Functions) -> None:
    for op in ops:
        is_keyed = op.type == "StatelessRandomUniformV2"
        is_keyed = is_keyed and tf.get_static_value(op.inputs[3]) == _PHILOX
        if not (is_keyed or (op.type == "RandomUniform" and is_unseeded(op))):
            continue
        (old,) = op.outputs
        if old.dtype != tf.float32 or (old.shape.num_elements() or 0) < _LEAST:
            continue
        shape = old.shape.as_list()
        with draft.beside(op), tf.control_dependencies([tf.identity(op.inputs[0])]):
            draw: Callable[..., tf.Tensor] = _keyed if is_keyed else _splitmix
            inputs = list(op.inputs[1:3]) if is_keyed else [_random_start()]
            key = (op.type, *shape)
            if key not in functions:
                functions[key] = compiled(functools.partial(draw, shape), inputs)
            draft.replace(op, [functions[key](*inputs)])


def _random_start() -> tf.Tensor:
    low, high = tf.constant(0, tf.int64), tf.constant(tf.int64.max, tf.int64)
    return tf.raw_ops.RandomUniformInt(shape=tf.zeros([0], tf.int32), minval=low, maxval=high)


def _keyed(shape: list[int], key: tf.Tensor, counter: tf.Tensor) -> tf.Tensor:
    return philox.draw(tf.constant(shape), key, counter, normal=False)


def _splitmix(shape: list[int], start: tf.Tensor) -> tf.Tensor:
    """The top 23 bits of the SplitMix64 generator's numbers, as fractions of 1."""
    places = tf.cast(tf.range(tf.TensorShape(shape).num_elements(), dtype=tf.int64), tf.uint64)
    bits = tf.cast(start, tf.uint64) + places * _SPLITMIX_STEP
    for shift, factor in _SPLITMIX_ROUNDS:
        bits = (bits ^ tf.bitwise.right_shift(bits, shift)) * factor
    top = tf.cast(tf.bitwise.right_shift(bits, 41), tf.int32)
    return tf.reshape(tf.cast(top, tf.float32) * 2.0**-23, shape)
