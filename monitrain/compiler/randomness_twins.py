"""For each stateful random op, stateless ops that draw from the same distribution."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

_PHILOX = 1


@dataclasses.dataclass(frozen=True)
class Stream:
    """One op's random numbers, in the two forms that stateless ops take."""

    key: tf.Tensor  # int64[1]; changes with the draw and the loop iteration
    number: int  # tells ops apart

    def philox(self) -> dict[str, Any]:
        # Philox counts elements in the low word, so the high word separates ops at no cost.
        counter = tf.constant([0, self.number], tf.uint64)
        return {"key": tf.bitcast(self.key, tf.uint64), "counter": counter, "alg": _PHILOX}

    def seed(self) -> tf.Tensor:
        return tf.concat([self.key, tf.constant([self.number], tf.int64)], 0)


Twin = Callable[[tf.Operation, Stream], Any]


def _plain(make: Callable[..., tf.Tensor]) -> Twin:
    return lambda op, stream: make(shape=op.inputs[0], dtype=op.outputs[0].dtype, **stream.philox())


def _integers(op: tf.Operation, stream: Stream) -> tf.Tensor:
    shape, low, high = op.inputs
    return tf.raw_ops.StatelessRandomUniformIntV2(
        shape=shape, minval=low, maxval=high, **stream.philox()
    )


def _shuffle(op: tf.Operation, stream: Stream) -> tf.Tensor:
    return tf.raw_ops.StatelessShuffle(value=op.inputs[0], **stream.philox())


def _multinomial(op: tf.Operation, stream: Stream) -> tf.Tensor:
    logits, count = op.inputs
    return tf.raw_ops.StatelessMultinomial(
        logits=logits, num_samples=count, seed=stream.seed(), output_dtype=op.outputs[0].dtype
    )


def _shape_for_each(shape: tf.Tensor, parameter: tf.Tensor) -> tf.Tensor:
    return tf.concat([shape, tf.shape(parameter, out_type=shape.dtype)], 0)


def _gamma(op: tf.Operation, stream: Stream) -> tf.Tensor:
    shape, alpha = op.inputs
    return tf.raw_ops.StatelessRandomGammaV2(
        shape=_shape_for_each(shape, alpha), seed=stream.seed(), alpha=alpha
    )


def _poisson(op: tf.Operation, stream: Stream) -> tf.Tensor:
    shape, rate = op.inputs
    return tf.raw_ops.StatelessRandomPoisson(
        shape=_shape_for_each(shape, rate), seed=stream.seed(), lam=rate, dtype=op.outputs[0].dtype
    )


def _bounded_normal(op: tf.Operation, stream: Stream) -> tf.Tensor:
    # The stateful op has its parameters along the first axis, the stateless one along the last.
    shape, means, stddevs, low, high = op.inputs
    values = tf.raw_ops.StatelessParameterizedTruncatedNormal(
        shape=tf.stack([tf.reduce_prod(shape[1:]), shape[0]]),
        seed=stream.seed(),
        means=means,
        stddevs=stddevs,
        minvals=low,
        maxvals=high,
    )
    return tf.reshape(tf.transpose(values), shape)


def _bounding_box(op: tf.Operation, stream: Stream) -> Any:
    size, boxes, *covered = op.inputs
    options = ("aspect_ratio_range", "area_range", "max_attempts", "use_image_if_no_bounding_boxes")
    return tf.raw_ops.StatelessSampleDistortedBoundingBox(
        image_size=size,
        bounding_boxes=boxes,
        min_object_covered=covered[0] if covered else op.get_attr("min_object_covered"),
        seed=stream.seed(),
        **{name: op.get_attr(name) for name in options},
    )


def _class_distribution(op: tf.Operation) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A candidate sampler's quantile function and its probability of each class."""
    size = op.get_attr("range_max")
    if op.type == "UniformCandidateSampler":
        return lambda u: u * size, lambda ids: tf.ones_like(ids, tf.float64) / size
    if op.type == "LogUniformCandidateSampler":
        scale = math.log1p(size)
        return (
            lambda u: tf.math.expm1(u * scale),
            lambda ids: tf.math.log1p(1 / tf.cast(ids + 1, tf.float64)) / scale,
        )
    weights = np.array(op.get_attr("unigrams")) ** op.get_attr("distortion")
    weights = np.concatenate([np.zeros(op.get_attr("num_reserved_ids")), weights / weights.sum()])
    return (
        lambda u: tf.searchsorted(np.cumsum(weights), u, side="right"),
        lambda ids: tf.gather(weights, ids),
    )


def _candidates(op: tf.Operation, stream: Stream) -> Any:
    quantile, probability = _class_distribution(op)
    wanted = op.get_attr("num_sampled")

    @tf.function(autograph=False)  # Holds the loop, so that it needs no v1 frame of its own.
    def sample(true_classes: tf.Tensor, seed: tf.Tensor) -> Any:
        def draw(count: Any) -> tf.Tensor:
            ids = quantile(tf.random.stateless_uniform([count], seed, dtype=tf.float64))
            return tf.minimum(tf.cast(ids, tf.int64), op.get_attr("range_max") - 1)

        if op.get_attr("unique"):
            # A longer draw begins with the shorter one, so this is drawing until enough differ.
            (draws,) = tf.while_loop(
                lambda draws: tf.size(tf.unique(draws).y) < wanted,
                lambda draws: [draw(2 * tf.size(draws))],
                [draw(2 * wanted)],
                shape_invariants=[tf.TensorShape([None])],
            )
            distinct, rank = tf.unique(draws)
            sampled = distinct[:wanted]
            tries = tf.cast(tf.where(tf.equal(rank, wanted - 1))[0, 0] + 1, tf.float64)
        else:
            sampled, tries = draw(wanted), tf.constant(wanted, tf.float64)

        def expected(ids: tf.Tensor) -> tf.Tensor:
            p = probability(ids)
            at_least_once = -tf.math.expm1(tries * tf.math.log1p(-p))
            return tf.cast(tf.where(tf.equal(tries, wanted), p * tries, at_least_once), tf.float32)

        return sampled, expected(true_classes), expected(sampled)

    return sample(op.inputs[0], stream.seed())


_TWINS: dict[str, Twin] = {
    "RandomUniform": _plain(tf.raw_ops.StatelessRandomUniformV2),
    "RandomStandardNormal": _plain(tf.raw_ops.StatelessRandomNormalV2),
    "TruncatedNormal": _plain(tf.raw_ops.StatelessTruncatedNormalV2),
    "RandomUniformInt": _integers,
    "RandomShuffle": _shuffle,
    "Multinomial": _multinomial,
    "RandomGamma": _gamma,
    "RandomPoissonV2": _poisson,
    "ParameterizedTruncatedNormal": _bounded_normal,
    "SampleDistortedBoundingBox": _bounding_box,
    "SampleDistortedBoundingBoxV2": _bounding_box,
    "UniformCandidateSampler": _candidates,
    "LogUniformCandidateSampler": _candidates,
    "FixedUnigramCandidateSampler": _candidates,
}


def has_twin(node: Any) -> bool:
    """Whether `make_twin` can stand in for this `NodeDef`."""
    if node.op == "FixedUnigramCandidateSampler":
        return not node.attr["vocab_file"].s and node.attr["num_shards"].i <= 1
    return node.op in _TWINS


def make_twin(op: tf.Operation, stream: Stream) -> list[tf.Tensor]:
    """Stateless stand-ins for the outputs of `op`."""
    return tf.nest.flatten(_TWINS[op.type](op, stream))
