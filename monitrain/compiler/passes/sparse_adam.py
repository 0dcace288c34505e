"""Adam's update of an embedding, which TensorFlow writes as eight ops over the whole table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf import rewiring
from monitrain.compiler.draft import Draft
from monitrain.compiler.passes.base import Pass
from monitrain.compiler.step import Shapes
from monitrain.graph import REF_VARIABLES, Frames, downstream, op_of

_LEAST = 500_000  # Elements of the table.


def _moment(slot: str, beta: str, gradient: Any) -> Any:
    decay = ("Assign", slot, ("Mul", ("Identity", slot), beta))
    return ("ScatterAdd", slot, "rows", ("Mul", gradient, f"rest_of_{beta}"), decay)


# A tuple is an op's type, its inputs, and perhaps an assignment that it waits for. A name is any
# tensor, the same wherever the name appears.
_UPDATE = (
    "AssignSub",
    "table",
    (
        "RealDiv",
        ("Mul", "rate", _moment("m", "beta1", "gradient")),
        ("AddV2", ("Sqrt", _moment("v", "beta2", ("Mul", "gradient", "gradient"))), "epsilon"),
    ),
)
_SCALARS = ("rate", "beta1", "beta2", "epsilon")


class SparseAdam(Pass):
    """Every row decays and moves, so it is the dense update with a gradient that is mostly zero."""

    name = "Adam on embeddings as one op"
    op_types = ("AssignSub",)

    def wants(self, op: tf.Operation, shapes: Shapes) -> bool:
        table = op.inputs[0]
        if table.dtype.base_dtype != tf.float32 or (table.shape.num_elements() or 0) < _LEAST:
            return False
        parts, ops = _parts(op)
        fed = (tensor in shapes for other in ops for tensor in other.outputs)
        return bool(parts) and not any(fed) and not Frames().enter_of(op)

    def rewrite(self, draft: Draft, ops: Sequence[tf.Operation]) -> None:
        needed, fetched = draft.ops(), set(map(op_of, draft.fetches))
        for op in ops:
            parts, old = _parts(op)
            writes = [other for other in old if other.type in ("Assign", "ScatterAdd")]
            # If the run still needed one of these, the moments would be updated twice.
            steps = set(downstream(writes, dict.fromkeys(old))) - {op}
            readers = {user for step in steps for user in step.outputs[0].consumers()}
            if not parts or fetched & steps or any(r in needed for r in readers - set(old)):
                continue
            awaited = [c for other in old for c in other.control_inputs if c not in old]
            with draft.beside(op), tf.control_dependencies(awaited):
                result = _dense_update(parts, op.get_attr("use_locking"))
            draft.replace(op, [result])
            for step in steps:
                rewiring.move_waiters(step, result.op, keep=old)


def _dense_update(parts: dict[str, tf.Tensor], use_locking: bool) -> tf.Tensor:
    table = parts["table"]
    size = table.shape.as_list()[0]
    return tf.raw_ops.ApplyAdam(
        var=table,
        m=parts["m"],
        v=parts["v"],
        beta1_power=0.0,  # The rate is corrected already.
        beta2_power=0.0,
        lr=parts["rate"],
        beta1=parts["beta1"],
        beta2=parts["beta2"],
        epsilon=parts["epsilon"],
        grad=tf.math.unsorted_segment_sum(parts["gradient"], parts["rows"], size),
        use_locking=use_locking,
    )


def _parts(update: tf.Operation) -> tuple[dict[str, tf.Tensor], list[tf.Operation]]:
    """The named tensors and the ops of `_UPDATE`. Both are empty if `update` is something else."""
    parts: dict[str, tf.Tensor] = {}
    ops = []

    def matches(pattern: Any, tensor: tf.Tensor) -> bool:
        if isinstance(pattern, str):
            return parts.setdefault(pattern, tensor) is tensor
        ops.append(tensor.op)
        kind, *wanted = pattern
        awaited = [op.outputs[0] for op in tensor.op.control_inputs if op.type == "Assign"]
        given = [*tensor.op.inputs, *awaited]
        is_alike = tensor.op.type == kind and len(given) >= len(wanted)
        return is_alike and all(map(matches, wanted, given))

    is_adam = (
        matches(_UPDATE, update.outputs[0])
        and parts["rows"].op.type == "Unique"
        and all(parts[name].op.type in REF_VARIABLES for name in ("table", "m", "v"))
        and all(parts[name].shape.rank == 0 for name in _SCALARS)
        and all(_is_one_minus(parts[f"rest_of_{b}"], parts[b]) for b in ("beta1", "beta2"))
    )
    return (parts, ops) if is_adam else ({}, [])


def _is_one_minus(rest: tf.Tensor, beta: tf.Tensor) -> bool:
    if rest.op.type == beta.op.type == "Const":  # As in a copy whose constants are worked out.
        return bool(np.all(tf.get_static_value(rest) == np.float32(1) - tf.get_static_value(beta)))
    is_difference = rest.op.type == "Sub" and rest.op.inputs[1] is beta
    return is_difference and tf.get_static_value(rest.op.inputs[0]) == 1
