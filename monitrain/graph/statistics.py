"""Recognises a normalisation layer's moving statistics by how they are computed.

A statistic is a variable that averages a moment of the batch, where that moment also normalises
the batch. A target network, a counter or an average of the loss is none, whatever its name.
"""

import re

import tensorflow as tf

from monitrain.graph.functions import is_call, op_types
from monitrain.graph.ops import CARRIERS, is_handle, is_optimizer_update, is_write
from monitrain.graph.state import state_behind, state_written, writers_of
from monitrain.graph.walks import consumers, walk

_NAMES = re.compile(r"(moving|running)_(mean|var)")
_GRADIENT_SCOPE = re.compile(r"(^|/)(gradients|gradient_tape)(_\d+)?/")
_FUSED = {"FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"}
_REDUCTIONS = {"Mean", "Sum"}
_ARITHMETIC = CARRIERS | {
    *("Add", "AddV2", "AddN", "Sub", "Mul", "RealDiv", "DivNoNan", "Square", "SquaredDifference"),
    *("Sqrt", "Pow", "Maximum", "Minimum", "Relu", "Select", "SelectV2"),
    *("Cast", "Reshape", "Squeeze", "ExpandDims", "StopGradient"),
}


def is_statistic(variable: tf.Operation) -> bool:
    """Whether a variable is named or updated as a normalisation's moving mean or variance is."""
    if _NAMES.search(variable.name):
        return True
    return any(updates_statistic(write, variable) for write in writers_of(variable))


def updates_statistic(write: tf.Operation, variable: tf.Operation) -> bool:
    """Whether `write` moves `variable` towards a moment with which a batch is normalised."""
    size = tf.TensorShape(variable.get_attr("shape")).num_elements()
    is_named = _NAMES.search(variable.name)

    def sources(op: tf.Operation) -> list[tf.Operation]:
        if is_optimizer_update(op.type) or _GRADIENT_SCOPE.search(op.name):
            return []
        if op.type == "ReadVariableOp":  # It may pass on what an assignment has just stored.
            read = state_behind(op.inputs)
            return [other for other in op.control_inputs if state_written([other]) & read]
        if op.type in _ARITHMETIC or is_write(op.type) or is_call(op):
            return [tensor.op for tensor in op.inputs if is_handle(tensor) or _fits(tensor, size)]
        return []

    def is_moment(op: tf.Operation) -> bool:
        kinds = set() if _GRADIENT_SCOPE.search(op.name) else set(op_types([op]))
        if kinds & _FUSED:
            return True
        if not kinds & _REDUCTIONS:
            return False
        # The name settles it for a layer that only centres the batch.
        centres = is_named and (is_call(op) or _meets_batch([op, variable], size))
        return bool(centres or "Rsqrt" in kinds or _scales_batch(op))

    is_float = tf.as_dtype(variable.get_attr("dtype")).is_floating
    return is_float and any(map(is_moment, walk([write], sources)))


def _fits(tensor: tf.Tensor, size: int | None) -> bool:
    """Whether `tensor` could be a statistic of `size` numbers, as opposed to a batch."""
    return tensor.shape.rank is None or tensor.shape.num_elements() in (1, size)


def _meets_batch(roots: list[tf.Operation], size: int | None) -> bool:
    """Whether one of these values of `size` numbers is used in arithmetic with a batch."""
    passes_on = _ARITHMETIC | {"ReadVariableOp", "BiasAdd"}

    def users(op: tf.Operation) -> list[tf.Operation]:
        found = (user for user in consumers(op) if not _GRADIENT_SCOPE.search(user.name))
        return [user for user in found if user.type in passes_on or is_call(user)]

    results = (t for op in walk(roots, users) for t in op.outputs if not is_handle(t))
    return any(t.shape.rank is None or not _fits(t, size) for t in results)


def _scales_batch(moment: tf.Operation) -> bool:
    """Whether `moment` leads to a standard deviation that something is divided by."""

    def users(op: tf.Operation) -> list[tf.Operation]:
        passes_on = op.type in _ARITHMETIC or op.type in _REDUCTIONS or is_call(op)
        # An optimiser also divides by a root, but not to normalise the batch.
        return consumers(op) if passes_on and not _GRADIENT_SCOPE.search(op.name) else []

    def divides(op: tf.Operation) -> bool:
        if op.type != "RealDiv":
            return "Rsqrt" in op_types([op])
        divisor = op.inputs[1].op  # A root, with an epsilon added before or after.
        return any(o.type in ("Sqrt", "Pow") for o in (divisor, *(t.op for t in divisor.inputs)))

    return any(map(divides, walk([moment], users)))
