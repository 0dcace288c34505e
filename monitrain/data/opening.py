"""Tell which kind of data the user gave."""

import reprlib
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from monitrain.data.arrays import ArraySource
from monitrain.data.batches import is_batch, is_mapping
from monitrain.data.datasets import DatasetSource
from monitrain.data.graph_source import GraphSource
from monitrain.data.iterables import IterableSource, is_indexed, snapshot
from monitrain.data.source import ReadOptions, Source
from monitrain.errors import UsageError

_MOST_KEPT_BATCHES, _MOST_KEPT_BYTES = 100_000, 2 << 30


def kept(batches: Iterator[Any]) -> list[Any]:
    """Copies of an iterator's batches, for reading many times. It may reuse its arrays."""
    copies, size = [], 0
    for batch in batches:
        copies.append(snapshot(batch))
        parts = batch.values() if isinstance(batch, dict) else batch
        size += sum(getattr(part, "nbytes", 0) for part in parts) if is_batch(batch) else 0
        if len(copies) > _MOST_KEPT_BATCHES or size > _MOST_KEPT_BYTES:
            raise UsageError(
                f"The evaluation data is an iterator of over {_MOST_KEPT_BATCHES:,} batches or "
                f"{_MOST_KEPT_BYTES >> 30} GiB, too much to keep for each evaluation. If it has no "
                "end, give it one with itertools.islice; if it is large, pass a function that "
                "returns it."
            )
    return copies


def open_source(
    data: Any,
    *,
    batch_size: int,
    shuffle: bool = False,
    seed: int = 0,
    epochs: int | None = 1,
    shard: tuple[int, int] = (0, 1),
    role: str = "training data",
    session_config: tf.compat.v1.ConfigProto | None = None,
) -> Source:
    """Read `data` in batches.

    Args:
        data: A mapping of arrays, an iterable of batches, a function that returns such an
            iterable for each epoch, a `tf.data.Dataset`, or None if the graph reads its own.
        batch_size: Examples in a batch of arrays. Other data comes in batches already.
        shuffle: Whether arrays get a new order, from `seed`, for each epoch.
        epochs: How many passes to make; None repeats for ever.
        shard: `(index, count)`: take one of `count` disjoint shares with equally many batches.
        role: What messages call the data.
        session_config: For the session that reads a `Dataset` which was made in a graph.
    """
    options = ReadOptions(
        epochs=epochs, worker=shard[0], workers=shard[1], role=role, session_config=session_config
    )
    if data is None:
        return GraphSource(options)
    if isinstance(data, tf.data.Dataset):
        return DatasetSource(data, options)
    if is_mapping(data):
        return ArraySource(data, options, batch_size=batch_size, seed=seed if shuffle else None)

    by_name = 'Give the arrays the names of the model\'s inputs, as in {"x": images, "y": labels}.'
    if hasattr(data, "shape"):
        raise UsageError(f"The {role} is a bare array of shape {data.shape}. {by_name}")
    if isinstance(data, list | tuple) and data and not is_batch(data[0]):
        raise UsageError(
            f"The {role} is a {type(data).__name__} that starts with a {type(data[0]).__name__}, "
            f"not with a batch (a mapping or a tuple of arrays). {by_name}"
        )
    readable = isinstance(data, Iterable) or is_indexed(data) or callable(data)
    if not readable or isinstance(data, str | bytes):
        raise UsageError(
            f"The {role} is {reprlib.repr(data)}. It must be a mapping of arrays, an iterable of "
            "batches, a function that returns such an iterable, or a tf.data.Dataset."
        )
    return IterableSource(data, options)
