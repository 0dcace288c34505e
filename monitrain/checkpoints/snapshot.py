"""Copying a large model out of its session, so that it can be written while training goes on."""

from typing import Any

import tensorflow as tf

from monitrain.checkpoints.contents import Item

_WORTH_A_SNAPSHOT = 2**24  # Bytes. Less than this is written faster than a second graph is built.
_WORTH_AN_OP = 2**18


def _size(item: Item) -> int:
    return (item.tensor.shape.num_elements() or 0) * item.dtype.size


def is_worthwhile(items: list[Item]) -> bool:
    """Whether the tensors are large, and all of a kind that NumPy can hold."""
    opaque = any(item.dtype == tf.variant or item.dtype.is_quantized for item in items)
    return not opaque and sum(map(_size, items)) >= _WORTH_A_SNAPSHOT


class Snapshotter:
    """Takes values from the training session and writes them with a session of its own."""

    def __init__(self, items: list[Item]) -> None:
        self.items = items
        # A copy made by TensorFlow passes to NumPy and back with no further copy.
        with tf.name_scope("snapshot"), tf.device("/device:CPU:0"):
            self._copies = [
                tf.raw_ops.Snapshot(input=item.tensor)
                if _size(item) >= _WORTH_AN_OP and item.dtype.is_floating
                else item.tensor
                for item in items
            ]
        self._graph = tf.Graph()
        self._inputs: list[tf.Tensor] = []

    def take(self, session: Any) -> list[Any]:
        return session.run(self._copies)

    def write(self, prefix: str, values: list[Any]) -> None:
        if not self._inputs:
            self._build()
        # The caller's thread does the work, leaving TensorFlow's pools to the training.
        config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=-1, device_count={"GPU": 0})
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        with tf.compat.v1.Session(graph=self._graph, config=config) as session:
            session.run("save", dict(zip(self._inputs, [prefix, *values], strict=True)))

    def _build(self) -> None:
        with self._graph.as_default():
            dtypes = [tf.string, *(item.dtype for item in self.items)]
            self._inputs = [tf.compat.v1.placeholder(dtype) for dtype in dtypes]
            tf.raw_ops.SaveV2(
                prefix=self._inputs[0],
                tensor_names=[item.name for item in self.items],
                shape_and_slices=[item.part for item in self.items],
                tensors=self._inputs[1:],
                name="save",
            )
