"""Which v1 loops can be unrolled, and the parts that they are made of."""

import tensorflow as tf

from monitrain._tf.graph import is_stateful
from monitrain.compiler.backends.xla.ops import SHAPES
from monitrain.compiler.draft import is_unseeded
from monitrain.compiler.fusion.arrays import ARRAY_OPS
from monitrain.compiler.fusion.units import in_units
from monitrain.graph import SWITCHES, Signature, in_run_order, is_call, predecessors, walk

_PLUMBING = ("Enter", "Merge", "LoopCond", "Switch", "NextIteration", "Exit")


def can_unroll(run: Signature) -> bool:
    """Whether `run` has v1 loops, and all can be. A loop shares its stacks with its gradient's."""
    loops = [unit for unit in in_units(run.ops) if len(unit) > 1]
    conditions = [op for op in run.ops if op.type == "LoopCond"]
    return (
        0 < len(loops) == len(conditions)
        and all(_can_repeat(op) for loop in loops for op in loop)
        and _follow_from_shapes(conditions, run)
    )


def _can_repeat(op: tf.Operation) -> bool:
    """Whether a copy of `op` for each iteration does what `op` does in the loop."""
    if op.type in SWITCHES:
        return op.type == "Switch" and op.inputs[1].op.type == "LoopCond"
    has_state = is_stateful(op) or is_call(op) or op.type == "RefEnter"
    return not has_state or op.type in ARRAY_OPS or is_unseeded(op)


def _follow_from_shapes(ops: list[tf.Operation], run: Signature) -> bool:
    def inputs(op: tf.Operation) -> list[tf.Operation]:
        is_size = op.type in SHAPES or op.type == "TensorArraySizeV3"
        return [] if is_size else [tensor.op for tensor in op.inputs]

    sources = walk(ops, inputs)
    is_fed = any(feed.op in sources for feed in run.feeds)
    return not is_fed and not any(is_stateful(op) and op.type not in ARRAY_OPS for op in sources)


def condition_and_body(loop: list[tf.Operation]) -> tuple[list[tf.Operation], list[tf.Operation]]:
    """The ops that run each time a loop is tested, and those that run only if it goes on."""
    test, body = [], {op: None for op in loop if op.type == "Switch"}
    for op in in_run_order(loop):
        if op.type not in _PLUMBING:
            if any(other in body for other in predecessors(op)):
                body[op] = None
            else:
                test.append(op)
    return test, [op for op in body if op.type != "Switch"]


def input_from(merge: tf.Operation, op_type: str) -> tf.Tensor:
    return next(tensor for tensor in merge.inputs if tensor.op.type == op_type)
