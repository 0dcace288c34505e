"""Batches from arrays, iterables and `tf.data`, with a position that can be saved and restored."""

from monitrain.data.batches import batch_length
from monitrain.data.graph_input import GraphInput, input_ops
from monitrain.data.opening import kept, open_source
from monitrain.data.source import Source

__all__ = ["GraphInput", "Source", "batch_length", "input_ops", "kept", "open_source"]
