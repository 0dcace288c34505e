"""Sizes that may be known only when the graph runs. Those known sooner stay plain integers."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from monitrain.compiler.step import Shapes

Size: TypeAlias = Any  # An int, or a scalar int32 tensor.

_MAKE_MORE_ROWS = {"CropAndResize", "GatherNd", "SpaceToBatchND", "Tile", "Transpose", "Where"}


def known_sizes(tensor: tf.Tensor, rank: int) -> list[Any]:
    """Integers and None. Indexing a shape gives `Dimension`s if TensorFlow 1's behaviour is on."""
    return tensor.shape.with_rank(rank).as_list()


def batch_size(tensor: tf.Tensor, shapes: Shapes) -> int | None:
    """The first size of `tensor`, if it is static or can be followed back to a feed.

    Unlike `costs.sizes`, it does not guess. That matters where a form suits only small inputs.
    """
    factor = 1.0
    while tensor.shape.rank:
        if (rows := shapes.get(tensor, tensor.shape.as_list())[0]) is not None:
            return round(rows * factor)
        op = tensor.op
        sources = [t for t in op.inputs if t.shape.rank and t.shape.as_list()[0] is None]
        if not sources or op.type in _MAKE_MORE_ROWS:
            break
        if op.type == "Reshape":
            before, after = (t.shape[1:].num_elements() for t in (sources[0], tensor))
            if not before or not after:
                break
            factor *= before / after
        tensor = sources[0]
    return None


def shape_of(tensor: tf.Tensor) -> list[Size]:
    """The sizes of a tensor of known rank."""
    known = tensor.shape.as_list()
    return known if None not in known else completed(known, tf.shape(tensor))


def completed(known: Sequence[int | None], shape: tf.Tensor) -> list[Size]:
    """The sizes in `known`, with each None read from `shape`."""
    return [shape[axis] if size is None else size for axis, size in enumerate(known)]


def static(size: Size) -> int | None:
    return size if isinstance(size, int) else None


def at_least_zero(size: Size) -> Size:
    return max(size, 0) if isinstance(size, int) else tf.maximum(size, 0)


def ceil_div(size: Size, by: int) -> Size:
    return (size + by - 1) // by


def padded(tensor: tf.Tensor, padding: Sequence[Sequence[Size]]) -> tf.Tensor:
    """`tf.pad`, but no op at all where there is nothing to add."""
    if all(static(size) == 0 for pair in padding for size in pair):
        return tensor
    return tf.pad(tensor, padding)
