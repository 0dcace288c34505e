"""Puts a built graph's variables on parameter servers. Other ops run where the session does."""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf

from monitrain._tf.cluster import set_device
from monitrain.cluster.layout import Task

_TABLES = ("MutableHashTableV2", "MutableHashTableOfTensorsV2", "MutableDenseHashTableV2")


@contextlib.contextmanager
def placed(graph: tf.Graph, servers: Sequence[Task]) -> Iterator[None]:
    """Give each variable, with its optimiser slots, to the server that holds least so far."""
    sizes = {v.op: v.shape.num_elements() or 1 for v in graph.get_collection("variables")}
    sizes |= {op: 1 for op in graph.get_operations() if op.type in _TABLES}
    groups: dict[tf.Operation, list[tf.Operation]] = {}
    for op in sizes:
        groups.setdefault(_leader(op), []).append(op)
    loads = dict.fromkeys(servers, 0)
    for ops in groups.values():
        if not any(tf.DeviceSpec.from_string(op.device).job for op in ops):
            server = min(loads, key=loads.__getitem__)
            loads[server] += sum(map(sizes.__getitem__, ops))
            for op in ops:
                set_device(op, server.device + op.device)
    try:
        yield
    finally:  # The graph may be the user's own, and is used again on one machine.
        for op in graph.get_operations():
            if (spec := tf.DeviceSpec.from_string(op.device)).job:
                set_device(op, spec.replace(job=None, replica=None, task=None).to_string())


def _leader(op: tf.Operation) -> tf.Operation:
    """The op that `op` must be beside, or itself."""
    name = op.colocation_groups()[0].decode().removeprefix("loc:@")
    return op.graph.get_operation_by_name(name)
