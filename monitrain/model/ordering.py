"""Runs Keras's code in a graph with the meaning it has in a `tf.function`."""

import collections
import contextlib
from collections.abc import Iterator

import tensorflow as tf

from monitrain._tf.model import add_control_inputs, as_in_tf_function
from monitrain.graph import PYTHON_OPS, changes_state, inner_nodes

_EFFECTS = PYTHON_OPS - {"PyFuncStateless"} | {"Assert", "CheckNumerics", "PrintV2"}


@contextlib.contextmanager
def program_order() -> Iterator[list[tf.Operation]]:
    """Make the block's ops read and write each variable in the order they were written in.

    Keras assigns to variables and drops the op, which a session would never run. On exit, the
    list holds the last write to each variable, and the assertions, prints and Python calls whose
    results nothing uses. Running those runs all.
    """
    graph = tf.compat.v1.get_default_graph()
    start = len(graph.get_operations())
    final: list[tf.Operation] = []
    with as_in_tf_function():
        yield final
    variables = tf.compat.v1.global_variables() + tf.compat.v1.local_variables()
    initializers = {variable.initializer for variable in variables}
    last_write: dict[str, tf.Operation] = {}
    reads: dict[str, list[tf.Operation]] = collections.defaultdict(list)
    for op in graph.get_operations()[start:]:
        if _is_dropped_effect(op):
            final.append(op)
        handles = {tensor.name for tensor in op.inputs if tensor.dtype == tf.resource}
        if not handles or op in initializers:
            continue
        writes = changes_state(op)
        if not writes and not any(output.consumers() for output in op.outputs):
            continue
        for handle in sorted(handles):
            add_control_inputs(op, [last_write[handle]] if handle in last_write else [])
            if writes:
                add_control_inputs(op, reads.pop(handle, ()))
                last_write[handle] = op
            else:
                reads[handle].append(op)
    final.extend(dict.fromkeys(last_write.values()))


def _is_dropped_effect(op: tf.Operation) -> bool:
    if any(output.consumers() for output in op.outputs) and op.type != "If":
        return False
    return not _EFFECTS.isdisjoint([op.type, *(node.op for node in inner_nodes(op))])
