"""Batch normalisation in shards, with the statistics of the whole batch.

The kernels give each shard's sums. What is done with their totals is left to be fused.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

# Gives the shards' tensors to be combined, or a combined one to each shard.
Collect: TypeAlias = Callable[[Sequence[tf.Tensor]], list[tf.Tensor]]
Spread: TypeAlias = Callable[[tf.Tensor], list[tf.Tensor]]


def normalise(
    op: tf.Operation, inputs: Sequence[Sequence[tf.Tensor]], collect: Collect, spread: Spread
) -> list[Any]:
    """The shards of the first output of `op`, then its other outputs, whole."""
    images, scale, offset, old_mean, old_variance = inputs
    epsilon, rows = op.get_attr("epsilon"), _rows(images[0])
    own = [
        tf.raw_ops.FusedBatchNormV3(
            x=x, scale=a, offset=b, mean=[], variance=[], epsilon=epsilon, is_training=True
        )
        for x, a, b in zip(images, scale, offset, strict=True)
    ]
    means = tf.stack(collect([found.batch_mean for found in own]))
    variances = tf.stack(collect([found.batch_variance for found in own])) * ((rows - 1) / rows)
    mean = tf.reduce_mean(means, 0)
    variance = tf.reduce_mean(variances + tf.math.squared_difference(means, mean), 0)
    factor = scale[0] * tf.math.rsqrt(variance + epsilon)
    parts = zip(images, spread(mean), spread(factor), offset, strict=True)
    rows *= len(images)
    reported = [mean, variance * (rows / (rows - 1))]  # The kernel reports the unbiased one.
    if (weight := op.get_attr("exponential_avg_factor")) != 1:
        pairs = zip((old_mean[0], old_variance[0]), reported, strict=True)
        reported = [(1 - weight) * old + weight * new for old, new in pairs]
    return [[(x - m) * f + b for x, m, f, b in parts], *reported, mean, variance, tf.zeros([0])]


def gradients(
    op: tf.Operation, inputs: Sequence[Sequence[tf.Tensor]], collect: Collect, spread: Spread
) -> list[Any]:
    """The same for its gradient op."""
    given, images, scale, mean, variance, _ = inputs
    epsilon, rows = op.get_attr("epsilon"), _rows(images[0]) * len(images)
    names = ("y_backprop", "x", "scale", *(f"reserve_space_{i}" for i in (1, 2, 3)))
    own = [
        tf.raw_ops.FusedBatchNormGradV3(**dict(zip(names, some, strict=True)), epsilon=epsilon)
        for some in zip(*inputs, strict=True)
    ]
    for_scale = tf.add_n(collect([found.scale_backprop for found in own]))
    for_offset = tf.add_n(collect([found.offset_backprop for found in own]))
    root = tf.math.rsqrt(variance[0] + epsilon)
    whole = map(spread, (scale[0] * root, for_offset / rows, for_scale * root / rows))
    parts = zip(given, images, mean, *whole, strict=True)
    for_images = [f * (g - level - (x - m) * slope) for g, x, m, f, level, slope in parts]
    return [for_images, for_scale, for_offset, tf.zeros([0]), tf.zeros([0])]


def _rows(image: tf.Tensor) -> int:
    return image.shape[:-1].num_elements()
