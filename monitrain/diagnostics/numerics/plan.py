"""What has to be kept from a run so that it can be replayed, and what in it may diverge."""

import dataclasses
import graphlib
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from monitrain._tf.graph import editing
from monitrain.diagnostics.numerics.replay import read_variable
from monitrain.diagnostics.numerics.report import forward_name, is_inexact
from monitrain.graph import Signature, inner_nodes, walk

_VARIABLES = {"VarHandleOp", "VariableV2", "Variable"}
_READERS = (
    "IteratorGetNext",
    "MultiDeviceIteratorGetNext",
    "QueueDequeue",
    "ReaderRead",
    "Unstage",
)
_LOOKUPS = ("PyFunc", "EagerPyFunc", "LookupTableFind")
_SUMS = {"Identity", "Add", "AddV2", "AddN", "Sub"}  # Their gradients may take no op.
_NESTING = {"Switch": 1, "Enter": 1, "Merge": -1, "Exit": -2}


@dataclasses.dataclass(frozen=True)
class Plan:
    """How to watch one signature.

    Attributes:
        reads: A tensor for the value of each variable that the run uses, by the variable's op.
        losses: The fetches that are minimised.
        batch: What the graph reads from its own input pipeline.
        draws: The outputs of random ops, Python functions and table lookups.
        hidden_draws: Whether some random numbers are out of reach, in a branch, loop or call.
        hidden_reader: An op that reads input and uses variables within one call.
    """

    reads: dict[tf.Operation, tf.Tensor]
    losses: list[tf.Tensor]
    batch: list[tf.Tensor]
    draws: list[tf.Tensor]
    hidden_draws: bool
    hidden_reader: tf.Operation | None


def make_plan(signature: Signature, loss: tf.Tensor | None) -> Plan:
    ops, fed = signature.ops, set(signature.feeds)
    nested = _inside_v1_control_flow(ops)

    def can_fetch(op: tf.Operation) -> bool:
        plain = all(
            t.dtype.is_numpy_compatible and t.dtype == t.dtype.base_dtype for t in op.outputs
        )
        return plain and op not in nested and op.graph.is_fetchable(op)

    def outputs(sources: Collection[tf.Operation]) -> list[tf.Tensor]:
        tensors = [t for op in sources if can_fetch(op) for t in op.outputs if t not in fed]
        return [tensor for tensor in tensors if any(user in ops for user in tensor.consumers())]

    def onward(op: tf.Operation) -> list[tf.Operation]:
        users = (user for tensor in op.outputs for user in tensor.consumers())
        return [] if can_fetch(op) else [user for user in users if user in ops]

    reads = {op: _read(op) for op in ops if op.type in _VARIABLES}
    inner = {op: list(inner_nodes(op)) for op in ops if "Iterator" not in op.type}
    calls = [op for op, nodes in inner.items() if any(n.op.startswith(_READERS) for n in nodes)]
    readers = [op for op in ops if op.type.startswith(_READERS)]
    hidden = (op for op in calls if any(tensor.op in reads for tensor in op.inputs))
    random = [op for op in ops if op.type != "Const" and _is_random(op.node_def)]
    return Plan(
        reads=reads,
        losses=_losses(signature, loss),
        batch=outputs(walk(readers + calls, onward)),
        draws=outputs(random + [op for op in ops if op.type.startswith(_LOOKUPS)]),
        hidden_draws=not all(map(can_fetch, random))
        or any(_is_random(node) for nodes in inner.values() for node in nodes),
        hidden_reader=next(hidden, None),
    )


def _is_random(node: Any) -> bool:
    """Whether a `NodeDef` draws numbers. Some ops take a seed and draw nothing as they run."""
    return "seed2" in node.attr and "Queue" not in node.op and node.op != "ComputeAccidentalHits"


def _read(variable: tf.Operation) -> tf.Tensor:
    """The read that a variable comes with; a bare handle is given one."""
    for user in variable.outputs[0].consumers():
        if user.type == "ReadVariableOp" and user.name.startswith(f"{variable.name}/Read/"):
            return user.outputs[0]
    with editing(variable.graph), variable.graph.control_dependencies(None):
        return read_variable(variable.outputs[0], variable.get_attr("dtype"))


def _inside_v1_control_flow(ops: Collection[tf.Operation]) -> set[tf.Operation]:
    """The ops in a v1 branch or loop. An imported graph does not mark them as unfetchable."""
    before = {
        op: [other for other in (*(t.op for t in op.inputs), *op.control_inputs) if other in ops]
        for op in ops
        if "NextIteration" not in op.type
    }
    depths: dict[tf.Operation, int] = {}
    for op in graphlib.TopologicalSorter(before).static_order():
        others = before.get(op, [])
        is_loop_head = any("NextIteration" in other.type for other in others)
        change = 0 if is_loop_head else _NESTING.get(op.type.removeprefix("Ref"), 0)
        depths[op] = max(0, max((depths[other] for other in others), default=0) + change)
    return {op for op, depth in depths.items() if depth}


def _losses(signature: Signature, loss: tf.Tensor | None) -> list[tf.Tensor]:
    """`loss` and the scalars that the run differentiates. A mere metric may well be 0/0."""
    differentiated = {forward_name(op.name) for op in signature.ops}

    def terms(op: tf.Operation) -> list[tf.Operation]:
        return [tensor.op for tensor in op.inputs] if op.type in _SUMS else []

    tensors: list[tf.Tensor] = [f for f in signature.fetches if not isinstance(f, tf.Operation)]
    return [
        tensor
        for tensor in tensors
        if is_inexact(tensor.dtype)
        if tensor is loss or any(op.name in differentiated for op in walk([tensor.op], terms))
    ]
