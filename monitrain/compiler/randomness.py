"""Making a graph's random draws a function of one fed key, so that a resumed run repeats them.

A stateful random op keeps its position inside its kernel, where no checkpoint reaches. Each one
gives way to a stateless twin. Philox does the hashing, so the key only has to differ between
draws and iterations, and a constant tells ops apart.
"""

import dataclasses
import hashlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf import rewiring
from monitrain._tf.seeds import automatically_seeded
from monitrain.compiler.randomness_frames import FrameKeys, first_iteration
from monitrain.compiler.randomness_twins import Stream, has_twin, make_twin
from monitrain.graph import (
    BRANCHES,
    LOOPS,
    PYTHON_OPS,
    Fetch,
    callees,
    functions_under,
    inner_nodes,
    is_call,
    is_random,
    is_random_type,
    op_of,
    open_function,
    plain_variables,
    rename_functions,
    source_line,
    walk,
)

_STATE = ("__monitrain_randomness",)  # Collections under a tuple stay out of saved graphs.
_KEY_WEIGHTS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)
_SHUFFLING_QUEUES = {"RandomShuffleQueue", "RandomShuffleQueueV2"}
_STATEFUL_PYTHON_OPS = PYTHON_OPS - {"PyFuncStateless"}
_SUSPECTS = _STATEFUL_PYTHON_OPS | _SHUFFLING_QUEUES | {"SymbolicGradient"}


@dataclasses.dataclass(frozen=True)
class Keyed:
    """`key` is the int64[2] to feed as [seed, draw number]; `inexact` is what it does not fix."""

    key: tf.Tensor | None
    inexact: list[str]


def key_random_ops(fetches: Sequence[Fetch]) -> Keyed:
    """Key every random op that `fetches` need. While the key is not fed, each run draws afresh.

    Afterwards `graph.as_graph_element`, and so every session, takes a replaced tensor or op to
    mean its replacement. Code that holds one and bypasses that method must pass it through.
    """
    if not fetches:
        return Keyed(None, [])
    graph = fetches[0].graph
    state = graph.get_collection_ref(_STATE)
    with graph.as_default(), graph.control_dependencies(None), graph.name_scope(None):
        for old, new in state[0].replaced.items() if state else ():
            _move_users(old, new)  # Ops may have been built on the old one since.
        needed = _needed_ops(graph, fetches)
        suspects = [
            op for op in needed if op.type in _SUSPECTS or is_random_type(op.type) or is_call(op)
        ]
        inexact = list(dict.fromkeys(note for op in suspects for note in _inexact(op)))
        targets = [op for op in suspects if _can_key(op) and not (state and op is state[0].fresh)]
        if targets:
            if not state:
                state.append(_GraphKey(graph))
            state[0].apply(targets)
    keyed = targets or (state and state[0].key.op in needed)
    return Keyed(state[0].key if keyed else None, inexact)


class _GraphKey:
    """A graph's one key, and the ops that have given way to keyed ones."""

    def __init__(self, graph: tf.Graph) -> None:
        self.replaced: dict[tf.Operation, _Replacement] = {}
        with tf.name_scope("random_key"), tf.device(None):
            # Seeded by hand, so that the user's later ops get the seeds they would have got.
            seeds = {} if graph.seed is None else {"seed": _hash(graph.seed), "seed2": 1}
            low, high = np.int64(0), np.int64(tf.int64.max)
            fresh = tf.raw_ops.RandomUniformInt(shape=[2], minval=low, maxval=high, **seeds)
            self.fresh = fresh.op
            self.key = tf.compat.v1.placeholder_with_default(fresh, [2], name="key")
            self.keys = FrameKeys(tf.reduce_sum(self.key * _KEY_WEIGHTS, keepdims=True))

    def apply(self, ops: Sequence[tf.Operation]) -> None:
        site = _Site(self.key.graph, unseeded=_clashing(self.key.graph, ops))
        aliases = rewiring.aliases(self.key.graph)
        for op in ops:
            new = self.replaced[op] = _replace(op, self.keys, site)
            aliases[op] = new.op
            aliases.update(zip(op.outputs, new.outputs, strict=False))


@dataclasses.dataclass(frozen=True)
class _Replacement:
    op: tf.Operation
    outputs: Sequence[tf.Tensor]


@dataclasses.dataclass(frozen=True)
class _Site:
    """Where an op is: the calls that lead from `root` to its function.

    Attributes:
        unseeded: The names of the ops there that get a stream of their own, whatever their seed.
    """

    root: tf.Graph
    path: tuple[object, ...] = ()
    unseeded: Collection[str] = ()

    def number(self, op: tf.Operation) -> int:
        """Picks the op's stream. Ops that the user gave one seed share it, wherever they are."""
        seeds = op.get_attr("seed"), op.get_attr("seed2")
        if seeds == (0, 0):
            return _hash(self.path, op.name)
        # TensorFlow numbers unseeded ops from 0 in every function.
        return _hash(self.path, seeds) if op.name in self.unseeded else _hash(seeds)


def _clashing(graph: tf.Graph, ops: Sequence[tf.Operation]) -> set[str]:
    """The names of those of `ops` whose automatic seed is one that the user chose for another."""
    unseeded = automatically_seeded(graph)
    nodes = [op.node_def for op in ops]
    chosen = [node for node in nodes if node.name not in unseeded]
    for function in functions_under(graph, nodes, in_step=True):
        inner = automatically_seeded(rewiring.traced_graph(graph, function.signature.name))
        chosen += [node for node in function.node_def if node.name not in inner]
    seeds = {node.attr["seed2"].i for node in chosen if is_random(node)}
    return {n.name for n in nodes if n.name in unseeded and n.attr["seed2"].i in seeds}


def _hash(*values: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(values).encode()).digest()[:8]) >> 1


def _needed_ops(graph: tf.Graph, fetches: Sequence[Fetch]) -> dict[tf.Operation, Any]:
    """What `fetches` need, short of initial values, which `initialized_value` also leads to."""
    variables = plain_variables(graph)
    initializers = {v.initializer for v in variables if isinstance(v.initializer, tf.Operation)}
    initial = {op.inputs[1] for op in initializers if len(op.inputs) > 1}

    def edges(op: tf.Operation) -> list[tf.Operation]:
        initialises = op in initializers or op.type == "Switch" or op.type in BRANCHES
        inputs = [t.op for t in op.inputs if not (initialises and t in initial)]
        return inputs + op.control_inputs

    return walk((op_of(graph.as_graph_element(f)) for f in fetches), edges)


def _can_key(op: tf.Operation) -> bool:
    if is_random_type(op.type):
        return has_twin(op.node_def)
    return any(map(has_twin, inner_nodes(op, in_step=True)))


def _inexact(op: tf.Operation) -> Iterator[str]:
    functions = functions_under(op.graph, [op.node_def], in_step=True)
    inner = [(f.signature.name, node) for f in functions for node in f.node_def]
    for function, node in [(None, op.node_def), *inner]:
        if node.op in _STATEFUL_PYTHON_OPS:
            reason = "runs Python code, whose state and random numbers are not saved"
        elif _is_out_of_reach(op.graph, node):
            reason = "draws random numbers from a state that cannot be saved"
        else:
            continue
        line = source_line(rewiring.traced_op(op.graph, function, node.name) or op)
        yield f"{node.name} ({node.op}{f' at {line}' if line else ''}) {reason}."


def _is_out_of_reach(graph: tf.Graph, node: Any) -> bool:
    if node.op == "SymbolicGradient":  # A `Defun`'s gradient runs the function again.
        return any(is_random(n) for f in functions_under(graph, [node]) for n in f.node_def)
    return node.op in _SHUFFLING_QUEUES or (is_random(node) and not has_twin(node))


def _replace(op: tf.Operation, keys: FrameKeys, site: _Site) -> _Replacement:
    """Build the keyed form of a random op, or of a call that holds some, and switch over to it."""
    key = keys.beside(op)
    # Constants join a v1 loop's frame through a control edge.
    after = op.control_inputs + ([] if key is keys.outermost else [key.op])
    with (
        rewiring.unchecked([*(tensor.op for tensor in op.inputs), *after]),
        tf.name_scope(f"{op.name}/keyed/"),
        tf.device(op.device),
        op.graph.control_dependencies(after),
    ):
        if is_random_type(op.type):
            outputs = make_twin(op, Stream(key, site.number(op)))
            new = _Replacement(outputs[0].op, outputs)
        else:
            call = _keyed_call(op, key, site)
            new = _Replacement(call, call.outputs)
    rewiring.take_place(op, new.outputs)
    _move_users(op, new)
    return new


def _move_users(old: tf.Operation, new: _Replacement) -> None:
    for before, after in zip(old.outputs, new.outputs, strict=False):
        rewiring.move_consumers(before, after)
    rewiring.move_waiters(old, new.op)


def _keyed_call(op: tf.Operation, key: tf.Tensor, site: _Site) -> tf.Operation:
    """A call like `op` that passes the key as a last argument, or as a last loop variable."""
    node = op.node_def
    is_loop = op.type in LOOPS
    names = {
        # A loop's functions come in the order body, cond.
        name: _keyed_function(op, name, index, site, advance=is_loop and index == 0)
        for index, name in enumerate(callees(node))
    }
    rename_functions(node, names)
    node.name = op.type
    node.attr.pop("_output_shapes", None)
    if is_loop:
        key = first_iteration(key)
        node.attr["T"].list.type.append(tf.int64.as_datatype_enum)
        if node.attr["output_shapes"].list.shape:
            node.attr["output_shapes"].list.shape.append(key.shape.as_proto())
    elif "Tin" in node.attr:
        node.attr["Tin"].list.type.append(tf.int64.as_datatype_enum)
    return rewiring.add_node(op.graph, node, [*op.inputs, key])


def _keyed_function(call: tf.Operation, name: str, index: int, site: _Site, advance: bool) -> str:
    """Copy a function for this one call, keyed on a new last argument. Returns the copy's name."""
    unseeded = automatically_seeded(rewiring.traced_graph(site.root, name))
    site = _Site(site.root, (*site.path, call.name, index), unseeded)
    body = open_function(call.graph, name)
    with body.as_default():
        targets = [op for op in body.get_operations() if _can_key(op)]
        key = tf.compat.v1.placeholder(tf.int64, [1], name="random_key")
        body.inputs.append(key)
        keys = FrameKeys(key)
        for op in targets:
            new = _replace(op, keys, site)
            body.outputs = [new.outputs[t.value_index] if t.op is op else t for t in body.outputs]
            body.control_outputs = [new.op if c is op else c for c in body.control_outputs]
        if advance:
            body.outputs.append(key + 1)
    return rewiring.close_function(call.graph, body, without=targets)
