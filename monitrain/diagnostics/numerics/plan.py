"""What has to be kept from a run so that it can be replayed, and what in it may diverge."""

import dataclasses
from collections.abc import Collection

import tensorflow as tf

from monitrain._tf.graph import editing
from monitrain.diagnostics.numerics.replay import read_variable
from monitrain.diagnostics.numerics.report import forward_name, is_inexact
from monitrain.graph import (
    BACK_EDGES,
    PYTHON_OPS,
    VARIABLES,
    Signature,
    consumers,
    draws,
    in_run_order,
    is_call,
    predecessors,
    reads_input,
    walk,
)

_LOOKUPS = PYTHON_OPS | {"LookupTableFind", "LookupTableFindV2"}
_SUMS = {"Identity", "Add", "AddV2", "AddN", "Sub"}  # Their gradients may take no op.
_NESTING = {"Switch": 1, "Enter": 1, "Merge": -1, "Exit": -2}


@dataclasses.dataclass(frozen=True)
class WatchPlan:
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


def make_plan(signature: Signature, loss: tf.Tensor | None) -> WatchPlan:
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
        return [] if can_fetch(op) else [user for user in consumers(op) if user in ops]

    reads = {op: _read(op) for op in ops if op.type in VARIABLES}
    readers = list(filter(reads_input, ops))
    hidden = (op for op in readers if is_call(op) and any(t.op in reads for t in op.inputs))
    drawing = list(filter(draws, ops))
    random = [op for op in drawing if not is_call(op)]
    return WatchPlan(
        reads=reads,
        losses=_losses(signature, loss),
        batch=outputs(walk(readers, onward)),
        draws=outputs(random + [op for op in ops if op.type in _LOOKUPS]),
        hidden_draws=any(is_call(op) or not can_fetch(op) for op in drawing),
        hidden_reader=next(hidden, None),
    )


def _read(variable: tf.Operation) -> tf.Tensor:
    """The read that a variable comes with; a bare handle is given one."""
    for user in variable.outputs[0].consumers():
        if user.type == "ReadVariableOp" and user.name.startswith(f"{variable.name}/Read/"):
            return user.outputs[0]
    with editing(variable.graph), variable.graph.control_dependencies(None):
        return read_variable(variable.outputs[0], variable.get_attr("dtype"))


def _inside_v1_control_flow(ops: Collection[tf.Operation]) -> set[tf.Operation]:
    """The ops in a v1 branch or loop. An imported graph does not mark them as unfetchable."""
    depths: dict[tf.Operation, int] = {}
    for op in in_run_order(ops):
        others = predecessors(op)
        is_loop_head = any(other.type in BACK_EDGES for other in others)
        change = 0 if is_loop_head else _NESTING.get(op.type.removeprefix("Ref"), 0)
        depths[op] = max(0, max((depths.get(other, 0) for other in others), default=0) + change)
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
