"""About how large each op's result is, and how long it takes. Judged from the graph alone."""

import math
import os

import tensorflow as tf

from monitrain.compiler import costs
from monitrain.compiler.fusion.regions import CROSS_ENTROPY, FUSIBLE, VIEWS
from monitrain.compiler.step import Shapes
from monitrain.graph import CARRIERS

# Measured with benchmarks/research, on two cores.
_CORES = min(os.cpu_count() or 1, 16) / 2
_SECS_PER_PRODUCT = 6e-12 / _CORES  # One multiply-add.
_SECS_PER_ELEMENT = 0.15e-9 / _CORES
SECS_PER_OP = 1e-6
DEARER = {CROSS_ENTROPY: 8, "LogSoftmax": 5, "RandomUniform": 15, "StatelessRandomUniformV2": 15}
DEARER |= {"LRN": 8, "LRNGrad": 12}  # As the ops that their pass makes of them.


def sequence_length(shapes: Shapes) -> int:
    return max((shape[1] for shape in shapes.values() if len(shape) > 1), default=0)


def count(tensor: tf.Tensor, counts: dict[tf.Tensor, int], shapes: Shapes) -> int:
    """About how many elements `tensor` has. After a reshape, the first size is not the batch's."""
    op, guess = tensor.op, costs.elements([tensor], shapes)
    if tensor in shapes or tensor.shape.is_fully_defined() or not op.inputs:
        return guess
    if tensor.shape.rank and None in (later := tensor.shape.as_list()[1:]):
        length = sequence_length(shapes) or 1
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


def seconds(op: tf.Operation, counts: dict[tf.Tensor, int], shapes: Shapes) -> float:
    if op.type == "Const" or not op.outputs:
        return 0
    if op.type in VIEWS or op.type in CARRIERS or not op.inputs:
        return SECS_PER_OP
    made = counts[op.outputs[-1 if op.type == CROSS_ENTROPY else 0]]
    if "MatMul" in op.type and (op.outputs[0].shape.rank or 0) > 1:
        work = counts.get(op.inputs[0], 0) * (op.outputs[0].shape.as_list()[-1] or 1)
        return SECS_PER_OP + work * _SECS_PER_PRODUCT
    if op.type in ("Conv2D", "Conv3D"):
        window = math.prod(costs.sizes(op.inputs[1], shapes)[:-1])
        return 3 * made * window * _SECS_PER_PRODUCT  # With both gradients.
    return SECS_PER_OP + DEARER.get(op.type, 1) * made * _SECS_PER_ELEMENT
