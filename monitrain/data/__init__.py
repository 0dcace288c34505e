"""Batches from arrays, iterables and `tf.data`, with a position that can be saved and restored."""

from monitrain.data.batches import batch_length
from monitrain.data.graph_iterators import GraphIterators
from monitrain.data.opening import kept, open_source
from monitrain.data.source import RanOut, Source

__all__ = [
    "GraphIterators",
    "RanOut",
    "Source",
    "batch_length",
    "kept",
    "open_source",
]
