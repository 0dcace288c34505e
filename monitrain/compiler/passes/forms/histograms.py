"""Histogram summaries, whose kernel searches the buckets for one value after another."""

import itertools
import math
import sys
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from monitrain.compiler import costs
from monitrain.compiler.draft import Draft
from monitrain.compiler.passes.base import Pass
from monitrain.compiler.step import Shapes

# TensorFlow's buckets, by their upper limits. They grow by a tenth on each side of zero.
_FIRST, _GROWTH, _COUNT = 1e-12, 1.1, 774
_POSITIVE = [*itertools.accumulate([_FIRST] + [_GROWTH] * (_COUNT - 1), float.__mul__)]
_EDGES = np.array([*_POSITIVE, sys.float_info.max])
LIMITS = np.concatenate([-_EDGES[::-1], [0.0], _EDGES])
_ZEROS = len(LIMITS) // 2 + 1  # The bucket that holds zero.


class Histograms(Pass):
    """A value's bucket follows from its logarithm. The counts are exactly the kernel's."""

    name = "histograms by logarithms"
    op_types = ("HistogramSummary",)

    def wants(self, op: tf.Operation, shapes: Shapes) -> bool:
        values = op.inputs[1]
        if values.dtype.base_dtype != tf.float32:
            return False
        return _is_sparse(values) or costs.elements([values], shapes) >= 30_000

    def rewrite(self, draft: Draft, ops: Sequence[tf.Operation]) -> None:
        for op in ops:
            with draft.beside(op):
                result = _summary(op)
            draft.replace(op, [result])


def _is_sparse(values: tf.Tensor) -> bool:
    """Whether `values` is many rows, of which few are set, like an embedding's gradient."""
    op = values.op
    return (
        op.type == "UnsortedSegmentSum"
        and op.inputs[1].shape.rank == 1
        and (values.shape.num_elements() or 0) >= 30_000
    )


def _rows_that_are_set(op: tf.Operation) -> tf.Tensor:
    data, rows, _ = op.inputs
    found, places = tf.unique(tf.maximum(rows, 0))
    return tf.math.unsorted_segment_sum(data, tf.where(rows < 0, -1, places), tf.size(found))


def _summary(op: tf.Operation) -> tf.Tensor:
    tag, values = op.inputs
    zeros = tf.constant(0.0, tf.float64)
    if _is_sparse(values):
        size, values = values.shape.num_elements(), _rows_that_are_set(values.op)
        zeros = size - tf.cast(tf.size(values), tf.float64)
    x = tf.cast(tf.reshape(values, [-1]), tf.float64)
    counts = _counts(x) + zeros * (np.arange(len(LIMITS)) == _ZEROS)
    # Of each run of empty buckets, only the last is written.
    is_written = counts + tf.concat([counts[1:], [1]], 0) > 0
    written = tf.reshape(tf.where(is_written), [1, -1])
    least, most = tf.unstack(tf.where(zeros > 0, np.zeros(2), LIMITS[[-1, 0]]))
    total = tf.reduce_sum(x)
    histogram = _encoded(
        "HistogramProto",
        min=tf.minimum(tf.reduce_min(x), least),
        max=tf.maximum(tf.reduce_max(x), most),
        num=tf.reduce_sum(counts),
        sum=total,
        sum_squares=2 * tf.nn.l2_loss(x),
        bucket_limit=tf.gather(LIMITS, written),
        bucket=tf.gather(counts, written),
    )
    summary = _encoded("Summary", value=_encoded("Summary.Value", tag=tag, histo=histogram))
    # The kernel refuses NaN and infinity, and so it does their sum, in the same words.
    refusal = tf.raw_ops.HistogramSummary(tag=tag, values=total, name=f"{op.name}/sum")
    return summary + tf.strings.substr(refusal, 0, 0)


def _counts(x: tf.Tensor) -> tf.Tensor:
    steps = tf.math.log(tf.abs(x)) * (1 / math.log(_GROWTH)) + (1 - math.log(_FIRST, _GROWTH))
    # Clipped as integers too, as a NaN passes the first clip.
    steps = tf.maximum(tf.cast(tf.clip_by_value(steps, 0, _COUNT), tf.int32), 0)
    places = steps + tf.cast(x < 0, tf.int32) * (_COUNT + 1)
    both = tf.raw_ops.Bincount(arr=places, size=2 * (_COUNT + 1), weights=tf.zeros([0], tf.int64))
    positive, negative = tf.split(both, 2)
    return tf.cast(tf.concat([[0], tf.reverse(negative, [0]), positive], 0), tf.float64)


def _encoded(message: str, **fields: tf.Tensor) -> tf.Tensor:
    """One of TensorFlow's protocol buffers, serialised."""
    rows = [tf.reshape(value, [1, -1]) for value in fields.values()]
    sizes = [[tf.size(row) for row in rows]]
    return tf.reshape(tf.io.encode_proto(sizes, rows, list(fields), f"tensorflow.{message}"), [])
