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
    repeated: bool  # Whether the dataset itself makes several passes over it.


def shuffles(dataset: tf.data.Dataset) -> Iterator[Shuffle]:
    stack = [(dataset, False, False)]
    while stack:
        dataset, cached, repeated = stack.pop()
        while isinstance(getattr(dataset, "_dataset", None), tf.data.Dataset):
            dataset = dataset._dataset  # The v1 classes wrap the v2 ones.
        if isinstance(dataset, shuffle_op._ShuffleDataset):
            reshuffles = dataset._reshuffle_each_iteration is not False and not cached
            yield Shuffle((dataset._seed, dataset._seed2), reshuffles, repeated)
        cached = cached or isinstance(dataset, cache_op.CacheDataset)
        repeated = repeated or isinstance(dataset, repeat_op._RepeatDataset)
        stack += [(source, cached, repeated) for source in dataset._inputs()]
