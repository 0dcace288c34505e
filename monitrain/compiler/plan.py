"""Which way a step is run. It follows from the graph, the shapes and the machine, not a clock."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Literal

import tensorflow as tf

from monitrain.compiler import fusion, passes, reading
from monitrain.compiler.backends.xla.obstacles import obstacles
from monitrain.compiler.step import Step
from monitrain.graph import may_wait, op_types

# Measured with benchmarks/workloads.py.
_COMPILE_SECS = 0.3
_COMPILE_SECS_PER_OP = 0.002
_SECS_SAVED_PER_STEP = 300e-6  # Against a stock monitored session, before XLA takes over.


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
    applied += fusion.names(step.runs, step.shapes, config)
    step = reading.fed(step)
    ops = [op for run in step.runs for op in run.ops]
    types = op_types(ops)
    one_by_one = [*reading.tied_to_the_step(step), *_needs_single_steps(ops, types)]
    if found := (*one_by_one, *reading.unknown_shapes(step), *obstacles(step, config)):
        return Plan("step" if one_by_one else "loop", found[0], 0, applied, found)
    steps = (_COMPILE_SECS + _COMPILE_SECS_PER_OP * len(types)) / _SECS_SAVED_PER_STEP
    reason = "The step is made of dense ops of a size that XLA makes faster."
    return Plan("xla", reason, 100 * math.ceil(steps / 100), applied)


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
