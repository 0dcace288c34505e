"""Saving and restoring a `tf.data` iterator as bytes. These work eagerly and in a graph."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

UNSEEDED = "has a shuffle with no seed, so its order differs in every process; give it a seed"

_POLICIES = {"ignore": 1, "fail": 2}
# TensorFlow calls these stateful, but they give a resumed run what they gave the first.
_HARMLESS = re.compile("LookupTable|ReadFile|Assert|Print")


def serialize(iterator: tf.Tensor, external_state: str = "ignore") -> tf.Tensor:
    policy = _POLICIES[external_state]
    state = tf.raw_ops.SerializeIterator(resource_handle=iterator, external_state_policy=policy)
    return tf.io.serialize_tensor(state)


def deserialize(iterator: tf.Tensor, state: Any) -> tf.Operation | None:
    parsed = tf.io.parse_tensor(state, tf.variant)
    return tf.raw_ops.DeserializeIterator(resource_handle=iterator, serialized=parsed)


def unsaved_part(save_strictly: Callable[[], Any]) -> str | None:
    """What a saved state leaves out, as the end of a sentence about the pipeline."""
    try:
        save_strictly()
    except tf.errors.OpError as error:
        stateful = re.search(r"(\w+) is stateful", error.message)
        if stateful is None or "PyFunc" in stateful[1]:
            return (
                "runs Python code (from_generator, py_function) or another part whose state "
                "TensorFlow cannot save"
            )
        if not _HARMLESS.search(stateful[1]):
            return (
                f"runs the op {stateful[1]}, whose state TensorFlow cannot save; the "
                "tf.random.stateless_* ops have none"
            )
    return None


def is_unseeded(seeds: Iterable[tf.Tensor]) -> bool:
    return all(tf.get_static_value(seed) == 0 for seed in seeds)
