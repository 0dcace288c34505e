"""The functions that ops call: branches, loop bodies, `tf.function`s and `tf.data`'s maps."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from monitrain._tf import rewiring
from monitrain._tf.graph import function_def, op_def
from monitrain.graph.ops import CALLS, is_input, is_random, is_random_type, takes_functions


def is_call(op: tf.Operation) -> bool:
    """Whether `op` runs functions as part of the step, which those of `tf.data` are not."""
    return op.type in CALLS or (takes_functions(op.type) and op_def(op.type) is None)


def called_functions(node: Any) -> list[str]:
    """The names of the functions that a `NodeDef` uses. A loop's come as body, then condition."""
    if not takes_functions(node.op):
        return []
    return [function.name for function in _function_attrs(node)] if op_def(node.op) else [node.op]


def callees(node: Any) -> list[str]:
    """Those of a `NodeDef`'s functions that it runs as part of the step."""
    return called_functions(node) if node.op in CALLS or op_def(node.op) is None else []


def rename_functions(node: Any, names: Mapping[str, str]) -> None:
    """Make a `NodeDef` use other functions. `names` maps old names to new ones."""
    node.op = names.get(node.op, node.op)
    for function in _function_attrs(node):
        function.name = names.get(function.name, function.name)


def _function_attrs(node: Any) -> list[Any]:
    attrs = (node.attr[name] for name in sorted(node.attr))
    return [f for attr in attrs for f in (attr.func, *attr.list.func) if f.name]


def functions_under(graph: tf.Graph, nodes: Iterable[Any], *, in_step: bool = False) -> list[Any]:
    """The `FunctionDef`s that `NodeDef`s use, at any depth, each once.

    With `in_step`, only those that run as part of the step, and not those of `tf.data`.
    """
    uses = callees if in_step else called_functions
    pending = [name for node in nodes for name in uses(node)]
    found = {}
    for name in pending:
        if name not in found and (definition := function_def(graph, name)) is not None:
            found[name] = definition
            pending += [other for node in definition.node_def for other in uses(node)]
    return list(found.values())


def inner_nodes(op: tf.Operation, *, in_step: bool = False) -> Iterator[Any]:
    """The `NodeDef`s inside the functions that `op` uses, at any depth."""
    if takes_functions(op.type):
        for function in functions_under(op.graph, [op.node_def], in_step=in_step):
            yield from function.node_def


def open_function(graph: tf.Graph, name: str) -> Any:
    """A copy to edit of one of `graph`'s functions: a graph with `inputs` and `outputs`."""
    used = functions_under(graph, function_def(graph, name).node_def)
    return rewiring.function_as_graph(graph, name, [function.signature.name for function in used])


def op_types(ops: Iterable[tf.Operation]) -> list[str]:
    """The type of each of `ops`, and of each op inside the functions that they use."""
    return [kind for op in ops for kind in (op.type, *(node.op for node in inner_nodes(op)))]


def node_name(reference: str) -> str:
    """The node or argument that an input of a `NodeDef` names, as in `^a` or `a:output:0`."""
    return reference.removeprefix("^").partition(":")[0]


def draws(op: tf.Operation) -> bool:
    """Whether `op`, or a function that it runs, advances a generator held in a kernel."""
    if is_random_type(op.type):
        return is_random(op.node_def)
    return any(map(is_random, inner_nodes(op, in_step=True)))


def reads_input(op: tf.Operation) -> bool:
    """Whether `op`, or a function that it runs, uses up input."""
    return is_input(op.type) or any(is_input(node.op) for node in inner_nodes(op, in_step=True))
