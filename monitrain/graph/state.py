"""Which state ops read and write: variables, tables, iterators, queues and other resources.

A piece of state is known by the op that makes its handle, such as `variable.op`. A staging area
has no handle, and is known by the first op that uses it.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from monitrain._tf.graph import function_def, op_def
from monitrain.graph.functions import called_functions, inner_nodes, node_name
from monitrain.graph.ops import (
    BRANCHES,
    CALLS,
    CARRIERS,
    ITERATORS,
    LOOPS,
    changes_resource,
    changes_staging_area,
    is_handle,
    is_handle_argument,
    is_staging,
    is_table,
    is_write,
    lasts_one_run,
    takes_functions,
)
from monitrain.graph.walks import consumers, upstream, walk

_BY_POSITION = LOOPS | {"IdentityN"}  # Output i of these is input i.
_written_arguments: weakref.WeakKeyDictionary[tf.Graph, dict[str, set[int]]]
_written_arguments = weakref.WeakKeyDictionary()


def changes_state(op: tf.Operation) -> bool:
    """Whether `op`, or a function that it runs, changes a variable or a table."""
    return any(map(_changes, (op.type, *(node.op for node in inner_nodes(op, in_step=True)))))


def state_read(ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    """All the state that `ops` use. What they write is part of it, as an update reads too."""
    ops = list(ops)
    found = state_behind(t for op in ops for t in (*op.inputs, *op.outputs) if is_handle(t))
    captured = (t for op in _pipelines(found) for t in op.inputs if is_handle(t))
    return found | state_behind(captured) | _staging_areas(ops, is_staging)


def state_written(ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    """The state that `ops` may change. Taking a batch changes its iterator or queue."""
    ops = list(ops)
    found = state_behind(handle for op in ops for handle in written_handles(op))
    maps = (op for op in _pipelines(found) if any(_changes(n.op) for n in inner_nodes(op)))
    captured = (t for op in maps for t in op.inputs if is_handle(t))
    return found | state_behind(captured) | _staging_areas(ops, changes_staging_area)


def written_variables(ops: Iterable[tf.Operation]) -> list[tf.Variable]:
    """The global and local variables that `ops` may change."""
    written = state_written(ops)
    variables = all_variables(next(iter(written)).graph) if written else []
    return [variable for variable in variables if not written.isdisjoint(variable_ops(variable))]


def all_variables(graph: tf.Graph) -> list[tf.Variable]:
    """The global variables of `graph`, then the local ones."""
    keys = tf.compat.v1.GraphKeys
    return graph.get_collection(keys.GLOBAL_VARIABLES) + graph.get_collection(keys.LOCAL_VARIABLES)


def plain_variables(graph: tf.Graph) -> list[tf.Variable]:
    """`all_variables`, with each mirrored one taken apart, so that every one has a real op."""
    return [part for variable in all_variables(graph) for part in variable_parts(variable)]


def variable_ops(variable: tf.Variable) -> list[tf.Operation]:
    """The op of `variable`, or one for each device if a distribution strategy mirrors it."""
    return [part.op for part in variable_parts(variable)]


def variable_parts(variable: tf.Variable) -> Sequence[tf.Variable]:
    """The copies of a mirrored variable, which has no `op` or `initializer` of its own."""
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else [variable]


def writers(variable: tf.Variable) -> list[tf.Operation]:
    """The ops that may change `variable`, its initialiser and restore ops among them."""
    return list(dict.fromkeys(op for part in variable_ops(variable) for op in writers_of(part)))


def writers_of(state: tf.Operation) -> list[tf.Operation]:
    """The ops that may change one piece of state."""

    def users(op: tf.Operation) -> list[tf.Operation]:
        handles = (t for t in op.outputs if is_handle(t) and state in state_behind([t]))
        return [user for handle in handles for user in handle.consumers()]

    return [op for op in walk([state], users) if state in state_written([op])]


def written_handles(op: tf.Operation) -> list[tf.Tensor]:
    """The inputs of `op` through which it changes state, itself or in a function that it runs."""
    if not (changes_resource(op.type) or takes_functions(op.type)):
        return []
    inputs = (op.inputs[position] for position in _written_positions(op.graph, op.node_def))
    return list(filter(is_handle, inputs))


def state_behind(handles: Iterable[tf.Tensor]) -> set[tf.Operation]:
    """The state that `handles` may stand for, past the conds, loops and calls that pass them on."""
    pending, seen, found = list(handles), set(), set()
    for handle in pending:
        if id(handle) in seen:
            continue
        seen.add(id(handle))
        op = handle.op
        if op.type in _BY_POSITION:
            pending.append(op.inputs[handle.value_index])
        elif passed := written_handles(op) if is_write(op.type) else _handle_inputs(op):
            pending += passed  # An assignment to a reference returns that reference.
        elif not lasts_one_run(op.type):
            found.add(op)
    return found


def _changes(op_type: str) -> bool:
    return is_write(op_type) or (changes_resource(op_type) and is_table(op_type))


def _pipelines(state: Iterable[tf.Operation]) -> Iterable[tf.Operation]:
    """The ops that make the datasets of the iterators among `state`."""
    users = (user for op in state if op.type in ITERATORS for user in consumers(op))
    return upstream(user.inputs[0] for user in users if user.type == "MakeIterator")


def _staging_areas(ops: Iterable[tf.Operation], uses: Callable[[str], bool]) -> set[tf.Operation]:
    """The areas of those of `ops`, and of the ops in their functions, whose type `uses` accepts."""

    def names(op: tf.Operation, accepts: Callable[[str], bool]) -> set[bytes]:
        nodes = [op.node_def] if is_staging(op.type) else inner_nodes(op, in_step=True)
        return {node.attr["shared_name"].s for node in nodes if accepts(node.op)}

    used = {name: op.graph for op in ops for name in names(op, uses)}
    return {
        next(op for op in graph.get_operations() if name in names(op, is_staging))
        for name, graph in used.items()
    }


def _handle_inputs(op: tf.Operation) -> list[tf.Tensor]:
    inputs = op.inputs[:1] if op.type.endswith("Switch") else op.inputs
    passes_on = op.type in CARRIERS or takes_functions(op.type)
    return list(filter(is_handle, inputs)) if passes_on else []


def _written_positions(graph: tf.Graph, node: Any) -> list[int]:
    """Which inputs of a `NodeDef` are handles that it writes through."""
    if changes_resource(node.op):
        arguments = _argument_of_each_input(node)
        return [position for position, arg in enumerate(arguments) if is_handle_argument(arg)]
    if node.op not in CALLS and op_def(node.op) is not None:
        return []
    skipped = node.op in BRANCHES  # A branch is not given the condition.
    written = (_written_by_function(graph, name) for name in called_functions(node))
    return sorted({position + skipped for positions in written for position in positions})


def _argument_of_each_input(node: Any) -> Iterator[Any]:
    for argument in op_def(node.op).input_arg:
        count = 1
        if argument.number_attr:
            count = node.attr[argument.number_attr].i
        elif argument.type_list_attr:
            count = len(node.attr[argument.type_list_attr].list.type)
        yield from [argument] * count


def _written_by_function(graph: tf.Graph, name: str) -> set[int]:
    """The positions of the arguments that a function writes through."""
    known = _written_arguments.setdefault(graph, {})
    if name not in known:
        known[name] = set()  # Ends the recursion, if the function calls itself.
        if (function := function_def(graph, name)) is not None:
            nodes = function.node_def
            written = [node.input[i] for node in nodes for i in _written_positions(graph, node)]
            known[name] = _arguments_behind(function, written)
    return known[name]


def _arguments_behind(function: Any, references: Sequence[str]) -> set[int]:
    """The positions of the handle arguments that these tensors of a `FunctionDef` may be."""
    nodes = {node.name: node for node in function.node_def}
    pending, seen = list(references), set()
    for reference in pending:
        if reference in seen or reference.startswith("^"):
            continue
        seen.add(reference)
        node = nodes.get(node_name(reference))
        if node is not None and node.op in _BY_POSITION:
            pending.append(node.input[int(reference.rpartition(":")[2])])
        elif node is not None and (node.op in CARRIERS or takes_functions(node.op)):
            pending += node.input
    arguments = enumerate(function.signature.input_arg)
    return {
        i for i, argument in arguments if argument.name in seen and is_handle_argument(argument)
    }
