"""Turns TF2-style `tf.summary` calls, which need a writer, into summaries of the graph."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import summary_ops_v2

logger = logging.getLogger("monitrain")


@contextlib.contextmanager
def collecting_v2_summaries() -> Iterator[None]:
    """Meanwhile, each such call also adds to the default graph's `SUMMARIES`."""
    earlier = {module: module.write for module in (tf.summary, tf.compat.v2.summary)}
    for module in earlier:
        module.write = _write
    try:
        yield
    finally:
        for module, write in earlier.items():
            module.write = write


def _write(tag: Any, tensor: Any, step: Any = None, metadata: Any = None, name: Any = None) -> Any:
    graph = tf.compat.v1.get_default_graph()
    if not (tf.executing_eagerly() or summary_ops_v2._summary_state.is_recording is False):
        if graph.building_function or graph._get_control_flow_context():
            logger.warning("The summary %r is inside a function, cond or loop: not recorded.", tag)
        else:
            tensor = tensor() if callable(tensor) else tensor
            if not isinstance(metadata, bytes):
                metadata = b"" if metadata is None else metadata.SerializeToString()
            summary = tf.raw_ops.TensorSummaryV2(
                tag=tag, tensor=tensor, serialized_summary_metadata=metadata
            )
            graph.add_to_collection(tf.compat.v1.GraphKeys.SUMMARIES, summary)
    return summary_ops_v2.write(tag, tensor, step, metadata, name)
