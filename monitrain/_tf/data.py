"""Private parts of `tf.data`: eager execution on demand, and what a dataset is made of."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops import cache_op, repeat_op, shuffle_op
from tensorflow.python.data.util import structure
from tensorflow.python.eager import context


def eagerly() -> AbstractContextManager[Any]:
    """Execute eagerly, even inside a graph's context."""
    return context.eager_mode()


def view(tensor: tf.Tensor) -> np.ndarray:
    """An eager tensor's value without the copy that `numpy()` makes, and so read-only."""
    array = np.asarray(tensor._numpy(), dtype=object if tensor.dtype == tf.string else None)
    array.flags.writeable = False
    return array


def flat_structure(dataset: tf.data.Dataset) -> dict[str, Any]:
    """The `output_types` and `output_shapes` that iterator ops need."""
    return dict(dataset._flat_structure)


def decode(spec: Any, tensors: list[tf.Tensor]) -> Any:
    """Turn what an iterator op returned into an element, with its sparse and ragged tensors."""
    return structure.from_compatible_tensor_list(spec, tensors)


class Shuffle(NamedTuple):
    seeds: tuple[tf.Tensor, tf.Tensor]
    reshuffles: bool  # Whether each pass gets a new order from it.
    repeats: tuple[tf.Tensor, ...]  # The counts of the `repeat`s that follow it.


def shuffles(dataset: tf.data.Dataset) -> Iterator[Shuffle]:
    for stage, later in _stages(dataset):
        if isinstance(stage, shuffle_op._ShuffleDataset):
            cached = any(isinstance(other, cache_op.CacheDataset) for other in later)
            repeats = (other for other in later if isinstance(other, repeat_op._RepeatDataset))
            yield Shuffle(
                seeds=(stage._seed, stage._seed2),
                reshuffles=stage._reshuffle_each_iteration is not False and not cached,
                repeats=tuple(repeat._count for repeat in repeats),
            )


def function_ops(dataset: tf.data.Dataset) -> Iterator[tf.Operation]:
    """The ops of the functions given to `map`, `filter` and the like."""
    for stage, _ in _stages(dataset):
        for wrapper in stage._functions():
            yield from wrapper.function.graph.get_operations()


def _stages(dataset: tf.data.Dataset) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Each dataset in the pipeline, with those that come after it."""
    stack: list[tuple[Any, tuple[Any, ...]]] = [(dataset, ())]
    while stack:
        stage, later = stack.pop()
        while isinstance(getattr(stage, "_dataset", None), tf.data.Dataset):
            stage = stage._dataset  # The v1 classes wrap the v2 ones.
        yield stage, later
        stack += [(source, (stage, *later)) for source in stage._inputs()]
