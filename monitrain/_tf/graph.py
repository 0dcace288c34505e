"""Private parts of graphs and operations."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import auto_control_deps_utils, op_def_registry


@contextlib.contextmanager
def editing(graph: tf.Graph) -> Iterator[None]:
    """Make `graph` the default and open it to new ops; leave it as final as it was."""
    was_final = graph.finalized
    reopen(graph)
    try:
        with graph.as_default():
            yield
    finally:
        graph._finalized = was_final


def reopen(graph: tf.Graph) -> None:
    """Undo `Graph.finalize`."""
    graph._finalized = False


def is_stateful(op: tf.Operation) -> bool:
    return bool(op._is_stateful)


def function_def(graph: tf.Graph, name: str) -> Any:
    """The `FunctionDef` that `graph` holds under `name`, or None."""
    function = graph._get_function(name)
    return None if function is None else function.cached_definition


def op_def(op_type: str) -> Any:
    """The registered `OpDef` of this type, or None for a `Defun`, whose type is its name."""
    return op_def_registry.get(op_type)


def is_registered_read_only(op_type: str) -> bool:
    """Whether TensorFlow has been told that ops of this type leave their resources unchanged."""
    return op_type in auto_control_deps_utils.RESOURCE_READ_OPS


def control_outputs(op: tf.Operation) -> list[tf.Operation]:
    """The ops that have a control dependency on `op`."""
    return op._control_outputs


def config_of(session: tf.compat.v1.Session) -> tf.compat.v1.ConfigProto:
    """A copy of the config that `session` was made with."""
    config = tf.compat.v1.ConfigProto()
    config.MergeFrom(getattr(session, "_config", None) or tf.compat.v1.ConfigProto())
    return config
