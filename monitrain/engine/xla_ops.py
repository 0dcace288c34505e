"""What is known about each type of op under XLA on a CPU."""

import math
from typing import Any

import tensorflow as tf

PASS_THROUGH = frozenset(
    [
        "CheckNumerics",
        "CheckNumericsV2",
        "Identity",
        "IdentityN",
        "PlaceholderWithDefault",
        "PreventGradient",
        "Snapshot",
        "StopGradient",
    ]
)
RANDOM = frozenset({"StatelessRandomUniform", "StatelessRandomNormal"})
_DIVISIONS = frozenset(
    ["Div", "FloorDiv", "FloorMod", "Mod", "RealDiv", "TruncateDiv", "TruncateMod"]
)
_PHILOX = 1


def checks(op: tf.Operation, inputs: list[Any]) -> list[tf.Tensor]:
    """What `op`'s CPU kernel demands of its inputs, and XLA does not."""
    match op.type:
        case "Assert":
            return [inputs[0]]
        case "CheckNumerics" | "CheckNumericsV2":
            return [tf.reduce_all(tf.math.is_finite(inputs[0]))]
        case "SparseSoftmaxCrossEntropyWithLogits":
            return [_within(inputs[1], tf.shape(inputs[0])[1])]
        case "GatherV2":
            return [_within(inputs[1], tf.shape(inputs[0])[inputs[2]])]
        case "ResourceGather":
            return [_within(inputs[1], tf.raw_ops.VariableShape(input=inputs[0])[0])]
        case _ if op.type in _DIVISIONS and inputs[1].dtype.is_integer:
            return [tf.reduce_all(tf.not_equal(inputs[1], 0))]
    return []


def _within(indices: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all((indices >= 0) & (indices < tf.cast(size, indices.dtype)))


def draw(op: tf.Operation, shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """The float32 numbers that `op`'s CPU kernel draws; XLA's own version draws others."""
    seed = tf.cast(tf.cast(seed, tf.int64), tf.uint64)
    mixed = _philox([2], tf.constant([0x02461E293EC8F720], tf.uint64), seed, tf.uint64)
    key, counter = mixed[:1], tf.stack([tf.zeros([], tf.uint64), mixed[1]])
    size = tf.reduce_prod(shape)
    bits = _philox([(size + 3) // 4 * 4], key, counter, tf.uint32)
    numbers = (
        tf.bitcast(
            tf.bitwise.bitwise_or(tf.bitwise.bitwise_and(bits, 0x7FFFFF), 0x3F800000), tf.float32
        )
        - 1
    )
    if op.type == "StatelessRandomNormal":  # Box and Muller's transform, pair by pair.
        first, second = tf.unstack(tf.reshape(numbers, [-1, 2]), axis=1)
        radius, angle = tf.sqrt(-2 * tf.math.log(tf.maximum(first, 1e-7))), 2 * math.pi * second
        numbers = tf.reshape(tf.stack([radius * tf.sin(angle), radius * tf.cos(angle)], 1), [-1])
    return tf.reshape(numbers[:size], shape)


def _philox(shape: Any, key: tf.Tensor, counter: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=shape, key=key, counter=counter, alg=_PHILOX, dtype=dtype
    )
