"""What is known about each type of op under XLA on a CPU: whether it may run, and in what form."""

from typing import Any

import tensorflow as tf

from monitrain._tf.compiler import xla_barrier
from monitrain.compiler import philox
from monitrain.graph import walk


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PASS_THROUGH = _names(
    "Identity IdentityN PlaceholderWithDefault PreventGradient Snapshot StopGradient"
)
BRANCHES = _names("If StatelessIf")
CALLS = _names("PartitionedCall StatefulPartitionedCall")
_DIVISIONS = _names("Div FloorDiv FloorMod Mod RealDiv TruncateDiv TruncateMod")
_RANDOM = _names("StatelessRandomUniformV2 StatelessRandomNormalV2")

# Each compiles, is no slower for it, and either means the same or is covered by `checks`.
# Convolutions, pooling, scatters, sorts and loops are left out for speed.
_SUITED = (PASS_THROUGH | BRANCHES | CALLS | _DIVISIONS | _RANDOM) | _names(
    """
    Const NoOp Assert Switch Merge FakeParam OptionalFromValue OptionalGetValue OptionalNone
    VarHandleOp ReadVariableOp VariableShape AssignVariableOp AssignAddVariableOp
    AssignSubVariableOp ResourceApplyAdadelta ResourceApplyAdagrad ResourceApplyAdagradV2
    ResourceApplyAdam ResourceApplyAdaMax ResourceApplyCenteredRMSProp
    ResourceApplyGradientDescent ResourceApplyKerasMomentum ResourceApplyMomentum
    ResourceApplyRMSProp
    Shape ShapeN Size Rank Reshape Squeeze ExpandDims Transpose InvertPermutation Fill Range Tile
    ZerosLike OnesLike BroadcastTo BroadcastArgs BroadcastGradientArgs ConcatV2 ConcatOffset Pack
    Unpack Split SplitV Slice StridedSlice StridedSliceGrad Pad DynamicStitch OneHot Cast Bitcast
    GatherV2 ResourceGather UnsortedSegmentSum MatrixBandPart
    MatMul BatchMatMul BatchMatMulV2 Einsum BiasAdd BiasAddGrad
    Add AddV2 AddN Sub Mul MulNoNan DivNoNan Neg Abs Sign Square SquaredDifference Sqrt SqrtGrad
    Rsqrt RsqrtGrad Reciprocal ReciprocalGrad Pow Exp Expm1 Log Log1p Sin Cos Erf Erfc Floor Ceil
    Round Maximum Minimum Select SelectV2 IsFinite IsNan IsInf
    Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot
    Sum Mean Prod Max Min All Any ArgMax ArgMin L2Loss
    Relu ReluGrad Relu6 Relu6Grad LeakyRelu LeakyReluGrad Elu EluGrad Selu SeluGrad Softplus
    SoftplusGrad Sigmoid SigmoidGrad Tanh TanhGrad Softmax LogSoftmax
    SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits
    StatelessRandomGetKeyCounter
    """
)
_FLOATS = (tf.float32, tf.float64)
_MAX_CONSTANT = 250_000  # Elements; a constant is compiled into the code, slowly.
_NARROW = 32  # XLA vectorises along the last axis only, and poorly if that is shorter than this.


def is_suited(op: tf.Operation) -> bool:
    """Whether XLA should run `op`, leaving aside the functions that it calls."""
    if op.type not in _SUITED:
        return False
    if op.type in _RANDOM:
        return op.outputs[0].dtype == tf.float32
    if op.type == "Const":
        return op.outputs[0].shape.num_elements() <= _MAX_CONSTANT
    if op.type == "Pow":  # The kernel refuses negative integer powers.
        return op.outputs[0].dtype in _FLOATS
    if op.type in ("Slice", "StridedSlice"):  # XLA moves a slice that is out of bounds.
        return not _reads_data(op.inputs[1])
    # XLA keeps half-precision intermediates wider, which is more than a difference of rounding.
    return not any(t.dtype.is_floating and t.dtype not in _FLOATS for t in op.outputs)


def _reads_data(tensor: tf.Tensor) -> bool:
    """Whether `tensor` follows from more than constants and shapes."""

    def edges(op: tf.Operation) -> list[tf.Operation]:
        return [] if op.type in ("Shape", "ShapeN", "Size", "Rank") else [t.op for t in op.inputs]

    return any(not op.inputs and op.type != "Const" for op in walk([tensor.op], edges))


def checks(op: tf.Operation, inputs: list[Any]) -> list[tf.Tensor]:
    """What `op`'s CPU kernel demands of its inputs, and XLA does not."""
    match op.type:
        case "Assert":
            return [tf.reshape(inputs[0], [])]
        case "SparseSoftmaxCrossEntropyWithLogits":
            return [_within(inputs[1], tf.shape(inputs[0])[1])]
        case "GatherV2":
            return [_within(inputs[1], tf.shape(inputs[0])[inputs[2]])]
        case "ResourceGather":
            shape = tf.raw_ops.VariableShape(input=inputs[0])
            return [_within(inputs[1], shape[op.get_attr("batch_dims")])]
        case "UnsortedSegmentSum":
            return [_within(tf.maximum(inputs[1], 0), inputs[2])]
        case _ if op.type in _DIVISIONS and inputs[1].dtype.is_integer:
            return [tf.reduce_all(tf.not_equal(inputs[1], 0))]
    return []


def _within(indices: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all((indices >= 0) & (indices < tf.cast(size, indices.dtype)))


def rebuild(op: tf.Operation, inputs: list[Any]) -> list[tf.Tensor]:
    """Do what `op` does to `inputs`, in the form that is best under XLA."""
    if op.type in _RANDOM:
        return [philox.draw(*inputs[:3], normal=op.type == "StatelessRandomNormalV2")]
    if op.type == "StatelessRandomGetKeyCounter":
        return philox.key_and_counter(inputs[0])
    if op.type == "MatMul" and op.get_attr("transpose_a") and not op.get_attr("transpose_b"):
        a, b = inputs  # The gradient of a layer's weights.
        if _is_narrow(b) and not _is_narrow(a):
            return [tf.transpose(*xla_barrier(tf.matmul(b, a, transpose_a=True)))]
    if op.type == "ResourceApplyAdam" and _is_narrow(inputs[-1]):
        _flat_adam(inputs[:3], *inputs[3:], nesterov=op.get_attr("use_nesterov"))
        return []
    attrs = {name: value for name, value in op.node_def.attr.items() if name[0] != "_"}
    return tf.compat.v1.get_default_graph().create_op(op.type, inputs, attrs=attrs).outputs


def _is_narrow(matrix: tf.Tensor) -> bool:
    shape = matrix.shape
    return shape.rank == 2 and shape.is_fully_defined() and shape[1] < _NARROW


def _flat_adam(handles: list[tf.Tensor], *inputs: tf.Tensor, nesterov: bool) -> None:
    beta1_power, beta2_power, rate, beta1, beta2, epsilon, gradient = inputs
    state = [tf.raw_ops.ReadVariableOp(resource=h, dtype=gradient.dtype) for h in handles]
    weights, m, v, g = (xla_barrier(tf.reshape(t, [-1]))[0] for t in (*state, gradient))
    m += (g - m) * (1 - beta1)
    v += (g * g - v) * (1 - beta2)
    direction = g * (1 - beta1) + m * beta1 if nesterov else m
    rate *= tf.sqrt(1 - beta2_power) / (1 - beta1_power)
    weights -= direction * rate / (tf.sqrt(v) + epsilon)
    for handle, value in zip(handles, xla_barrier(weights, m, v), strict=True):
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.reshape(value, gradient.shape))
