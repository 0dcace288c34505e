"""The ways in which each type of op can be done in shards. All its shapes must be known."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from monitrain.compiler.backends.xla.ops import COMPARISONS, DIVISIONS, DRAWN, names


@dataclasses.dataclass(frozen=True)
class Cut:
    """Where a tensor is divided among the shards.

    Attributes:
        groups: The axis is this many batches, one after another, and each is divided. A reshape
            of [time, batch, units] to rows has one for each time step.
    """

    axis: int
    groups: int = 1


@dataclasses.dataclass(frozen=True)
class Way:
    """How one op is done in shards.

    Attributes:
        inputs: None for an input that every shard reads whole.
        outputs: None for an output that is the sum of the shards' results.
    """

    inputs: tuple[Cut | None, ...]
    outputs: tuple[Cut | None, ...]


# The axes of the inputs and of the outputs that are one and the same. Later inputs are read whole.
Axes: TypeAlias = tuple[Sequence[int | None], Sequence[int | None]]

RESHAPES = names("Reshape Squeeze ExpandDims")
# The position of the input that states the shape of the result.
SHAPE_INPUTS = dict.fromkeys(["Reshape", "BroadcastTo"], 1) | {"Slice": 2}
SHAPE_INPUTS |= dict.fromkeys(DRAWN | names("Fill StridedSliceGrad AvgPoolGrad"), 0)
SHAPE_INPUTS |= dict.fromkeys(
    names("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput"), 0
)

_ELEMENTWISE = names(
    """
    Identity StopGradient PreventGradient Snapshot ZerosLike OnesLike Cast Add AddV2 AddN Sub Mul
    MulNoNan DivNoNan Neg Abs Sign Square SquaredDifference Sqrt SqrtGrad Rsqrt RsqrtGrad Reciprocal
    ReciprocalGrad Pow Exp Expm1 Log Log1p Sin Cos Erf Floor Ceil Round Maximum Minimum Xlogy
    LogicalAnd LogicalOr LogicalNot SelectV2 Relu ReluGrad Relu6 Relu6Grad LeakyRelu LeakyReluGrad
    Elu EluGrad Selu SeluGrad Softplus SoftplusGrad Softsign SoftsignGrad Sigmoid SigmoidGrad Tanh
    TanhGrad
    """
).union(COMPARISONS, DIVISIONS)

# Ops that treat each example apart, with the axis of the examples in each input and output.
_BY_EXAMPLE: dict[str, Any] = {
    kind: axes
    for kinds, axes in {
        "Conv2D Conv3D DepthwiseConv2dNative MaxPool AvgPool MaxPool3D LRN": ([0], [0]),
        "ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad": ([0], [0]),
        "DepthToSpace SpaceToDepth": ([0], [0]),
        "Conv2DBackpropInput Conv3DBackpropInputV2": ([None, None, 0], [0]),
        "DepthwiseConv2dNativeBackpropInput": ([None, None, 0], [0]),
        "Conv2DBackpropFilter Conv3DBackpropFilterV2": ([0, None, 0], [None]),
        "DepthwiseConv2dNativeBackpropFilter": ([0, None, 0], [None]),
        "MaxPoolGrad MaxPool3DGrad LRNGrad": ([0, 0, 0], [0]),
        "AvgPoolGrad": ([None, 0], [0]),
        "ResizeBilinearGrad": ([0, 0], [0]),
        "SparseSoftmaxCrossEntropyWithLogits SoftmaxCrossEntropyWithLogits": ([0, 0], [0, 0]),
        # Their outputs for each channel are no sums: see batch_norm.py.
        "FusedBatchNormV3": ([0], [0, *[None] * 5]),
        "FusedBatchNormGradV3": ([0, 0], [0, *[None] * 4]),
    }.items()
    for kind in kinds.split()
}


def way_of(op: tf.Operation, tensor: tf.Tensor, cut: Cut, count: int) -> Way | None:
    """How to do `op` in `count` shards if `tensor`, one of its inputs or outputs, has `cut`."""
    tensors = [*op.inputs, *op.outputs]
    sized = tensors[:2] if "BatchNorm" in op.type else tensors  # Its scratch space has no shape.
    if not all(t.shape.is_fully_defined() for t in sized):
        return None
    place = next(i for i, other in enumerate(tensors) if other is tensor)
    whole = [None] * len(op.inputs)
    for inputs, outputs in _cuts(op, tensor, cut):
        cuts = [*inputs, *whole[len(inputs) :], *outputs]
        divided = [(dims(t)[c.axis], c) for t, c in zip(tensors, cuts, strict=True) if c]
        if cuts[place] == cut and all(n and n % (c.groups * count) == 0 for n, c in divided):
            return Way(tuple(cuts[: len(whole)]), tuple(outputs))
    return None


def is_product(op: tf.Operation) -> bool:
    return "MatMul" in op.type or "Conv" in op.type or op.type == "Einsum"


def has_rule(op: tf.Operation) -> bool:
    return any(op.type in kinds for kinds in (RESHAPES, _ELEMENTWISE, _BY_EXAMPLE, _RULES))


def elements(op: tf.Operation) -> int:
    """How many `op` reads and writes."""
    return sum(tensor.shape.num_elements() or 0 for tensor in (*op.inputs, *op.outputs))


def dims(tensor: tf.Tensor) -> list[int]:
    return tensor.shape.as_list()


def _cuts(op: tf.Operation, tensor: tf.Tensor, cut: Cut) -> Iterator[list[list[Cut | None]]]:
    if op.type in RESHAPES:
        before = math.prod(dims(tensor)[: cut.axis]) * cut.groups
        ends = [_cut_after(before, dims(t)) for t in (op.inputs[0], op.outputs[0])]
        if all(ends):
            yield [ends[:1], ends[1:]]
        return
    rule = _broadcast if op.type in _ELEMENTWISE else _RULES.get(op.type, _by_example)
    for axes in rule(op):
        yield [[None if a is None else Cut(a, cut.groups) for a in side] for side in axes]


def _cut_after(blocks: int, shape: list[int]) -> Cut | None:
    """The cut that divides each of so many equal blocks of a tensor's memory."""
    for axis, size in enumerate(shape):
        if blocks < size or blocks % max(size, 1):
            return Cut(axis, blocks)
        blocks //= max(size, 1)
    return None


def _by_example(op: tf.Operation) -> Iterator[Axes]:
    attrs = op.node_def.attr
    crosses = any(any(n != 1 for n in attrs[name].list.i[:1]) for name in ("ksize", "strides"))
    if op.type not in _BY_EXAMPLE or crosses:
        return
    if "BatchNorm" in op.type and not _is_plain_norm(op):
        return
    if "CrossEntropy" not in op.type or len({dims(t)[0] for t in op.inputs}) == 1:
        yield _BY_EXAMPLE[op.type]


def _is_plain_norm(op: tf.Operation) -> bool:
    """Whether `op` uses the batch's statistics, of which even one example has a variance."""
    images = op.inputs[0]
    return (
        op.get_attr("is_training")
        and (op.get_attr("data_format"), images.dtype) == (b"NHWC", tf.float32)
        and math.prod(dims(images)[1:-1]) > 1
    )


def _aligned(op: tf.Operation, inputs: Sequence[tf.Tensor], axis: int) -> list[int | None]:
    """The axis of each input that is broadcast to this one of the result, if it has its size."""
    shape = dims(op.outputs[0])
    places = ((dims(t), axis - len(shape) + t.shape.rank) for t in inputs)
    return [at if at >= 0 and own[at] == shape[axis] else None for own, at in places]


def _axes(tensor: tf.Tensor) -> range:
    return range(tensor.shape.rank)


def _known(tensor: tf.Tensor) -> list[Any] | None:
    value = tf.get_static_value(tensor) if tensor.op.type == "Const" else None
    return None if value is None else value.tolist() if value.ndim else [value.item()]


def _broadcast(op: tf.Operation) -> Iterator[Axes]:
    inputs = op.inputs[:1] if op.type == "BroadcastTo" else op.inputs
    return ((_aligned(op, inputs, axis), [axis]) for axis in _axes(op.outputs[0]))


def _select(op: tf.Operation) -> Iterator[Axes]:
    """Its condition is a scalar, has the others' shape, or picks their rows."""
    rank = op.inputs[0].shape.rank
    return (([a if a < rank else None, a, a], [a]) for a in _axes(op.outputs[0]))


def _source(op: tf.Operation) -> Iterator[Axes]:
    return (([], [axis]) for axis in _axes(op.outputs[0]))


def _bias(op: tf.Operation) -> Iterator[Axes]:
    channels = 1 if op.get_attr("data_format") == b"NCHW" else op.inputs[0].shape.rank - 1
    return (([a], [a if op.type == "BiasAdd" else None]) for a in range(channels))


def _softmax(op: tf.Operation) -> Iterator[Axes]:
    return (([axis], [axis]) for axis in _axes(op.inputs[0])[:-1])


def _product(op: tf.Operation) -> Iterator[Axes]:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    left, right = (_axes(t)[-2:][:: -1 if op.get_attr(f) else 1] for t, f in zip(op.inputs, flags))  # noqa: B905
    *batches, rows, columns = _axes(op.outputs[0])
    yield from ((_aligned(op, op.inputs, axis), [axis]) for axis in batches)
    yield [left[0], None], [rows]
    yield [None, right[1]], [columns]
    yield [left[1], right[0]], [None]


def _einsum(op: tf.Operation) -> Iterator[Axes]:
    equation = op.get_attr("equation").decode()
    terms = equation.replace("->", ",").split(",")
    if "." not in equation and all(len(set(term)) == len(term) for term in terms):
        for label in dict.fromkeys("".join(terms)):
            *axes, last = (term.index(label) if label in term else None for term in terms)
            yield axes, [last]


def _reduction(op: tf.Operation) -> Iterator[Axes]:
    if (reduced := _known(op.inputs[1])) is None:
        return
    rank, keeps = op.inputs[0].shape.rank, op.node_def.attr["keep_dims"].b
    kept = [axis for axis in range(rank) if axis not in reduced and axis - rank not in reduced]
    for axis in range(rank):
        if axis in kept:
            yield [axis], [axis if keeps else kept.index(axis)]
        elif op.type in ("Sum", "Mean") and op.outputs[0].dtype in (tf.float32, tf.float64):
            yield [axis], [None]


def _total(op: tf.Operation) -> Iterator[Axes]:
    return (([axis], [None]) for axis in _axes(op.inputs[0]))


def _transpose(op: tf.Operation) -> Iterator[Axes]:
    order = _known(op.inputs[1]) or []
    return (([old % len(order)], [new]) for new, old in enumerate(order))


def _pack(op: tf.Operation) -> Iterator[Axes]:
    packs = op.type == "Pack"
    axes = list(_axes(op.outputs[0] if packs else op.inputs[0]))
    del axes[op.get_attr("axis")]
    for part, stack in enumerate(axes):
        yield ([part] * len(op.inputs), [stack]) if packs else ([stack], [part] * len(op.outputs))


def _unchanged_axes(op: tf.Operation) -> Iterator[Axes]:
    """For ops that join, divide, pad or crop: an axis that keeps its size is left alone."""
    places = {"ConcatV2": range(len(op.inputs) - 1), "Split": [1]}.get(op.type, [0])
    tensors = [*(op.inputs[place] for place in places), *op.outputs]
    # SplitV's sizes, and a slice's start, would not suit a shard if they were along the axis.
    along = {"ConcatV2": -1, "Split": 0, "SplitV": 2, "ReverseV2": 1}.get(op.type)
    if (stated := [] if along is None else _known(op.inputs[along])) is None:
        return
    for axis in _axes(tensors[0]):
        is_stated = axis in stated or axis - tensors[0].shape.rank in stated
        if not is_stated and len({dims(tensor)[axis] for tensor in tensors}) == 1:
            inputs = [axis if place in places else None for place in range(len(op.inputs))]
            yield inputs, [axis] * len(op.outputs)


def _tile(op: tf.Operation) -> Iterator[Axes]:
    sizes = enumerate(zip(dims(op.inputs[0]), dims(op.outputs[0]), strict=True))
    return (([a if old > 1 else None], [a]) for a, (old, new) in sizes if old in (1, new))


def _strided_slice(op: tf.Operation) -> Iterator[Axes]:
    """An axis that is taken whole and in order. Its end may then lie beyond a shard's."""
    is_gradient = op.type == "StridedSliceGrad"
    whole, part = (op.outputs[0], op.inputs[4]) if is_gradient else (op.inputs[0], op.outputs[0])
    begin, steps = _known(op.inputs[1]), _known(op.inputs[3])
    if begin is None or steps is None:
        return

    def has(mask: str, place: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> place & 1)

    places = range(len(steps))
    named = sum(not (has("ellipsis", i) or has("new_axis", i)) for i in places)
    pairs, old, new = [], 0, 0
    for i in [*places, None]:
        if i is None or has("ellipsis", i):
            skipped = whole.shape.rank - (old if i is None else named)
            pairs += [(old + n, new + n) for n in range(skipped)]
            old, new = old + skipped, new + skipped
        elif has("new_axis", i):
            new += 1
        elif has("shrink_axis", i):
            old += 1
        else:
            if steps[i] == 1 and (has("begin", i) or not begin[i]):
                pairs.append((old, new))
            old, new = old + 1, new + 1
    for old, new in pairs:
        if dims(whole)[old] == dims(part)[new]:
            yield ([None] * 4 + [new], [old]) if is_gradient else ([old], [new])


def _one_hot(op: tf.Operation) -> Iterator[Axes]:
    axes = list(_axes(op.outputs[0]))
    del axes[op.get_attr("axis")]
    return (([old], [new]) for old, new in enumerate(axes))


_RULES: dict[str, Callable[[tf.Operation], Iterator[Axes]]] = {
    kind: rule
    for kinds, rule in {
        "BroadcastTo": _broadcast,
        "Select": _select,
        " ".join(["Fill", *DRAWN]): _source,
        "BiasAdd BiasAddGrad": _bias,
        "Softmax LogSoftmax": _softmax,
        "MatMul BatchMatMul BatchMatMulV2": _product,
        "Einsum": _einsum,
        "Sum Mean Max Min Prod ArgMax ArgMin": _reduction,
        "L2Loss": _total,
        "Transpose": _transpose,
        "Pack Unpack": _pack,
        "ConcatV2 Split SplitV Slice Pad PadV2 MirrorPad MirrorPadGrad ReverseV2": _unchanged_axes,
        "Tile": _tile,
        "StridedSlice StridedSliceGrad": _strided_slice,
        "OneHot": _one_hot,
    }.items()
    for kind in kinds.split()
}
