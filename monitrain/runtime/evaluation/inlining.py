"""Opens the small conds and calls at the end of a metric, such as `cond(count > 0, mean, zero)`."""

from collections.abc import Collection, Sequence

import tensorflow as tf

from monitrain._tf.graph import is_stateful
from monitrain.graph import (
    PLAIN_CALLS,
    callees,
    copy_ops,
    open_function,
    predecessors,
    upstream,
    walk,
)
from monitrain.runtime.evaluation.terms import ARITHMETIC

# These cannot fail on the values that a cond was meant to keep from them.
_SAFE = ARITHMETIC - {"CheckNumerics", "CheckNumericsV2", "Reshape", "Squeeze"} | {
    *("Const", "Size", "Shape", "Rank", "Range", "NoOp"),
}
_BOOLEAN_MASK = {"Where", "GatherV2", "GatherNd", "Reshape", "Squeeze", "StridedSlice", "Prod"}


def inlined(tensor: tf.Tensor) -> tf.Tensor | None:
    """The same value from plain ops, for the result of such a cond or call; otherwise None."""
    op = tensor.op
    if tensor.shape.rank != 0:
        return None
    if op.type in PLAIN_CALLS:
        return _called(tensor, callees(op.node_def)[0], op.inputs, is_guarded=False)
    if op.type in ("If", "StatelessIf") and op.inputs[0].shape.rank == 0:
        names = (op.get_attr(branch).name for branch in ("then_branch", "else_branch"))
        yes, no = (_called(tensor, name, op.inputs[1:], is_guarded=True) for name in names)
        if yes is not None and no is not None:
            return tf.where(tf.cast(op.inputs[0], tf.bool), yes, no)
    if op.type == "Merge" and len(op.inputs) == 2 and tensor.value_index == 0:
        return _merged(op)
    return None


def _can_run_unguarded(ops: Collection[tf.Operation]) -> bool:
    others = {op.type for op in ops} - _SAFE
    return not others or ("Where" in others and others <= _BOOLEAN_MASK)


def _called(
    result: tf.Tensor, name: str, arguments: Sequence[tf.Tensor], *, is_guarded: bool
) -> tf.Tensor | None:
    body = open_function(result.graph, name)
    output = body.outputs[result.value_index]
    ops = upstream([output], body.inputs)
    if any(map(is_stateful, ops)) or (is_guarded and not _can_run_unguarded(ops)):
        return None
    return copy_ops(ops, zip(body.inputs, arguments, strict=True), control=False)[output]


def _merged(merge: tf.Operation) -> tf.Tensor | None:
    """A v1 cond: its branches lie between Switch ops and the Merge, the false one first."""
    reached = walk([merge], lambda op: [] if op.type == "Switch" else predecessors(op))
    switches = [op for op in reached if op.type == "Switch"]
    ops = [op for op in reached if op.type != "Switch" and op is not merge]
    if not switches or not _can_run_unguarded(ops):
        return None
    unswitched = [(output, op.inputs[0]) for op in switches for output in op.outputs]
    copies = copy_ops(ops, unswitched, control=False)
    return tf.where(switches[0].inputs[1], copies[merge.inputs[1]], copies[merge.inputs[0]])
