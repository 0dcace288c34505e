"""Keeping single ops from oneDNN, for the shapes at which TensorFlow's own kernel is faster."""

import hashlib
import math
from collections.abc import Sequence

import tensorflow as tf

from monitrain._tf import rewiring
from monitrain._tf.graph import function_def
from monitrain._tf.runtime import onednn_enabled
from monitrain.compiler import costs
from monitrain.compiler.draft import Draft
from monitrain.compiler.passes.base import Pass
from monitrain.compiler.passes.forms.shapes import batch_size
from monitrain.compiler.step import Shapes

WIDEST_FILTER = 14  # Beyond this, oneDNN's filter gradient is a reference loop, 200 times slower.

# oneDNN takes 30 to 100 microseconds to start. Eigen is quicker up to so many elements of input.
_SMALL = {
    "AvgPool": 16_000,
    "FusedBatchNormV3": 16_000,
    "FusedBatchNormGradV3": 16_000,
    "MaxPool": 8_000,  # Its gradient goes with it.
}
_PRODUCTS = ("BatchMatMul", "BatchMatMulV2")
_FILTER_GRADIENTS = ("Conv3DBackpropFilterV2", "DepthwiseConv2dNativeBackpropFilter")


class AvoidOneDnn(Pass):
    """Convolutions in two dimensions are not here: they have faster forms of their own."""

    name = "ops kept from oneDNN"
    op_types = (*_SMALL, *_PRODUCTS, *_FILTER_GRADIENTS)

    def suits(self, config: tf.compat.v1.ConfigProto) -> bool:
        return onednn_enabled() and super().suits(config)

    def wants(self, op: tf.Operation, shapes: Shapes) -> bool:
        result = op.outputs[0]
        if result.dtype != tf.float32 or result.shape.rank is None:
            return False
        if op.type in _PRODUCTS:
            matrices = [tensor.shape[-2:].num_elements() or math.inf for tensor in op.inputs]
            return max(matrices) <= 64 and math.prod(costs.sizes(result, shapes)[:-2]) >= 256
        # Eigen has only channels last, and no dilations.
        dilations = set(op.node_def.attr["dilations"].list.i)
        if not op.get_attr("data_format").endswith(b"C") or dilations - {1}:
            return False
        if op.type in _SMALL:
            return _is_small(op, shapes)
        if not result.shape.is_fully_defined():
            return False
        width, channels, _ = result.shape.as_list()[-3:]
        if op.type == "Conv3DBackpropFilterV2":  # With strides, Eigen is slower still.
            return width > WIDEST_FILTER and set(op.get_attr("strides")) == {1}
        return width > WIDEST_FILTER or (width > 3 and channels >= 16)

    def rewrite(self, draft: Draft, ops: Sequence[tf.Operation]) -> None:
        for op in ops:
            with draft.beside(op), draft.graph.name_scope(f"{op.name}/"):
                results = on_eigen(op)
            draft.replace(op, results)


def _is_small(op: tf.Operation, shapes: Shapes) -> bool:
    image = op.inputs[1 if "Grad" in op.type else 0]
    if image.shape.rank != 4 or not (each := image.shape[1:].num_elements()):
        return False
    most = _SMALL[op.type] // each
    return most > 0 and (batch_size(image, shapes) or math.inf) <= most


def on_eigen(op: tf.Operation) -> list[tf.Tensor]:
    """The outputs of `op`, from TensorFlow's own kernel even if oneDNN is on.

    oneDNN's kernels are put into a session's graph, but not into a function that stays a call.
    """
    function = tf.compat.v1.GraphDef().library.function.add()
    function.attr["_noinline"].b = True
    node = function.node_def.add(name="op", op=op.type)
    for name, value in op.node_def.attr.items():
        if not name.startswith("_"):
            node.attr[name].CopyFrom(value)
    for index, tensor in enumerate(op.inputs):
        kind = tensor.dtype.base_dtype.as_datatype_enum
        node.input.append(function.signature.input_arg.add(name=f"in{index}", type=kind).name)
    for output, argument in zip(op.outputs, op.op_def.output_arg, strict=True):
        function.signature.output_arg.add(name=argument.name, type=output.dtype.as_datatype_enum)
        function.ret[argument.name] = f"op:{argument.name}:0"
    digest = hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()
    name = function.signature.name = f"Eigen{op.type}_{digest[:12]}"
    if not function_def(op.graph, name):
        rewiring.add_functions(op.graph, [function])
    types = [output.dtype for output in op.outputs]
    call = op.graph.create_op(name, list(op.inputs), types, name=op.name.rpartition("/")[2])
    for result, output in zip(call.outputs, op.outputs, strict=True):
        result.set_shape(output.shape)
    return call.outputs
