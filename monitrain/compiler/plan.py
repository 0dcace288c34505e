"""Which way a step is run. It follows from the graph, the shapes and the machine, not a clock."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Literal

import tensorflow as tf

from monitrain.compiler import costs, fusion, passes, reading, serial
from monitrain.compiler.backends.xla.obstacles import obstacles
from monitrain.compiler.backends.xla.ops import DRAWN
from monitrain.compiler.step import Step
from monitrain.compiler.variables import size_of, written_by
from monitrain.graph import Signature, may_wait, op_types

# Measured with benchmarks/workloads.py.
_COMPILE_SECS = 0.3
_COMPILE_SECS_PER_OP = 0.002
_SECS_SAVED_PER_STEP = 300e-6  # Against a stock monitored session, before XLA takes over.
_SECS_SAVED_PER_CALL, _SECS_SAVED_PER_CALL_AND_OP = 50e-6, 0.2e-6  # Against `Session.run`.
# A compiled call saves a little on each op, and pays for each variable and number that it writes.
_SECS_SAVED_PER_OP = 0.15e-6
_SECS_PER_CALL, _SECS_PER_VARIABLE, _SECS_PER_NUMBER = 30e-6, 5e-6, 1e-9
_WORK_PER_OP = 6000  # With more, arithmetic outweighs the cost of starting ops.


@dataclasses.dataclass(frozen=True)
class Plan:
    """How to run the steps of one graph.

    Attributes:
        path: "xla" runs many steps in one compiled loop, "loop" runs many steps in a row on
            TensorFlow's own kernels, and "step" runs them one by one.
        reason: Why, in a sentence or two.
        first_step: The step from which `path` is used. By then a run has saved what compiling
            costs, so a run of any length comes out ahead.
        passes: The passes that give some of the step's ops a faster form, by name.
        obstacles: Every reason against "xla", each with what would lift it.
    """

    path: Literal["xla", "loop", "step"]
    reason: str
    first_step: int = 0
    passes: tuple[str, ...] = ()
    obstacles: tuple[str, ...] = ()


def plan_step(step: Step, config: tf.compat.v1.ConfigProto | None = None) -> Plan:
    """The fastest path that keeps the meaning of `step`, in a session that has `config`."""
    config = config or tf.compat.v1.ConfigProto()
    applied = passes.names(step.runs, step.shapes, config)
    as_given, step = step, reading.fed(step)
    is_small = serial.suits(step, config)
    applied += () if is_small else fusion.names(as_given.runs, as_given.shapes, config)
    ops = [op for run in step.runs for op in run.ops]
    types = op_types(ops)
    one_by_one = [*reading.tied_to_the_step(step), *_needs_single_steps(ops, types)]
    if found := (*one_by_one, *reading.irregular(step), *obstacles(step, config)):
        return Plan("step" if one_by_one else "loop", found[0], 0, applied, found)
    if is_small and costs.work(step.runs, step.shapes) > _WORK_PER_OP * len(types):
        reason = (
            "The step's time goes into arithmetic, which TensorFlow's kernels do as fast as XLA on "
            "one thread. Only a smaller model or batch would gain."
        )
        return Plan("loop", reason, 0, applied, (reason,))
    steps = _compile_secs(len(types)) / _SECS_SAVED_PER_STEP
    reason = "The step is made of dense ops of a size that XLA makes faster."
    return Plan("xla", reason, 100 * math.ceil(steps / 100), applied)


def pays_step_by_step(step: Step) -> bool:
    """Whether a compiled call of a single step is faster than a prepared one."""
    count = len(op_types(op for run in reading.fed(step).runs for op in run.ops))
    costs_of = (_SECS_PER_VARIABLE + _SECS_PER_NUMBER * size_of(op) for op in written_by(step))
    return _SECS_PER_CALL + sum(costs_of) <= _SECS_SAVED_PER_OP * count


def calls_to_pay(run: Signature) -> float:
    """After how many calls a session has saved what compiling `run` costs."""
    count = len(run.ops)
    return _compile_secs(count) / (_SECS_SAVED_PER_CALL + _SECS_SAVED_PER_CALL_AND_OP * count)


def may_compile_alone(step: Step) -> bool:
    """Whether a session's run is of a kind that XLA would make clearly faster."""
    types = op_types(step.runs[0].ops)
    return (
        not any(map(may_wait, set(types)))
        and pays_step_by_step(step)
        and costs.work(step.runs, step.shapes) <= _WORK_PER_OP * len(types)
    )


def compiles_alone(step: Step, config: tf.compat.v1.ConfigProto) -> bool:
    """Whether, besides, nothing keeps that run from XLA."""
    allowed = may_compile_alone(step) and not config.graph_options.build_cost_model
    return allowed and not obstacles(step, config, outside=DRAWN)


def _compile_secs(ops: int) -> float:
    return _COMPILE_SECS + _COMPILE_SECS_PER_OP * ops


def _needs_single_steps(ops: list[tf.Operation], types: list[str]) -> Iterator[str]:
    devices = map(tf.DeviceSpec.from_string, sorted({op.device for op in ops}))
    if job := next((d.job for d in devices if d.job not in (None, "localhost")), None):
        yield f"Part of the step runs on another process, in the job {job!r}. Train in one alone."
    iterates = "IteratorGetNext" in (op.type for op in ops)  # That has a reason of its own.
    if not iterates and (kind := next(filter(may_wait, dict.fromkeys(types)), None)):
        yield (
            f"The step holds a {kind} op, which works with code outside the graph. "
            "Feed its result instead."
        )
