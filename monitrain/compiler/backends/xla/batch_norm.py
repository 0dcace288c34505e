"""Fused batch normalisation in plain ops. XLA's own loses the variance where the mean is large."""

import tensorflow as tf


def forward(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    x, scale, offset, mean, variance = inputs
    axes, spread = _axes(op, x)
    averages = [mean, variance]
    if op.get_attr("is_training"):
        mean, variance = tf.nn.moments(x, axes)
        count = tf.cast(tf.size(x) // tf.size(scale), x.dtype)
        found = [mean, variance * (count / tf.maximum(count - 1, 1))]
        share = op.get_attr("exponential_avg_factor")
        pairs = zip(averages, found, strict=True)
        averages = found if share == 1 else [(1 - share) * old + share * new for old, new in pairs]
    factor = scale * tf.math.rsqrt(variance + op.get_attr("epsilon"))
    y = (x - tf.reshape(mean, spread)) * tf.reshape(factor, spread) + tf.reshape(offset, spread)
    return [y, *averages, mean, variance, tf.zeros([])]


def gradient(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    dy, x, scale, mean, variance, _ = inputs
    axes, spread = _axes(op, x)
    inverse = tf.reshape(tf.math.rsqrt(variance + op.get_attr("epsilon")), spread)
    normal = (x - tf.reshape(mean, spread)) * inverse
    of_scale, of_offset = tf.reduce_sum(dy * normal, axes), tf.reduce_sum(dy, axes)
    if op.get_attr("is_training"):
        count = tf.cast(tf.size(x) // tf.size(scale), x.dtype)
        dy -= tf.reshape(of_offset / count, spread) + normal * tf.reshape(of_scale / count, spread)
    of_x = dy * (inverse * tf.reshape(scale, spread))
    return [of_x, of_scale, of_offset, tf.zeros([0]), tf.zeros([0])]


def _axes(op: tf.Operation, x: tf.Tensor) -> tuple[list[int], list[int]]:
    """The axes to average over, and the shape that spreads a value for each channel over `x`."""
    every = range(x.shape.rank)
    channel = 1 if op.get_attr("data_format").startswith(b"NC") else every[-1]
    return [axis for axis in every if axis != channel], [-1 if a == channel else 1 for a in every]
