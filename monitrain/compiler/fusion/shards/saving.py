"""The seconds that dividing a batch saves and loses, as measured on two cores."""

import math

import tensorflow as tf

from monitrain.compiler.fusion.shards.rules import is_product
from monitrain.compiler.step import Shapes

_SAVED_PER_PRODUCT, _SAVED_PER_CONVOLUTION = 25e-6, 40e-6  # Waking the other cores, and waiting.
_SAVED_PER_RESULT = 0.15e-9  # An element of a product, which stays in its core's cache.
_SAVED_SHARE = 0.15  # Of the other ops' time, for the same reason.
_LOST_PER_WEIGHT = {"MatMul": 0.3e-9, "Conv2D": 1.5e-9, "Conv2DBackpropInput": 1.5e-9}
_LOST_PER_LAYER, _LOST_PER_RUN = 25e-6, 50e-6  # Passing arrays from one session to the other.


def batch_size(batches: list[tf.Tensor], shapes: Shapes) -> int:
    """The first size of the largest input."""
    given = [*shapes.values(), *(tensor.shape.as_list() for tensor in batches)]
    return max(filter(None, given), key=math.prod, default=[0])[0]


def saved_on_op(op: tf.Operation, secs: float, counts: dict[tf.Tensor, int]) -> float:
    """For an op that takes `secs` whole, given the tensors' sizes."""
    if not is_product(op):
        return _SAVED_SHARE * secs
    is_for_weights = "Filter" in op.type or op.node_def.attr["transpose_a"].b
    waking = _SAVED_PER_CONVOLUTION if "Conv" in op.type else min(secs, _SAVED_PER_PRODUCT)
    return waking + (0 if is_for_weights else _SAVED_PER_RESULT * counts[op.outputs[0]])


def lost_on_run(ops: list[tf.Operation], cores: int) -> float:
    """Each shard reads all the weights, and has a gradient of its own for them."""
    lost = {}
    for op in ops:
        if op.type in _LOST_PER_WEIGHT and not op.node_def.attr["transpose_a"].b:
            weights = op.inputs[1]
            size = weights.shape.num_elements() or 0
            while weights.op.type in ("Identity", "Enter", "ReadVariableOp"):
                weights = weights.op.inputs[0]
            lost[weights] = _LOST_PER_LAYER + size * _LOST_PER_WEIGHT[op.type]
    return _LOST_PER_RUN + sum(lost.values()) * cores / 2
