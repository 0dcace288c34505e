"""Sizes that may be known only when the graph runs. Those known sooner stay plain integers."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

Size: TypeAlias = Any  # An int, or a scalar int32 tensor.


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
