"""The types of op that may run under XLA, and which of their inputs may vary.

A test compares each type in `ALLOWED` with its CPU kernel, and fails if it has no case for one.
"""

import tensorflow as tf

from monitrain._tf.graph import op_def
from monitrain.graph import MERGES, PLAIN_CALLS, SWITCHES


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PASS_THROUGH = names(
    "Identity IdentityN RefIdentity PlaceholderWithDefault PreventGradient Snapshot StopGradient"
)
IFS = names("If StatelessIf")
DIVISIONS = names("Div FloorDiv FloorMod Mod RealDiv TruncateDiv TruncateMod")
RANDOM = names("StatelessRandomUniformV2 StatelessRandomNormalV2")
# A session runs these itself, so that a seeded program keeps its numbers.
DRAWN = names("RandomUniform RandomStandardNormal TruncatedNormal")
COMPARISONS = names("Equal NotEqual Less LessEqual Greater GreaterEqual")
# These look only at the shapes of their inputs.
SHAPES = names("Shape ShapeN Size Rank VariableShape ZerosLike OnesLike")
# These rearrange or select elements, and round nothing.
MOVES = names(
    """
    Reshape Squeeze ExpandDims Transpose Fill Tile BroadcastTo ConcatV2 Pack Unpack Split SplitV
    Slice StridedSlice StridedSliceGrad Pad DynamicStitch OneHot GatherV2 MatrixBandPart Select
    SelectV2 ReadVariableOp ResourceGather AssignVariableOp PadV2 ReverseV2 GatherNd CheckNumerics
    """
)
# These compute shapes, so XLA needs all their inputs when it compiles.
_SHAPE_ARITHMETIC = names(
    "InvertPermutation Range BroadcastArgs BroadcastGradientArgs ConcatOffset"
)

_OPTIMISERS = names("Adadelta Adagrad Adam AdaMax CenteredRMSProp GradientDescent Momentum RMSProp")
_SPARSE = names("ScatterAdd ScatterSub SparseApplyAdagrad SparseApplyMomentum SparseApplyRMSProp")
SPARSE_WRITES = {f"Resource{kind}" for kind in (*_SPARSE, "SparseApplyAdagradV2")}
# For each write to a reference variable, the op that does the same to a resource variable.
ON_RESOURCES = (
    {kind: f"{kind}VariableOp" for kind in ("Assign", "AssignAdd", "AssignSub")}
    | {f"Apply{name}": f"ResourceApply{name}" for name in _OPTIMISERS}
    | {kind: f"Resource{kind}" for kind in _SPARSE}
)
BATCH_NORMS = names("FusedBatchNormV3 FusedBatchNormGradV3")

# Convolutions, pooling, sorts and loops are left out, as XLA runs them slowly.
ALLOWED = names(
    """
    Const NoOp Assert OptionalFromValue OptionalGetValue OptionalNone
    VarHandleOp VariableV2 IsVariableInitialized VarIsInitializedOp
    ResourceApplyAdagradV2 ResourceApplyKerasMomentum Unique
    Cumsum Xlogy Xdivy Atan Softsign SoftsignGrad
    Cast Bitcast UnsortedSegmentSum MatMul BatchMatMul BatchMatMulV2 Einsum BiasAdd BiasAddGrad
    Add AddV2 AddN Sub Mul MulNoNan DivNoNan Neg Abs Sign Square SquaredDifference Sqrt SqrtGrad
    Rsqrt RsqrtGrad Reciprocal ReciprocalGrad Pow Exp Expm1 Log Log1p Sin Cos Erf Erfc Floor Ceil
    Round Maximum Minimum IsFinite IsNan IsInf LogicalAnd LogicalOr LogicalNot
    Sum Mean Prod Max Min All Any ArgMax ArgMin L2Loss
    Relu ReluGrad Relu6 Relu6Grad LeakyRelu LeakyReluGrad Elu EluGrad Selu SeluGrad Softplus
    SoftplusGrad Sigmoid SigmoidGrad Tanh TanhGrad Softmax LogSoftmax
    SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits
    StatelessRandomGetKeyCounter
    """
).union(
    *(PASS_THROUGH, IFS, SWITCHES, MERGES, PLAIN_CALLS, ON_RESOURCES, ON_RESOURCES.values()),
    *(DIVISIONS, RANDOM, COMPARISONS, SHAPES, MOVES, _SHAPE_ARITHMETIC, SPARSE_WRITES, BATCH_NORMS),
)

FLOATS = (tf.float32, tf.float64)
# XLA keeps half-precision results wider than they are, and no test covers the other types.
_COMPUTED_TYPES = (*FLOATS, tf.int32, tf.int64, tf.bool, tf.resource)
_STORED_TYPES = (*_COMPUTED_TYPES, tf.uint8, tf.int8, tf.uint16, tf.int16, tf.uint64)
_NEED_NO_ARITHMETIC = MOVES | SHAPES | COMPARISONS | names("Const Cast Bitcast VariableV2")

_DATA_TYPE_ATTRS = names("T SrcT dtype Tparams Tlabels TI Tseed")
_DATA_ARGUMENTS = names("key counter segment_ids")


def allows_types(op: tf.Operation) -> bool:
    """Whether an op of an allowed type may run under XLA on the dtypes that it has."""
    outputs = [tensor.dtype.base_dtype for tensor in op.outputs]
    if op.type in RANDOM:
        return outputs == [tf.float32]
    if op.type == "Pow":  # The kernel refuses negative integer powers.
        return outputs[0] in FLOATS
    if op.type in ("FloorDiv", "TruncateDiv") and outputs[0] in FLOATS:
        return (op.type, *outputs) == ("FloorDiv", tf.float32)  # The one with an exact form.
    if op.type in ("Assert", "StatelessRandomGetKeyCounter", *MERGES, *IFS):
        return True
    if op.type == "Const" and outputs == [tf.string]:  # The op that uses it is the one to name.
        return True
    allowed = _STORED_TYPES if op.type in _NEED_NO_ARITHMETIC else _COMPUTED_TYPES
    return all(tensor.dtype.base_dtype in allowed for tensor in (*op.inputs, *op.outputs))


def constant_inputs(op: tf.Operation) -> list[int]:
    """The positions of the inputs that XLA must be given as constants: shapes, axes and bounds.

    These are all inputs but those that the op registry shows to be data. XLA's own list is
    shorter, and where it takes a varying bound, it gives a wrong result or another shape.
    """
    if op.type in ("Assert", *MERGES, *IFS):
        return []
    if op.type in _SHAPE_ARITHMETIC or op.type in DRAWN:
        return list(range(len(op.inputs)))
    arguments = []
    for argument in op_def(op.type).input_arg:
        if argument.type_list_attr:
            arguments += [argument] * len(op.get_attr(argument.type_list_attr))
        else:
            count = op.get_attr(argument.number_attr) if argument.number_attr else 1
            arguments += [argument] * count
    return [
        position
        for position, (argument, tensor) in enumerate(zip(arguments, op.inputs, strict=True))
        if tensor.dtype.is_integer
        and argument.type_attr not in _DATA_TYPE_ATTRS
        and not argument.type_list_attr
        and argument.name not in _DATA_ARGUMENTS
        and not (argument.name == "indices" and op.type != "DynamicStitch")
    ]
