"""Which way a step is run. It follows from the graph, the shapes and the machine, not a clock."""

import dataclasses
import math
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal

import tensorflow as tf

from monitrain._tf.compiler import function_body
from monitrain.compiler import costs, xla_ops
from monitrain.compiler.step import Step
from monitrain.graph import Signature

# Measured with benchmarks/workloads.py.
_COMPILE_SECS = 0.3
_COMPILE_SECS_PER_OP = 0.002
_SECS_SAVED_PER_STEP = 300e-6  # Against a stock monitored session, before XLA takes over.
_MAX_XLA_OPS = 2000  # A resumed run waits for the compiler before its first step.
_MAX_XLA_FED = 500_000  # Elements of one batch; the loop copies them once more.
# With many cores to share large ops among, TensorFlow's own kernels catch up sooner.
_MAX_XLA_WORK_PER_OP = 300_000 if (os.cpu_count() or 1) <= 4 else 50_000


@dataclasses.dataclass(frozen=True)
class Plan:
    """How to run the steps of one graph.

    Attributes:
        path: "xla" runs many steps in one compiled loop, "loop" runs many steps in a row on
            TensorFlow's own kernels, and "step" runs them one by one.
        reason: Why, in one sentence.
        first_step: The step from which `path` is used. By then a run has saved what compiling
            costs, so a run of any length comes out ahead.
    """

    path: Literal["xla", "loop", "step"]
    reason: str
    first_step: int = 0
    passes: tuple[str, ...] = ()
    obstacles: tuple[str, ...] = ()


def plan_step(step: Step, config: tf.compat.v1.ConfigProto | None = None) -> Plan:
    """The fastest path that keeps the meaning of `step`."""
    plan = choose_plan(step.runs, step.shapes, config=config)
    return plan if plan.path == "xla" else dataclasses.replace(plan, obstacles=(plan.reason,))


def choose_plan(
    runs: Sequence[Signature],
    shapes: costs.Shapes,
    *,
    config: tf.compat.v1.ConfigProto | None = None,
) -> Plan:
    """The fastest path that keeps the meaning of a step made of `runs`, fed `shapes`."""
    config = config or tf.compat.v1.ConfigProto()
    ops = [op for run in runs for op in run.ops]
    devices = [tf.DeviceSpec.from_string(name) for name in sorted({op.device for op in ops})]
    types = costs.op_types(ops)
    if job := next((d.job for d in devices if d.job not in (None, "localhost")), None):
        return Plan("step", f"Part of the step runs on another process, in the job {job!r}.")
    if kind := costs.waiting_op(types):
        return Plan("step", f"The step holds a {kind} op, which works with code outside the graph.")
    if costs.has_accelerator(config) or any(device.device_index for device in devices):
        return Plan("loop", "There is more than one device, so TensorFlow places the ops.")
    if config.operation_timeout_in_ms:
        return Plan("loop", "The session has a timeout, which is meant for one step.")
    if len(types) > _MAX_XLA_OPS:
        return Plan("loop", f"The step has {len(types):,} ops, too many to compile quickly.")
    if obstacle := next((o for run in runs for o in _obstacles(run.ops, shapes)), None):
        return Plan("loop", obstacle)
    fed = sum(map(math.prod, shapes.values()))
    if fed > _MAX_XLA_FED or costs.work(runs, shapes) > _MAX_XLA_WORK_PER_OP * len(types):
        return Plan("loop", "The step's time goes into large ops, which XLA makes no faster.")
    steps = (_COMPILE_SECS + _COMPILE_SECS_PER_OP * len(types)) / _SECS_SAVED_PER_STEP
    reason = "The step is made of dense ops of a size that XLA makes faster."
    return Plan("xla", reason, first_step=100 * math.ceil(steps / 100))


def _obstacles(ops: Iterable[tf.Operation], feeds: Collection[tf.Tensor]) -> Iterator[str]:
    """Each reason to keep `ops` away from XLA."""
    if any(not (feed.dtype.is_numeric or feed.dtype.is_bool) for feed in feeds):
        yield "The step is fed strings, which XLA does not take."
    for op in sorted(ops, key=lambda op: _how_telling(op.type)):
        if op.type in ("VariableV2", "Variable"):
            yield f"{op.name} is a reference variable; XLA needs resource variables."
        elif op.type in costs.LOOPS:
            yield f"The step has a loop of its own, {op.name}, which is left to TensorFlow."
        elif not xla_ops.is_suited(op):
            yield f"XLA would run the {op.type} op {op.name!r} slowly or differently."
        elif _needs_settled_branch(op) and not _is_settled(op, feeds):
            yield f"{op.name} takes a branch that changes from step to step."
        elif op.type in xla_ops.BRANCHES | xla_ops.CALLS:
            for attr in ("f",) if op.type in xla_ops.CALLS else ("then_branch", "else_branch"):
                inner = function_body(op, attr).get_operations()
                yield from _obstacles((op for op in inner if op.type != "Placeholder"), ())


def _how_telling(kind: str) -> int:
    """Puts first the ops that a user would know from their own code."""
    if kind in ("VariableV2", "Variable") or kind in costs.LOOPS:
        return 0
    return 2 if "Grad" in kind or "Backprop" in kind else 1


def _needs_settled_branch(op: tf.Operation) -> bool:
    """True for a v1 `cond`, and for a v2 `cond` that passes values on to its gradient."""
    has_optionals = any(tensor.dtype == tf.variant for tensor in op.outputs)
    return op.type == "Switch" or (op.type in xla_ops.BRANCHES and has_optionals)


def _is_settled(op: tf.Operation, feeds: Collection[tf.Tensor]) -> bool:
    """Whether the branch follows from a constant, or straight from a feed such as `training`."""
    predicate = op.inputs[1 if op.type == "Switch" else 0]
    while not any(predicate is feed for feed in feeds):
        if predicate.op.type not in ("Identity", "PlaceholderWithDefault", "Switch"):
            return predicate.op.type == "Const"
        predicate = predicate.op.inputs[0]
    return True
