"""Private parts of graphs and operations."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf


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
