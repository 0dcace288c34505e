"""The loss of `tf.contrib.seq2seq`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from monitrain.tf1.contrib.rnn.parts import size_of


def sequence_loss(
    logits: Any,
    targets: Any,
    weights: Any,
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    sum_over_timesteps: bool = False,
    sum_over_batch: bool = False,
    softmax_loss_function: Callable | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """The weighted cross-entropy of [batch, time, classes] logits.

    An average divides by the sum of the weights, and a sum by how many of them are not zero.
    As in 1.15, a sum over one axis is left out if the other is averaged.
    """
    logits, targets, weights = map(tf.convert_to_tensor, (logits, targets, weights))
    if [tensor.shape.rank for tensor in (logits, targets, weights)] != [3, 2, 2]:
        raise ValueError(
            "logits must be [batch, time, classes]; targets and weights [batch, time]."
        )
    averaged = [
        axis for axis, on in enumerate((average_across_batch, average_across_timesteps)) if on
    ]
    summed = [axis for axis, on in enumerate((sum_over_batch, sum_over_timesteps)) if on]
    if set(averaged) & set(summed):
        raise ValueError("To use a sum_over option, set the average_across options to False.")
    with tf.compat.v1.name_scope(name, "sequence_loss"):
        losses = (softmax_loss_function or tf.nn.sparse_softmax_cross_entropy_with_logits)(
            labels=tf.reshape(targets, [-1]), logits=tf.reshape(logits, [-1, size_of(logits, 2)])
        )
        shape = [size_of(logits, 0), size_of(logits, 1)]
        losses = tf.reshape(losses * tf.reshape(weights, [-1]), shape)
        if not (axes := averaged or summed):
            return losses
        counts = weights if averaged else tf.cast(tf.not_equal(weights, 0), losses.dtype)
        return tf.math.divide_no_nan(tf.reduce_sum(losses, axes), tf.reduce_sum(counts, axes))
