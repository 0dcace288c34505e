"""Every reason to keep a step away from XLA, each with what would lift it."""

import collections
import math
import os
from collections.abc import Container, Iterable, Iterator

import tensorflow as tf

from monitrain.compiler import costs, precision
from monitrain.compiler.backends.xla import ops
from monitrain.compiler.backends.xla.flatten import FlatStep
from monitrain.compiler.backends.xla.nodes import Finding, Node
from monitrain.compiler.backends.xla.rounding import unsafe_jumps
from monitrain.compiler.step import Step
from monitrain.compiler.variables import size_of
from monitrain.graph import BACK_EDGES, ENTERS, EXITS, SWITCHES, may_wait, name_and_line, op_types

# Measured with benchmarks/workloads.py.
_MAX_OPS = 2000  # A resumed run waits for the compiler before its first step.
_MAX_FED = 500_000  # Elements of one batch; the loop copies them once more.
_MAX_CONSTANT = 250_000  # Elements; a constant is compiled into the code, slowly.
# With many cores to share large ops among, TensorFlow's own kernels catch up sooner.
_MAX_WORK_PER_OP = 300_000 if (os.cpu_count() or 1) <= 4 else 50_000

_MAX_IN_BRANCHES = 500_000  # Elements; XLA computes them also when the branch is not taken.
_USUAL_BATCH = 64
_MAX_TABLE = 1_000_000  # Elements; each call copies and scans all the variables that it writes.

_PARTS_OF_V1_LOOPS = ENTERS | EXITS | BACK_EDGES | SWITCHES


def obstacles(
    step: Step, config: tf.compat.v1.ConfigProto, outside: Container[str] = ()
) -> list[str]:
    """Why `step` is not to be compiled, the most telling reason first. Empty if it may be.

    Args:
        outside: The types of op that the caller runs itself.
    """
    every_op = [op for run in step.runs for op in run.ops]
    count = len(op_types(every_op))
    found = list(_in_the_session(every_op, config))
    given = (feed for feed in step.shapes if feed.op not in step.readers)
    if any(not (feed.dtype.is_numeric or feed.dtype.is_bool) for feed in given):
        found.append("The step is fed strings. Turn them into numbers before feeding them.")
    if count > _MAX_OPS:
        found.append(f"The step has {count:,} ops. Only up to {_MAX_OPS:,} compile quickly.")
    if count > _MAX_OPS or any(op.type == "LoopCond" for op in every_op):
        found += _summarised(_in_ops(every_op))
    else:
        flat = FlatStep(step)
        in_ops = list(_in_ops(node.op for node in flat.nodes if node.kind not in outside))
        # What an op that is not allowed does to the values after it is unknown.
        jumps = () if in_ops or flat.findings else _in_rounding(flat, config)
        found += _summarised([*in_ops, *flat.findings, *_in_values(flat), *jumps])
    fed = sum(map(math.prod, step.shapes.values()))
    if fed > _MAX_FED or costs.work(step.runs, step.shapes) > _MAX_WORK_PER_OP * count:
        found.append(
            "The step's time goes into large ops, which XLA makes no faster. Only a smaller model "
            "or batch would gain."
        )
    return found


def _summarised(findings: Iterable[Finding]) -> list[str]:
    """One sentence for each kind of finding, naming the first op."""
    alike: dict[str, dict[tf.Operation, None]] = collections.defaultdict(dict)
    for op, text in findings:
        alike[text][op] = None
    return [
        name_and_line(first) + (f", like {len(others)} more," if others else "") + f" {text}"
        for text, (first, *others) in alike.items()
    ]


def _in_the_session(
    every_op: list[tf.Operation], config: tf.compat.v1.ConfigProto
) -> Iterator[str]:
    devices = map(tf.DeviceSpec.from_string, {op.device for op in every_op})
    if costs.has_accelerator(config) or any(device.device_index for device in devices):
        yield "There is more than one device, so TensorFlow places the ops. Use one CPU alone."
    if config.operation_timeout_in_ms:
        yield "The session has a timeout, which is meant for one step. Leave it unset."
    if precision.is_mixed(config):
        yield "Mixed precision runs on oneDNN's kernels. A small model is faster without it."


def _in_ops(every_op: Iterable[tf.Operation]) -> Iterator[Finding]:
    for op in sorted(every_op, key=_how_telling):
        if costs.is_loop(op.type):
            yield op, "is a loop, which is left to TensorFlow. A short one can be unrolled."
        elif op.type in _PARTS_OF_V1_LOOPS:
            continue  # It goes when the loop does.
        elif may_wait(op.type):
            continue  # The plan names it, as it rules out blocks of any kind.
        elif op.type not in ops.ALLOWED:
            why = "which XLA runs slowly or differently. Only a step without one is compiled."
            yield op, f"is a {op.type} op, {why}"
        elif op.type == "Const" and op.outputs[0].shape.num_elements() > _MAX_CONSTANT:
            yield op, "is a large Const, which compiles slowly. Make it a variable."
        elif not ops.allows_types(op):
            yield op, f"is a {op.type} op on a type that XLA treats differently. Use float32."


def _how_telling(op: tf.Operation) -> int:
    """Puts first the ops that users would know from their own code."""
    if costs.is_loop(op.type):
        return 0
    return 2 if "Grad" in op.type or "Backprop" in op.type else 1


def _in_values(flat: FlatStep) -> Iterator[Finding]:
    for node in flat.nodes:
        op = node.op
        if (op.type in ops.ALLOWED or op.type in ops.DRAWN) and _needs_a_varying_constant(node):
            text = "takes a size, axis or bound from the data. Use a fixed shape and a mask."
            yield op, f"is a {op.type} op that {text}"
        elif node.kind in ops.SPARSE_WRITES and size_of(node.inputs[0].tensor.op) > _MAX_TABLE:
            yield op, f"updates a table of over {_MAX_TABLE:,} numbers. Only a smaller would gain."
    guarded = [node for node in flat.nodes if any(condition.varies for condition in node.guard)]
    shapes = (value.tensor.shape for node in guarded for value in node.outputs)
    made = (
        math.prod(size or _USUAL_BATCH for size in shape.as_list())
        for shape in shapes
        if shape.rank
    )
    if sum(made) > _MAX_IN_BRANCHES:
        yield guarded[0].op, "is in a large branch that only some steps take. Run it from a hook."


def _needs_a_varying_constant(node: Node) -> bool:
    return any(node.inputs[position].varies for position in ops.constant_inputs(node.op))


def _in_rounding(flat: FlatStep, config: tf.compat.v1.ConfigProto) -> Iterator[Finding]:
    folds_constants = not config.graph_options.rewrite_options.ByteSize()
    for op in unsafe_jumps(flat, folds_constants=folds_constants):
        text = "of a value whose last bit may differ under XLA. Compute it in integers, or feed it."
        yield op, f"takes the {op.type} {text}"
