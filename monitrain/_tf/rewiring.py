"""Editing a graph that is already built: its edges, its functions and what its names mean."""

import contextlib
import copy
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import function_def_to_graph, ops
from tensorflow.python.ops import handle_data_util

from monitrain._tf.graph import function_def

_COPY = "__copy"


def copy_name(graph: tf.Graph, original: str) -> str:
    """A name for a copy of a function that none has, in `graph` or in the eager context."""
    while graph._is_function(name := f"{original}{_COPY}{ops.uid()}"):
        pass
    return name


def set_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def add_control_input(op: tf.Operation, before: tf.Operation) -> None:
    op._add_control_input(before)


def set_control_inputs(op: tf.Operation, before: Sequence[tf.Operation]) -> None:
    op._remove_all_control_inputs()
    op._add_control_inputs(before)


def move_consumers(old: tf.Tensor, new: tf.Tensor, keep: Collection[tf.Operation] = ()) -> None:
    """Make whatever reads `old` read `new`, except for the ops in `keep`."""
    for user in dict.fromkeys(old.consumers()):
        for index, tensor in enumerate(user.inputs):
            if tensor is old and user not in keep:
                set_input(user, index, new)


def move_waiters(old: tf.Operation, new: tf.Operation, keep: Collection[tf.Operation] = ()) -> None:
    """Make whatever has a control dependency on `old` wait for `new` instead."""
    for user in [op for op in old._control_outputs if op not in keep]:
        set_control_inputs(user, [*(op for op in user.control_inputs if op is not old), new])


def aliases(graph: tf.Graph) -> dict[Any, Any]:
    """A live mapping of tensors and ops to those that `graph.as_graph_element` gives for them.

    Sessions resolve every feed and fetch with that method, by object or by name.
    """
    if not hasattr(graph, "_monitrain_aliases"):
        mapping = graph._monitrain_aliases = {}
        resolve = graph.as_graph_element

        def as_graph_element(*args: Any, **kwargs: Any) -> Any:
            element = resolve(*args, **kwargs)
            return mapping.get(element, element)

        graph.as_graph_element = as_graph_element
    return graph._monitrain_aliases


@contextlib.contextmanager
def unchecked(inside: Sequence[tf.Operation]) -> Iterator[None]:
    """Let new ops depend on these as they are, even if those sit in a v1 cond or loop."""
    inside = list(dict.fromkeys(inside))
    contexts = [op._get_control_flow_context() for op in inside]
    for op in inside:
        op._set_control_flow_context(None)
    try:
        yield
    finally:
        for op, context in zip(inside, contexts, strict=True):
            op._set_control_flow_context(context)


def take_place(old: tf.Operation, outputs: Sequence[tf.Tensor]) -> None:
    """Give `outputs` what Python knows of `old`'s: shapes, handle data, v1 control flow."""
    for before, after in zip(old.outputs, outputs, strict=False):
        copy_shape(before, after)
        after.op._set_control_flow_context(old._get_control_flow_context())


def copy_shape(old: tf.Tensor, new: tf.Tensor) -> None:
    """Give `new` the static shape of `old` and, for a handle, that of the value behind it."""
    new.set_shape(old.shape)
    handle_data_util.copy_handle_data(old, new)


def add_node(graph: tf.Graph, node: Any, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """Add an op like the `NodeDef`, under a name of its own."""
    with graph.device(node.device):
        return graph._create_op_internal(node.op, inputs, name=node.name, attrs=dict(node.attr))


def function_as_graph(graph: tf.Graph, name: str, used: Sequence[str]) -> Any:
    """A copy of one of `graph`'s functions as a graph, which also holds the functions `used`."""
    definition = copy.deepcopy(function_def(graph, name))
    with graph.as_default():
        body = function_def_to_graph.function_def_to_graph(definition, propagate_device_spec=True)
    for other in used:
        if not body._is_function(other):
            body._add_function(graph._get_function(other))
    return body


def define(graph: tf.Graph, body: Any, without: Collection[tf.Operation] = ()) -> Any:
    """The `FunctionDef` of `body`, an opened function, under a new name, less some dead ops."""
    attrs = dict(function_def(graph, body.name).attr)
    attrs.pop("_input_shapes", None)
    function = atomic_function.from_func_graph(copy_name(graph, body.name), body, attrs)
    definition = copy.deepcopy(function.definition)
    dead = {op.name for op in without}
    nodes = [node for node in definition.node_def if node.name not in dead]
    del definition.node_def[:]
    definition.node_def.extend(nodes)
    return definition


def close_function(graph: tf.Graph, body: Any, without: Collection[tf.Operation]) -> str:
    """Add an edited `body` to `graph` as a new function, and return its name."""
    definition = define(graph, body, without)
    for function in body._functions.values():
        graph._add_function(function)
    add_functions(graph, [definition])
    return definition.signature.name


def add_functions(graph: tf.Graph, definitions: Sequence[Any]) -> None:
    """Add `FunctionDef`s to `graph`."""
    with graph.as_default():
        # With no versions, the import would drop the whole graph to version 0.
        versions, library = graph.graph_def_versions, {"function": definitions}
        tf.import_graph_def(tf.compat.v1.GraphDef(versions=versions, library=library), name="")


def traced_graph(graph: tf.Graph, name: str) -> Any:
    """The graph in which Python built a function or its original, if there still is one."""
    function = graph._get_function(name.partition(_COPY)[0])
    return getattr(function, "_cached_graph", None)


def traced_op(graph: tf.Graph, function: str | None, name: str) -> tf.Operation | None:
    """An op of `graph`, or of one of its functions, in the form that knows its source line."""
    return find_op(graph if function is None else traced_graph(graph, function), name)


def find_op(graph: tf.Graph | None, name: str) -> tf.Operation | None:
    try:
        return None if graph is None else graph.get_operation_by_name(name)
    except KeyError:
        return None


def forward_graphs(graph: tf.Graph) -> list[tf.Graph]:
    """Where the ops may be whose gradients `graph` holds, the likeliest first."""
    forward = [graph._forward_graph] if hasattr(graph, "_forward_graph") else []
    captured = getattr(graph, "external_captures", ())
    return [*forward, graph, *(t.graph for t in captured if tf.is_symbolic_tensor(t))]
