"""Finds the places where a difference in the last bit would become a large one.

A floor or a comparison is safe if its input has the same bits under XLA. It is also safe if the
input comes from trained weights or random numbers, which fall on a boundary only by chance. It is
not safe in between: `floor(log(step) / log(2))` is meant to be on the boundary.
"""

import enum
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from monitrain.compiler.backends.xla import ops
from monitrain.compiler.backends.xla.flatten import FlatStep
from monitrain.compiler.backends.xla.nodes import Node, Value
from monitrain.graph import is_optimizer_update, is_write


class _Bits(enum.IntEnum):
    """How a value under XLA relates to the plain one. A result ranks no lower than its inputs."""

    WHOLE = 0  # Whole numbers, whose sums and products are exact in any order.
    SAME = 1
    ROUNDED_ONCE = 2  # Still the same, but one more operation may be fused or reordered with it.
    DIFFERENT = 3
    ARBITRARY = 4  # From trained weights or random numbers.


_JUMPS = ops.COMPARISONS | ops.names(
    "Floor Ceil Round Sign ArgMax ArgMin FloorDiv FloorMod Mod TruncateDiv TruncateMod Bitcast"
)
_ROUND_NOTHING = ops.MOVES | ops.names("Merge Neg Abs Maximum Minimum Max Min Relu Relu6")
_ROUND_ONCE = ops.names("Add AddV2 Sub Mul Square Cast")
_KEEP_WHOLE = _ROUND_ONCE | ops.names("AddN Sum Prod MatMul SquaredDifference")


def unsafe_jumps(flat: FlatStep, *, folds_constants: bool) -> Iterator[tf.Operation]:
    """The floors, comparisons and the like whose result could differ under XLA.

    Args:
        folds_constants: Whether the session, like XLA, multiplies by the reciprocal of a constant
            instead of dividing by it.
    """
    analysis = _Analysis(flat, folds_constants)
    for node in analysis.nodes:
        if _jumps(node.op) and max(map(analysis.bits, node.inputs)) == _Bits.DIFFERENT:
            yield node.op


def _jumps(op: tf.Operation) -> bool:
    return op.type in _JUMPS or (op.type == "Cast" and not op.outputs[0].dtype.is_floating)


class _Analysis:
    """The `_Bits` of each value. A variable's handle has those of what the variable holds."""

    def __init__(self, flat: FlatStep, folds_constants: bool) -> None:
        self.nodes = flat.nodes
        self._folds_constants = folds_constants
        self._bits: dict[Value, _Bits] = {}
        self._literal: set[Value] = set()
        self._from_data = {value for fed in flat.feeds for value in fed if value.varies}
        known = None
        while known != (self._bits, len(self._from_data)):  # Variables carry both to the next step.
            known = dict(self._bits), len(self._from_data)
            for node in self.nodes:
                self._visit(node)

    def bits(self, value: Value) -> _Bits:
        is_float = value.tensor.dtype.is_floating or value.is_variable
        return self._bits.get(value, _Bits.SAME) if is_float else _Bits.WHOLE

    def _visit(self, node: Node) -> None:
        kind = node.kind
        inputs = [] if kind in ops.SHAPES else node.inputs
        from_data = not self._from_data.isdisjoint(inputs)
        if is_write(kind):
            self._visit_write(node, from_data)
        else:
            self._bits.update(dict.fromkeys(node.outputs, self._result(node, inputs)))
            if from_data:
                self._from_data.update(node.outputs)
            if kind == "Const" or (inputs and self._literal.issuperset(inputs)):
                self._literal.update(node.outputs)

    def _visit_write(self, node: Node, from_data: bool) -> None:
        written = self.bits(node.inputs[-1])
        # What an optimiser written by hand assigns is inexact and depends on the data.
        if is_optimizer_update(node.op.type) or (from_data and written == _Bits.DIFFERENT):
            written = _Bits.ARBITRARY
        elif written == _Bits.ROUNDED_ONCE:
            written = _Bits.DIFFERENT
        for handle in (value for value in node.inputs if value.is_variable):
            self._bits[handle] = max(self.bits(handle), written)
            if from_data:
                self._from_data.add(handle)

    def _result(self, node: Node, inputs: list[Value]) -> _Bits:
        op, kind = node.op, node.kind
        worst = max(map(self.bits, inputs), default=_Bits.WHOLE)
        if kind == "Const" and op.outputs[0].dtype.is_floating:
            value = tf.get_static_value(op.outputs[0])
            return _Bits.WHOLE if np.array_equal(value, np.round(value)) else _Bits.SAME
        if kind in ops.RANDOM or kind in ops.DRAWN:
            return _Bits.ARBITRARY
        if kind in ("FloorMod", "Mod", "TruncateMod", "Bitcast"):
            return max(worst, _Bits.SAME)
        if not inputs or _jumps(op):
            return _Bits.WHOLE
        if kind in _ROUND_NOTHING or (kind in _KEEP_WHOLE and worst == _Bits.WHOLE):
            return worst
        if worst <= _Bits.SAME and (kind in _ROUND_ONCE or self._divides_alike(node)):
            return _Bits.ROUNDED_ONCE
        return max(worst, _Bits.DIFFERENT)

    def _divides_alike(self, node: Node) -> bool:
        """To XLA, shapes and the feeds that never change are constants. To a session they vary."""
        if node.op.type not in ("RealDiv", "Div"):
            return False
        dividend, divisor = node.inputs
        if divisor.varies:
            return divisor.tensor.dtype == tf.float32
        return self._folds_constants and dividend.varies and divisor in self._literal
