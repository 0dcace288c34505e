"""Whether fusing a run would pay, and after how many runs. Judged from the graph alone."""

import dataclasses
import functools
import math
from collections.abc import Collection

import tensorflow as tf

from monitrain.compiler.draft import Draft, is_unseeded
from monitrain.compiler.fusion import op_times, products
from monitrain.compiler.fusion.branches import Flags
from monitrain.compiler.fusion.fixed_copy import FixedCopy
from monitrain.compiler.fusion.loops import can_unroll
from monitrain.compiler.fusion.regions import FUSIBLE
from monitrain.compiler.fusion.shards import saving
from monitrain.compiler.fusion.units import in_loops, in_units
from monitrain.compiler.step import Shapes
from monitrain.graph import Signature, op_of, reads_input

# Measured with benchmarks/research, on two cores.
_SECS_PER_COPIED = 0.3e-9  # An element that is fetched, which `Session.run` does not copy.
_COMPILE_SECS = 0.5
_COMPILE_SECS_PER_OP = 1.0e-3
_COMPILE_SECS_PER_UNROLLED_OP = 0.12e-3

FIRST_LOOK = 20  # A run that is made fewer times is not even studied.
_OPS_PER_FIRST_LOOK = 400  # A larger run takes longer to study, and so waits longer.
PATIENCE = 10  # Compiling waits until the runs so far have taken this many times as long.
_LEAST_SECS = 2e-3  # Of a run.
_LEAST_SHARE = 0.15  # Of a run's time, in the ops that can be fused.
_LEAST_SAVED_SHARE = 0.02  # Of a run's time, by dividing its batch.
_USUAL_ITERATIONS = 20


@dataclasses.dataclass(frozen=True)
class Estimate:
    """What fusing would do to a run.

    Attributes:
        delay: How many runs to wait, so that a job of any length loses at most a tenth.
        is_recurrent: Whether the run multiplies by the same weights at many time steps.
        shards: How many to divide the batch into.
        pays_whole: Whether it is worth fusing even if the batch cannot be divided after all.
    """

    delay: int
    is_recurrent: bool
    shards: int
    pays_whole: bool


def is_worth_a_look(run: Signature, runs_done: int) -> bool:
    return runs_done >= FIRST_LOOK * max(1, len(run.ops) // _OPS_PER_FIRST_LOOK)


def estimate(run: Signature, shapes: Shapes, cores: int) -> Estimate | None:
    """None if too little would be gained, or the run reads batches whose shapes may vary."""
    batches = [tensor for op in run.ops if reads_input(op) for tensor in op.outputs]
    if not all(tensor.shape.is_fully_defined() for tensor in batches):
        return None
    units, unrolls = in_units(run.ops), can_unroll(run)
    ordered, looped = [op for unit in units for op in unit], in_loops(units)
    iterations = op_times.sequence_length(shapes)
    iterations = iterations if 1 < iterations <= 200 else _USUAL_ITERATIONS
    counts: dict[tf.Tensor, int] = {}
    total = cheap = saved = 0.0
    for op in ordered:
        counts.update((tensor, op_times.count(tensor, counts, shapes)) for tensor in op.outputs)
        repeats = iterations if op in looped else 1
        total += (secs := op_times.seconds(op, counts, shapes) * repeats)
        if unrolls or op not in looped:
            cheap += max(0, secs - op_times.SECS_PER_OP * repeats) * _gains(op)
            saved += saving.saved_on_op(op, secs / repeats, counts) * repeats
    returned = sum(counts.get(fetch, 0) for fetch in run.fetches if isinstance(fetch, tf.Tensor))
    if returned * _SECS_PER_COPIED > _LEAST_SHARE * total / 4:
        return None
    is_recurrent = _is_recurrent(ordered, looped if unrolls else ())
    saved -= saving.lost_on_run(ordered, cores)
    divides = (unrolls or not looped) and saving.batch_size(batches, shapes) % cores == 0
    shards = cores if divides and saved >= _LEAST_SAVED_SHARE * total else 1
    pays_whole = total >= _LEAST_SECS and (is_recurrent or cheap >= _LEAST_SHARE * total)
    if not (pays_whole or (shards > 1 and total >= _LEAST_SECS / 3)):
        return None
    compiling = _COMPILE_SECS_PER_OP * len(ordered)
    compiling += _COMPILE_SECS_PER_UNROLLED_OP * len(looped) * iterations * unrolls
    compiling = _COMPILE_SECS + compiling * (1 + shards) / 2
    return Estimate(math.ceil(PATIENCE * compiling / total), is_recurrent, shards, pays_whole)


def confirmed(run: Signature, shapes: Shapes, flags: Flags, rough: Estimate) -> Estimate | None:
    """`rough`, checked against the real sizes. That takes a copy of the run, so it is done late."""
    if can_unroll(run):  # The sizes inside loops are known only once they are unrolled.
        return rough
    copier = functools.partial(FixedCopy, verbatim=(), unrolled=(), flags=flags)
    draft = Draft(op_of(run.fetches[0]).graph, run, shapes, copier)
    stand_ins = dict(zip(run.feeds, draft.feeds, strict=True))
    fed = {stand_ins[feed]: shapes[feed] for feed in stand_ins if feed in shapes}
    exact = estimate(Signature((), tuple(draft.fetches)), fed, rough.shards)
    return exact and dataclasses.replace(exact, delay=max(exact.delay, rough.delay))


def _gains(op: tf.Operation) -> bool:
    if op.type == "RandomUniform":
        return is_unseeded(op)
    return op.type in FUSIBLE or op.type in op_times.DEARER


def _is_recurrent(ops: list[tf.Operation], looped: Collection[tf.Operation]) -> bool:
    uses: dict[tf.Tensor, int] = {}
    for op in ops:
        if op.type == "MatMul":
            weights = op.inputs[1]
            uses[weights] = uses.get(weights, 0) + (products.LEAST_STEPS if op in looped else 1)
    large = (t for t in uses if (t.shape.num_elements() or 0) >= products.LEAST_WEIGHTS)
    return any(uses[weights] >= products.LEAST_STEPS for weights in large)
