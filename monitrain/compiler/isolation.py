"""Evaluating in a live session without moving training's random streams on.

A session keeps one kernel for each stateful op and shares it between runs. Evaluating through
`dropout(rate=placeholder)` would therefore use up numbers that training was going to draw.
"""

from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from monitrain._tf import rewiring
from monitrain._tf.graph import function_def
from monitrain.compiler.randomness_frames import Frames
from monitrain.compiler.randomness_scan import draws
from monitrain.graph import Fetch, upstream, walk


def isolate(fetches: Sequence[Fetch], feeds: Sequence[tf.Tensor]) -> list[Fetch]:
    """`fetches`, with a copy in place of each one that depends on a stateful random op.

    Copies have random kernels of their own, and share variables, tables and `feeds`.
    """
    if not fetches:
        return []
    graph = fetches[0].graph
    fed = {graph.as_graph_element(tensor) for tensor in feeds}
    resolved = [graph.as_graph_element(fetch) for fetch in fetches]
    affected = _affected(upstream(resolved, fed), fed)
    if not affected:
        return list(fetches)
    copies = copy_ops(graph, affected, fed)
    return [copies.get(now, fetch) for now, fetch in zip(resolved, fetches, strict=True)]


def _affected(needed: Collection[tf.Operation], fed: set[tf.Tensor]) -> list[tf.Operation]:
    """The random ops and all that follows them. A v1 loop is taken whole, or not at all."""
    sources = [op for op in needed if draws(op)]
    if not sources:
        return []
    users: dict[tf.Operation, list[tf.Operation]] = {op: [] for op in needed}
    frames: dict[bytes, list[tf.Operation]] = {}
    for op in needed:
        for before in [t.op for t in op.inputs if t not in fed] + op.control_inputs:
            users.get(before, []).append(op)
        if op.type in ("Enter", "RefEnter"):
            frames.setdefault(op.get_attr("frame_name"), []).append(op)
    finder = Frames()

    def edges(op: tf.Operation) -> list[tf.Operation]:
        enter = finder.enter_of(op)
        return users[op] + (frames.pop(enter.get_attr("frame_name"), []) if enter else [])

    return list(walk(sources, edges))


def copy_ops(graph: tf.Graph, ops: list[tf.Operation], fed: set[tf.Tensor]) -> dict[Any, Any]:
    """Copy `ops`, and map them and their outputs to the copies."""
    scope = graph.unique_name("isolated")
    names = {op.name for op in ops}
    copied = tf.compat.v1.GraphDef(versions=graph.graph_def_versions)
    shared: dict[str, tf.Tensor] = {}
    waits = []
    for op in ops:
        node = copied.node.add()
        node.CopyFrom(op.node_def)
        node.attr.pop("_class", None)
        del node.input[:]
        for tensor in op.inputs:
            if tensor in fed or tensor.op.name not in names:
                name = f"{scope}_input_{len(shared)}"
                shared[name] = tensor
                node.input.append(name)
            else:
                node.input.append(tensor.name)
        node.input.extend(f"^{other.name}" for other in op.control_inputs if other.name in names)
        waits += [(op, other) for other in op.control_inputs if other.name not in names]
        if "frame_name" in node.attr:
            node.attr["frame_name"].s += f"/{scope}".encode()
        if rewiring.is_call(op):
            _copy_callees(graph, node, copied.library, {})
    for name, tensor in shared.items():
        stand_in = copied.node.add(name=name, op="Placeholder")
        stand_in.attr["dtype"].type = tensor.dtype.base_dtype.as_datatype_enum
    with (
        graph.as_default(),
        graph.control_dependencies(None),
        graph.name_scope(None),
        rewiring.unchecked([tensor.op for tensor in shared.values()]),
    ):
        new = tf.import_graph_def(copied, shared, [op.name for op in ops], name=f"{scope}/")
    copies = dict(zip(ops, new, strict=True))
    for op, other in waits:
        rewiring.add_control_input(copies[op], other)
    for op, copy in zip(ops, new, strict=True):
        for tensor, twin in zip(op.outputs, copy.outputs, strict=True):
            if tensor not in fed:
                twin.set_shape(tensor.shape)
                copies[tensor] = twin
    return copies


def _copy_callees(graph: tf.Graph, node: Any, library: Any, renamed: dict[str, str]) -> None:
    """Point `node` at copies of its functions, as a session shares their kernels by name."""
    names = rewiring.callees(graph, node)
    for name in names:
        if name not in renamed:
            function = library.function.add()
            function.CopyFrom(function_def(graph, name))
            renamed[name] = rewiring.copy_name(graph, name)
            function.signature.name = renamed[name]
            for inner in function.node_def:
                _copy_callees(graph, inner, library, renamed)
    if names:
        rewiring.rename_callees(node, [renamed[name] for name in names])
