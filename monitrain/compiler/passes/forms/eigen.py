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

# Eigen is quicker up to so many elements of input.
_SMALL = {
    "AvgPool": 16_000,
    "FusedBatchNormV3": 16_000,
    "FusedBatchNormGradV3": 16_000,
    "MaxPool": 8_000,  # Its gradient goes with it.
}


class AvoidOneDnn(Pass):
    """Runs the ops that it wants on Eigen. 2-D convolutions have passes of their own."""

    def suits(self, config: tf.compat.v1.ConfigProto) -> bool:
        return onednn_enabled() and super().suits(config)

    def rewrite(self, draft: Draft, ops: Sequence[tf.Operation]) -> None:
        for op in ops:
            with draft.beside(op), draft.graph.name_scope(f"{op.name}/"):
                results = on_eigen(op)
            draft.replace(op, results)


class SmallLayers(AvoidOneDnn):
    """oneDNN takes 30 to 100 microseconds to start, in which Eigen has finished."""

    name = "small pools and batch norms kept from oneDNN"
    op_types = tuple(_SMALL)
    is_minor = True

    def wants(self, op: tf.Operation, shapes: Shapes) -> bool:
        image = op.inputs[1 if "Grad" in op.type else 0]
        if not _eigen_takes(op) or image.shape.rank != 4:
            return False
        most = _SMALL[op.type] // (image.shape[1:].num_elements() or math.inf)
        return most > 0 and (batch_size(image, shapes) or math.inf) <= most


class TinyProducts(AvoidOneDnn):
    name = "batches of tiny products kept from oneDNN"
    op_types = ("BatchMatMul", "BatchMatMulV2")
    is_minor = True

    def wants(self, op: tf.Operation, shapes: Shapes) -> bool:
        result = op.outputs[0]
        if result.dtype != tf.float32 or result.shape.rank is None:
            return False
        matrices = [tensor.shape[-2:].num_elements() or math.inf for tensor in op.inputs]
        return max(matrices) <= 64 and math.prod(costs.sizes(result, shapes)[:-2]) >= 256


class WideFilters(AvoidOneDnn):
    name = "depthwise and 3-D filter gradients kept from oneDNN"
    op_types = ("Conv3DBackpropFilterV2", "DepthwiseConv2dNativeBackpropFilter")

    def wants(self, op: tf.Operation, shapes: Shapes) -> bool:
        kernel = op.outputs[0].shape
        if not (_eigen_takes(op) and kernel.is_fully_defined()):
            return False
        width, channels, _ = kernel.as_list()[-3:]
        if op.type == "Conv3DBackpropFilterV2":  # With strides, Eigen is slower still.
            return width > WIDEST_FILTER and set(op.get_attr("strides")) == {1}
        return width > WIDEST_FILTER or (width > 3 and channels >= 16)


def _eigen_takes(op: tf.Operation) -> bool:
    """Its kernels have only channels last, and no dilations."""
    return (
        op.outputs[0].dtype == tf.float32
        and op.get_attr("data_format").endswith(b"C")
        and set(op.node_def.attr["dilations"].list.i) <= {1}
    )


def on_eigen(op: tf.Operation) -> list[tf.Tensor]:
    """The outputs of `op`, from TensorFlow's own kernel even if oneDNN is on.

    oneDNN's kernels are put into a session's graph, but not into a function that stays a call.
    """
    function = tf.compat.v1.GraphDef().library.function.add()
    function.attr["_noinline"].b = True
    function.attr["_nospecialize"].b = True  # A copy for each call would be slow to prepare.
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
