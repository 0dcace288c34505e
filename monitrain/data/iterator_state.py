"""Saving and restoring a `tf.data` iterator as bytes. These work eagerly and in a graph."""

import re
from collections.abc import Collection, Iterable
from typing import Any

import tensorflow as tf

from monitrain.graph import PYTHON_OPS

UNSEEDED = "has a shuffle with no seed, so its order differs in every process; give it a seed"

State = list[bytes]

_PARTS = 32  # A shuffle buffer can pass 2 GB, and a proto of that size aborts the process.
_IGNORE_EXTERNAL_STATE = 1
_SHUFFLE_KEY = b"epoch_num_random_samples"
_RANDOM = re.compile("Random|Rng|TruncatedNormal|Multinomial|Sample")


def serialize(iterator: tf.Tensor) -> tf.Tensor:
    """The iterator's `State`, as a vector of strings."""
    entries = tf.raw_ops.SerializeIterator(
        resource_handle=iterator, external_state_policy=_IGNORE_EXTERNAL_STATE
    )
    sizes = (tf.size(entries) + tf.range(_PARTS)) // _PARTS
    return tf.stack([tf.io.serialize_tensor(part) for part in tf.split(entries, sizes, num=_PARTS)])


def deserialize(iterator: tf.Tensor, state: Any) -> tf.Operation | None:
    parts = [tf.io.parse_tensor(part, tf.variant) for part in tf.unstack(state, _PARTS)]
    # Concat has no kernel for variants.
    sizes = tf.concat(tf.shape_n(parts), 0)
    entries = tf.dynamic_stitch(tf.split(tf.range(tf.reduce_sum(sizes)), sizes, num=_PARTS), parts)
    return tf.raw_ops.DeserializeIterator(resource_handle=iterator, serialized=entries)


def state_input() -> tf.Tensor:
    """A tensor to feed a `State` to. It has a default, so that no check asks for it."""
    return tf.compat.v1.placeholder_with_default(tf.fill([_PARTS], ""), [_PARTS])


def count_shuffles(state: State) -> int:
    """TensorFlow leaves out a shuffle that has run out, and so forgets its later orders."""
    return sum(part.count(_SHUFFLE_KEY) for part in state)


def lost_repeated_shuffle(state: State, *, fresh: State) -> bool:
    repeats = any(b"Repeat" in part for part in state)  # The entries' keys name their iterators.
    return repeats and count_shuffles(state) < count_shuffles(fresh)


def is_saveable(types: Collection[str]) -> bool:
    """Trying would tell too, but TensorFlow logs every failure at length."""
    return "GeneratorDataset" not in types


def unsaved_part(types: Collection[str]) -> str | None:
    """What the state of a pipeline with such ops leaves out, as the end of a sentence."""
    if not is_saveable(types):
        return "comes from a Python generator, whose state cannot be saved"
    if PYTHON_OPS.intersection(types):
        return "runs Python code, whose state, if it has any, cannot be saved"
    for kind in sorted(types):
        if _RANDOM.search(kind) and not kind.startswith("Stateless") and "Dataset" not in kind:
            return (
                f"runs the random op {kind}, whose state TensorFlow cannot save; the "
                "tf.random.stateless_* ops have none"
            )
    return None


def is_unseeded(seeds: Iterable[tf.Tensor]) -> bool:
    return all(tf.get_static_value(seed) == 0 for seed in seeds)
