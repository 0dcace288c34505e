"""Divides the cheap ops between a step's products into regions, each to become one XLA call.

Such ops take as long as their reads and writes. So a region keeps only the results that others
need, and works out again what is as quick to compute as to read: the gradient of an activation
starts again from the activation's input.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping

import tensorflow as tf

from monitrain.compiler.backends.xla import ops as xla_ops
from monitrain.compiler.backends.xla.ops import COMPARISONS, names
from monitrain.compiler.fusion.units import in_loops, in_units
from monitrain.graph import VARIABLES, Fetch, downstream, predecessors, walk

CROSS_ENTROPY = "SparseSoftmaxCrossEntropyWithLogits"
VIEWS = names("Identity Reshape Squeeze ExpandDims StopGradient PreventGradient")
_REDUCTIONS = names(f"Sum Mean {CROSS_ENTROPY}")
_JUMPS = COMPARISONS | names("Floor Sign")  # A last bit can change their results by much.
_EXACT = VIEWS | names(
    """
    Cast Neg Abs Fill Tile BroadcastTo OneHot Split Slice ConcatV2 Select SelectV2 LogicalAnd
    LogicalOr LogicalNot
    """
)
# Softmax, Transpose and the like are left out, as their own kernels are faster.
FUSIBLE = names(
    """
    Add AddV2 AddN Sub Mul RealDiv DivNoNan Square SquaredDifference Sqrt SqrtGrad Rsqrt RsqrtGrad
    Reciprocal Pow Exp Log Log1p Erf Maximum Minimum BiasAdd Relu ReluGrad Relu6 Relu6Grad LeakyRelu
    LeakyReluGrad Elu EluGrad Softplus SoftplusGrad Sigmoid SigmoidGrad Tanh TanhGrad
    """
).union(_REDUCTIONS, _JUMPS, _EXACT)
# oneDNN does a bias and some activations as part of these.
_KERNELS_WITH_TAILS = names("MatMul Conv2D Conv3D DepthwiseConv2dNative FusedBatchNormV3")

_MOST_READ = 2.1  # A result is worked out again if that reads at most this many times its size.
_MOST_REPEATED = 16  # Ops, to work out one result again.
_MOST_PARTS = 4  # More are time steps, which would each need a function of their own.
_MOST_OPS = 200  # A larger region compiles slowly.
_LEAST_SAVED = 100_000  # Bytes that a region must spare the writing of.
_BYTES_PER_OP = 8_000  # Starting an op takes as long as writing this much.


@dataclasses.dataclass(frozen=True)
class Region:
    """`ops`, in run order, make `outputs` from `inputs` and from constants."""

    ops: list[tf.Operation]
    inputs: list[tf.Tensor]
    outputs: list[tf.Tensor]


def find_regions(
    ops: Collection[tf.Operation], results: Iterable[Fetch], untouched: Collection[tf.Operation]
) -> list[Region]:
    """The regions of `ops` that are worth a call. They depend on no op but `ops` and their inputs.

    Args:
        results: What is needed of `ops` from outside.
    """
    units, results = in_units(ops), list(results)
    ordered = [op for unit in units for op in unit]
    awaited = {other for op in ops for other in op.control_inputs}
    fusible = _fusible(ordered, {*untouched, *in_loops(units), *awaited, *results})
    read = [t for op in ops if op not in fusible for t in op.inputs]
    read += filter(_is_row_total, (op.outputs[0] for op in fusible))
    read += [result for result in results if isinstance(result, tf.Tensor)]
    wanted = {t for tensor in read if (t := _behind_views(tensor, fusible)).op in fusible}
    stored = _stored(fusible, wanted)
    groups = _grouped(stored, fusible, _levels(units, fusible))
    inputs = [_region(group, stored, fusible).inputs for group in groups]
    wanted.update(*inputs)
    outputs = ([tensor for tensor in group if tensor in wanted] for group in groups)
    regions = (
        _region(some, stored - set(g), fusible) for some, g in zip(outputs, groups, strict=True)
    )
    return list(filter(_pays, regions))


def is_inlined(tensor: tf.Tensor) -> bool:
    """Whether `tensor` is a constant that is compiled into the code."""
    return tensor.op.type == "Const" and tensor.shape.num_elements() <= 8


def _fusible(ordered: list[tf.Operation], untouched: set[Fetch]) -> dict[tf.Operation, None]:
    """The ops that may go into a region, in run order."""
    within = set(ordered)
    outside = [t for op in ordered for t in op.inputs if t.op not in within]
    variables = [op for op in ordered if op.type in VARIABLES]
    learned = downstream([*variables, *outside], within, control=False)
    # What comes from the data alone may be meant to fall exactly on a boundary.
    jumps = [op for op in ordered if op.type in _JUMPS or _is_truncation(op)]
    on_boundary = walk(
        jumps, lambda op: [t.op for t in op.inputs if t.dtype.is_floating and t.op not in learned]
    )
    found: dict[tf.Operation, None] = {}
    for op in ordered:
        if op in untouched or not _has_xla_form(op):
            continue
        if op.type in _JUMPS:
            # `x == max(x)` holds only of the very `x` that was stored.
            if any(t.op in found and t.op in learned for t in op.inputs):
                continue
        elif op in on_boundary and op.type not in _EXACT and not _is_dropout_sum(op):
            continue
        found[op] = None
    return found


def _has_xla_form(op: tf.Operation) -> bool:
    if op.type not in FUSIBLE or not xla_ops.allows_types(op) or _is_truncation(op):
        return False
    tensors = [*op.inputs, *op.outputs]
    if not all(t.shape.is_fully_defined() and t.dtype in _TYPES for t in tensors):
        return False
    counts = [tensor.shape.num_elements() for tensor in tensors]
    return (
        min(counts) > 0
        and max(counts) > 8
        and op.outputs[0].dtype in (tf.float32, tf.bool)
        and all(is_inlined(op.inputs[position]) for position in xla_ops.constant_inputs(op))
        and not (op.type in ("Split", "Slice") and max(counts) > _MOST_PARTS * counts[-1])
        and not (op.type == "ConcatV2" and len(op.inputs) > _MOST_PARTS + 1)
        and not _is_tail(op)
        and not (op.type in ("Sum", "Mean") and _reduces_rows(op))
    )


_TYPES = (tf.float32, tf.int32, tf.int64, tf.bool)


def _is_truncation(op: tf.Operation) -> bool:
    return op.type == "Cast" and op.inputs[0].dtype.is_floating and op.outputs[0].dtype.is_integer


def _is_dropout_sum(op: tf.Operation) -> bool:
    """Whether `op` is the sum in `floor(keep + uniform)`."""
    return op.type in ("Add", "AddV2") and any("Random" in t.op.type for t in op.inputs)


def _is_tail(op: tf.Operation) -> bool:
    if op.type not in ("BiasAdd", "Relu", "Relu6", "Elu", "LeakyRelu"):
        return False
    before = op.inputs[0].op
    return before.type in _KERNELS_WITH_TAILS or (before.type == "BiasAdd" and _is_tail(before))


def _reduces_rows(op: tf.Operation) -> bool:
    """Whether a reduction keeps the last axis, which XLA does slowly."""
    rank = op.inputs[0].shape.rank
    return rank - 1 not in (tf.get_static_value(op.inputs[1]).reshape(-1) % max(rank, 1))


def _is_row_total(tensor: tf.Tensor) -> bool:
    """Whether `tensor` is one of a softmax's sums, which cost nothing to keep and give the loss."""
    op = tensor.op
    return op.type == CROSS_ENTROPY or (op.type == "Sum" and op.inputs[0].op.type == "Exp")


def _behind_views(tensor: tf.Tensor, fusible: Collection[tf.Operation]) -> tf.Tensor:
    """A view is free outside XLA, and a copy inside."""
    while tensor.op in fusible and tensor.op.type in VIEWS:
        tensor = tensor.op.inputs[0]
    return tensor


def _stored(fusible: Collection[tf.Operation], wanted: set[tf.Tensor]) -> set[tf.Tensor]:
    """The results that only one region computes."""
    uses = collections.Counter(
        _behind_views(t, fusible) for op in fusible if op.type not in VIEWS for t in set(op.inputs)
    )
    stored = set(wanted)
    sources: dict[tf.Tensor, set[tf.Tensor]] = {}  # What working each out again would read.
    steps: dict[tf.Tensor, set[tf.Operation]] = {}
    for op in fusible:
        read = set().union(*(sources.get(tensor, {tensor}) for tensor in op.inputs))
        repeated = {op}.union(*(steps.get(tensor, ()) for tensor in op.inputs))
        for tensor in op.outputs:
            if op.type in ("Split", "Slice"):
                read = {tensor}
            is_dear = sum(map(_size, read)) > _MOST_READ * _size(tensor)
            is_dear = is_dear or len(repeated) > _MOST_REPEATED
            if op.type in _REDUCTIONS or (is_dear and uses[tensor] > 1):
                stored.add(tensor)
            elif tensor not in stored:
                sources[tensor], steps[tensor] = read, repeated
    return stored


def _levels(
    units: list[list[tf.Operation]], fusible: Collection[tf.Operation]
) -> dict[tf.Operation, int]:
    """How often the way to each op leaves the fusible ops. Those of one level can share a call."""
    levels: dict[tf.Operation, int] = {}
    for unit in units:
        leaves = unit[0] not in fusible
        before = (other for op in unit for other in predecessors(op) if other in levels)
        level = max((levels[other] + (leaves and other in fusible) for other in before), default=0)
        levels.update(dict.fromkeys(unit, level))
    return levels


def _grouped(
    stored: set[tf.Tensor], fusible: Collection[tf.Operation], levels: Mapping[tf.Operation, int]
) -> list[list[tf.Tensor]]:
    """The stored results, in groups that are of one level and connected."""
    neighbours = collections.defaultdict(list)
    for op in fusible:
        for other in (tensor.op for tensor in op.inputs):
            if other in fusible and levels[other] == levels[op]:
                neighbours[op].append(other)
                neighbours[other].append(op)
    groups: list[list[tf.Tensor]] = []
    seen: set[tf.Operation] = set()
    for op in fusible:
        if op not in seen:
            seen.update(connected := walk([op], neighbours.__getitem__))
            groups.append([t for member in connected for t in member.outputs if t in stored])
    return groups


def _region(
    outputs: list[tf.Tensor], stored: Collection[tf.Tensor], fusible: Collection[tf.Operation]
) -> Region:
    """The region that makes `outputs`, in an order that is the same in every process."""
    outputs = sorted(outputs, key=lambda t: (t.op.type, t.shape.as_list(), len(t.name), t.name))
    own = set(outputs)
    ops: dict[tf.Operation, None] = {}
    inputs: dict[tf.Tensor, None] = {}
    pending = [(tensor, False) for tensor in reversed(outputs)]
    while pending:
        tensor, is_ready = pending.pop()
        if is_ready:
            ops[tensor.op] = None
        elif tensor.op not in fusible or (tensor in stored and tensor not in own):
            inputs[tensor] = None
        elif tensor.op not in ops:
            pending += [(tensor, True), *((t, False) for t in reversed(tensor.op.inputs))]
    return Region(list(ops), [tensor for tensor in inputs if not is_inlined(tensor)], outputs)


def _pays(region: Region) -> bool:
    working = [op for op in region.ops if op.type not in VIEWS]
    written = sum(
        _size(t) * (3 if op.type in _REDUCTIONS else 1) for op in working for t in op.outputs
    )
    saved = written - sum(map(_size, region.outputs)) + _BYTES_PER_OP * len(working)
    return bool(region.inputs) and saved >= _LEAST_SAVED and 1 < len(working) <= _MOST_OPS


def _size(tensor: tf.Tensor) -> int:
    return tensor.shape.num_elements() * tensor.dtype.size
