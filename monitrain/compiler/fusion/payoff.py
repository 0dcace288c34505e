"""Whether fusing a run would pay, and after how many runs. Judged from the graph alone."""

import dataclasses
import functools
import math
import os
from collections.abc import Collection

import tensorflow as tf

from monitrain.compiler import costs
from monitrain.compiler.draft import Draft, is_unseeded
from monitrain.compiler.fusion import products
from monitrain.compiler.fusion.branches import Flags
from monitrain.compiler.fusion.fixed_copy import FixedCopy
from monitrain.compiler.fusion.loops import can_unroll
from monitrain.compiler.fusion.regions import CROSS_ENTROPY, FUSIBLE, VIEWS
from monitrain.compiler.fusion.shards.rules import is_product
from monitrain.compiler.fusion.units import in_loops, in_units
from monitrain.compiler.step import Shapes
from monitrain.graph import CARRIERS, Signature, op_of, reads_input

# Measured with benchmarks/research, on two cores.
_CORES = min(os.cpu_count() or 1, 16) / 2
_SECS_PER_PRODUCT = 6e-12 / _CORES  # One multiply-add.
_SECS_PER_ELEMENT = 0.15e-9 / _CORES
_SECS_PER_OP = 1e-6
_SECS_PER_COPIED = 0.3e-9  # An element that is fetched, which `Session.run` does not copy.
_DEARER = {CROSS_ENTROPY: 8, "LogSoftmax": 5, "RandomUniform": 15, "StatelessRandomUniformV2": 15}
_DEARER |= {"LRN": 8, "LRNGrad": 12}  # As the ops that their pass makes of them.
_COMPILE_SECS = 0.5
_COMPILE_SECS_PER_OP = 1.0e-3
_COMPILE_SECS_PER_UNROLLED_OP = 0.12e-3

# What dividing the batch saves and costs. Each shard reads all the weights, and has a gradient.
_SAVED_PER_PRODUCT, _SAVED_PER_CONVOLUTION = 25e-6, 40e-6  # Waking the other cores, and waiting.
_SAVED_PER_RESULT = 0.15e-9  # An element of a product, which stays in its core's cache.
_SAVED_SHARE = 0.15  # Of the other ops' time, for the same reason.
_LOST_PER_WEIGHT = {"MatMul": 0.3e-9, "Conv2D": 1.5e-9, "Conv2DBackpropInput": 1.5e-9}
_LOST_PER_LAYER, _LOST_PER_RUN = 25e-6, 50e-6  # Passing arrays from one session to the other.
_LEAST_SAVED_SHARE = 0.02

FIRST_LOOK = 20  # A run that is made fewer times is not even studied.
_OPS_PER_FIRST_LOOK = 400  # A larger run takes longer to study, and so waits longer.
PATIENCE = 10  # Compiling waits until the runs so far have taken this many times as long.
_LEAST_SECS = 2e-3  # Of a run.
_LEAST_SHARE = 0.15  # Of a run's time, in the ops that can be fused.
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
    iterations = _sequence_length(shapes)
    iterations = iterations if 1 < iterations <= 200 else _USUAL_ITERATIONS
    counts: dict[tf.Tensor, int] = {}
    total = cheap = saved = 0.0
    for op in ordered:
        counts.update((tensor, _count(tensor, counts, shapes)) for tensor in op.outputs)
        repeats = iterations if op in looped else 1
        total += (secs := _secs(op, counts, shapes) * repeats)
        if unrolls or op not in looped:
            cheap += max(0, secs - _SECS_PER_OP * repeats) * _gains(op)
            saved += _saved_in_shards(op, secs / repeats, counts) * repeats
    returned = sum(counts.get(fetch, 0) for fetch in run.fetches if isinstance(fetch, tf.Tensor))
    if returned * _SECS_PER_COPIED > _LEAST_SHARE * total / 4:
        return None
    is_recurrent = _is_recurrent(ordered, looped if unrolls else ())
    saved -= _LOST_PER_RUN + _lost_on_weights(ordered) * cores / 2
    divides = cores > 1 and (unrolls or not looped) and _batch_size(batches, shapes) % cores == 0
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
    fed = {
        stand_in: shapes[t]
        for t, stand_in in zip(run.feeds, draft.feeds, strict=True)
        if t in shapes
    }
    exact = estimate(Signature((), tuple(draft.fetches)), fed, rough.shards)
    return exact and dataclasses.replace(exact, delay=max(exact.delay, rough.delay))


def _batch_size(batches: list[tf.Tensor], shapes: Shapes) -> int:
    """The first size of the largest input."""
    given = [*shapes.values(), *(tensor.shape.as_list() for tensor in batches)]
    return max(filter(None, given), key=math.prod, default=[0])[0]


def _saved_in_shards(op: tf.Operation, secs: float, counts: dict[tf.Tensor, int]) -> float:
    if not is_product(op):
        return _SAVED_SHARE * secs
    is_for_weights = "Filter" in op.type or op.node_def.attr["transpose_a"].b
    waking = _SAVED_PER_CONVOLUTION if "Conv" in op.type else min(secs, _SAVED_PER_PRODUCT)
    return waking + (0 if is_for_weights else _SAVED_PER_RESULT * counts[op.outputs[0]])


def _lost_on_weights(ops: list[tf.Operation]) -> float:
    lost = {}
    for op in ops:
        if op.type in _LOST_PER_WEIGHT and not op.node_def.attr["transpose_a"].b:
            weights = op.inputs[1]
            size = weights.shape.num_elements() or 0
            while weights.op.type in ("Identity", "Enter", "ReadVariableOp"):
                weights = weights.op.inputs[0]
            lost[weights] = _LOST_PER_LAYER + size * _LOST_PER_WEIGHT[op.type]
    return sum(lost.values())


def _gains(op: tf.Operation) -> bool:
    if op.type == "RandomUniform":
        return is_unseeded(op)
    return op.type in FUSIBLE or op.type in _DEARER


def _sequence_length(shapes: Shapes) -> int:
    return max((shape[1] for shape in shapes.values() if len(shape) > 1), default=0)


def _count(tensor: tf.Tensor, counts: dict[tf.Tensor, int], shapes: Shapes) -> int:
    """About how many elements `tensor` has. After a reshape, the first size is not the batch's."""
    op, guess = tensor.op, costs.elements([tensor], shapes)
    if tensor in shapes or tensor.shape.is_fully_defined() or not op.inputs:
        return guess
    if tensor.shape.rank and None in (later := tensor.shape.as_list()[1:]):
        length = _sequence_length(shapes) or 1
        guess = costs.sizes(tensor, shapes)[0] * math.prod(size or length for size in later)
    given = [counts.get(t) or costs.elements([t], shapes) for t in op.inputs]
    if "MatMul" in op.type and (sizes := _inner_and_columns(op)):
        return given[0] // sizes[0] * sizes[1]
    if op.type in ("Reshape", "Transpose", "Softmax") or op.type in FUSIBLE | CARRIERS:
        is_smaller = op.type in ("Split", "Slice", "Sum", "Mean") or tensor.shape.rank == 1
        return guess if is_smaller else max(given)
    return guess


def _inner_and_columns(product: tf.Operation) -> tuple[int, int] | None:
    if (product.inputs[1].shape.rank or 0) < 2 or None in (
        sizes := product.inputs[1].shape.as_list()[-2:]
    ):
        return None
    flipped = any(product.node_def.attr[name].b for name in ("transpose_b", "adj_y"))
    return (sizes[::-1] if flipped else sizes) if all(sizes) else None


def _secs(op: tf.Operation, counts: dict[tf.Tensor, int], shapes: Shapes) -> float:
    if op.type == "Const" or not op.outputs:
        return 0
    if op.type in VIEWS or op.type in CARRIERS or not op.inputs:
        return _SECS_PER_OP
    made = counts[op.outputs[-1 if op.type == CROSS_ENTROPY else 0]]
    if "MatMul" in op.type and (op.outputs[0].shape.rank or 0) > 1:
        work = counts.get(op.inputs[0], 0) * (op.outputs[0].shape.as_list()[-1] or 1)
        return _SECS_PER_OP + work * _SECS_PER_PRODUCT
    if op.type in ("Conv2D", "Conv3D"):
        window = math.prod(costs.sizes(op.inputs[1], shapes)[:-1])
        return 3 * made * window * _SECS_PER_PRODUCT  # With both gradients.
    return _SECS_PER_OP + _DEARER.get(op.type, 1) * made * _SECS_PER_ELEMENT


def _is_recurrent(ops: list[tf.Operation], looped: Collection[tf.Operation]) -> bool:
    uses: dict[tf.Tensor, int] = {}
    for op in ops:
        if op.type == "MatMul":
            weights = op.inputs[1]
            uses[weights] = uses.get(weights, 0) + (products.LEAST_STEPS if op in looped else 1)
    large = (t for t in uses if (t.shape.num_elements() or 0) >= products.LEAST_WEIGHTS)
    return any(uses[weights] >= products.LEAST_STEPS for weights in large)
