"""Sums, means and gathers across the workers, all made of TensorFlow's one all-reduce op."""

import itertools
import zlib
from collections.abc import Sequence

import tensorflow as tf

_ROOMS = [2**power for power in range(31)]


class Collectives:
    """Every worker must make the same calls in the same order, and run the results in step."""

    def __init__(self, index: int, count: int) -> None:
        self._index, self._count = index, count
        self._calls = itertools.count()

    def total(self, tensor: tf.Tensor) -> tf.Tensor:
        # A server remembers the size that went with each key, even from an earlier job.
        name = zlib.crc32(f"{next(self._calls)} {tensor.dtype.name}".encode())
        with tf.device("/device:CPU:0"):
            total = tf.raw_ops.CollectiveReduceV2(
                input=tf.reshape(tensor, [-1]),
                group_size=self._count,
                group_key=1,
                instance_key=tf.cast((tf.size(tensor, tf.int64) + name) % 2**31, tf.int32),
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
            )
        return tf.reshape(total, tf.shape(tensor))

    def stack(self, tensor: tf.Tensor) -> tf.Tensor:
        """Each worker's `tensor`, which has one shape on them all."""
        rows = [tf.zeros_like(tensor)] * self._count
        rows[self._index] = tensor
        return self.total(tf.stack(rows))

    def mean(self, tensors: Sequence[tf.Tensor], weight: tf.Tensor) -> list[tf.Tensor]:
        """Weighted means, in a single exchange."""
        dtype = _wide(tensors)
        weight = tf.cast(tf.reshape(weight, [1]), dtype)
        flat = [tf.cast(tf.reshape(tensor, [-1]), dtype) for tensor in tensors]
        total = self.total(tf.math.multiply_no_nan(tf.concat([*flat, [1]], 0), weight))
        sizes = tf.stack([*map(tf.size, flat), 1])
        means = tf.split(tf.math.divide_no_nan(total, total[-1]), sizes, num=len(flat) + 1)
        return [
            tf.cast(tf.reshape(mean, tf.shape(tensor)), tensor.dtype.base_dtype)
            for mean, tensor in zip(means, tensors, strict=False)
        ]

    def slices(
        self, values: tf.Tensor, indices: tf.Tensor, weight: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The weighted mean of sparse gradients: every worker's rows, one after another."""
        pair = [tf.cast(number, tf.float64) for number in (tf.size(indices), weight)]
        lengths, weights = tf.unstack(self.stack(tf.stack(pair)), 2, axis=1)
        lengths = tf.cast(lengths, tf.int32)
        before, length = tf.reduce_sum(lengths[: self._index]), tf.reduce_sum(lengths)
        # Sizes are rounded up to a power of two, so that few keys are ever used.
        room = tf.reduce_min(tf.where(length <= _ROOMS, _ROOMS, _ROOMS[-1]))

        def joined(own: tf.Tensor) -> tf.Tensor:
            ends = [[before, room - before - tf.size(indices)]]
            padding = tf.concat([ends, tf.zeros([tf.rank(own) - 1, 2], tf.int32)], 0)
            return self.total(tf.pad(own, padding))[:length]

        dtype = _wide([values])
        share = tf.cast(tf.math.divide_no_nan(pair[1], tf.reduce_sum(weights)), dtype)
        weighted = tf.math.multiply_no_nan(tf.cast(values, dtype), share)
        return tf.cast(joined(weighted), values.dtype), joined(indices)


def _wide(tensors: Sequence[tf.Tensor]) -> tf.DType:
    return tf.float64 if any(t.dtype.base_dtype == tf.float64 for t in tensors) else tf.float32
