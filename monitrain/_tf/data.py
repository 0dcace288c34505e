"""Private parts of `tf.data`: eager execution on demand, and what a dataset is made of."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops import cache_op, repeat_op, shuffle_op, structured_function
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


class Stage(NamedTuple):
    op_type: str
    inputs: int
    settings: dict[str, Any]


class Function(NamedTuple):
    graph: tf.Graph
    definition: Any


# What a stage holds beside its settings: other stages, its own handle, and what follows from these.
_NOT_SETTINGS = {
    *("_variant_tensor_attr", "_graph_attr", "_options_attr", "_name", "_monitrain"),
    *("_structure", "_element_spec", "_state_structure", "_output_classes", "_transformation_name"),
}


def settings(dataset: tf.data.Dataset) -> list[Stage]:
    """What each stage of an eager dataset was made from."""

    def plain(value: Any) -> Any:
        if isinstance(value, structured_function.StructuredFunctionWrapper):
            function = value.function
            return Function(function.graph, function.function_def)
        if isinstance(value, tf.data.Dataset):
            return None if id(value) in inputs else settings(value)
        if isinstance(value, tf.data.Options):
            return value._to_proto().SerializeToString(deterministic=True)
        if isinstance(value, tf.TensorShape):
            return str(value)
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        return list(map(plain, value)) if isinstance(value, list | tuple) else value

    stages = []
    for stage, _ in _stages(dataset):
        inputs = list(map(id, stage._inputs()))
        own = {
            key: plain(value)
            for key, value in vars(stage).items()
            if key not in _NOT_SETTINGS and not key.startswith("_self_")
        }
        specs = tf.nest.flatten(stage.element_spec)
        if "_tensors" in own and not any(isinstance(each, tf.data.DatasetSpec) for each in specs):
            with eagerly():  # Sparse and ragged values are held as variants.
                own["_tensors"] = [
                    tf.io.serialize_tensor(tensor) if tensor.dtype == tf.variant else tensor
                    for tensor in own["_tensors"]
                ]
        stages.append(Stage(type(stage).__name__.lstrip("_"), len(inputs), own))
    return stages


def _stages(dataset: tf.data.Dataset) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Each dataset in the pipeline, with those that come after it."""
    stack: list[tuple[Any, tuple[Any, ...]]] = [(dataset, ())]
    while stack:
        stage, later = stack.pop()
        while isinstance(getattr(stage, "_dataset", None), tf.data.Dataset):
            stage = stage._dataset  # The v1 classes wrap the v2 ones.
        yield stage, later
        stack += [(source, (stage, *later)) for source in stage._inputs()]
