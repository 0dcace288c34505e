"""Which branches and loops the graph optimisers cannot remove as dead."""

import functools
import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from monitrain._tf.graph import is_stateful
from monitrain.feeds.functions import Inner
from monitrain.graph import CALLS, PLACEHOLDERS, SWITCHES, Signature, walk

_SWITCHES = SWITCHES | {"_SwitchN"}
_CARRIERS = frozenset({"Identity", "Squeeze", "LoopCond", "Enter"})
_COMPARISONS = frozenset({"Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"})
# No optimiser can tell the result of these unless it knows every input.
_UNFOLDABLE = _CARRIERS | _COMPARISONS | {"Cast", "LogicalNot", "PlaceholderWithDefault"}
_PICKS = frozenset({"StridedSlice", "Max"})  # They give elements of their first input.
_MAX_DEPTH = 6  # Deep enough for the conditions that recurrent layers build.


class _Term(NamedTuple):
    """One op in a loop's condition, on the first iteration."""

    kind: str
    operands: list[Any]
    node: Any


class Conditions:
    """Tells which of one run's conditions the optimisers must keep. In doubt, it says no."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._fed = set(signature.feeds)

    def varies(self, tensor: tf.Tensor) -> bool:
        """Whether the value of `tensor` is unknown until the step runs."""
        return tensor in self._fed or tensor.op in self._varying

    def keeps_loop(self, condition: tf.Tensor | Inner, depth: int = _MAX_DEPTH) -> bool:
        """Whether a loop's first test is true, or is unknown until the step runs."""
        kind, operands, _ = self._term(condition)
        if kind == "LogicalAnd" and depth:
            return all(self.keeps_loop(operand, depth - 1) for operand in operands)
        if kind not in _COMPARISONS:
            return kind == "Varying"
        left, right = map(self._term, operands)
        if "Varying" in (left.kind, right.kind):
            return True
        counts_up = kind == "Less" and left.kind == "Const"
        return counts_up and self._least(left, depth) < self._least(right, depth)

    @functools.cached_property
    def keeps_switches(self) -> bool:
        """Whether all the v1 control flow of the run stays."""
        tests = {op.inputs[1] for op in self._signature.ops if op.type in _SWITCHES}
        return all(self.keeps_loop(t) if t.op.type == "LoopCond" else self.varies(t) for t in tests)

    @functools.cached_property
    def _varying(self) -> Collection[tf.Operation]:
        def users(tensors: Iterable[tf.Tensor]) -> list[tf.Operation]:
            return [op for tensor in tensors for op in tensor.consumers() if op.type in _UNFOLDABLE]

        sources = [
            op
            for op in self._signature.ops
            if op.type in PLACEHOLDERS or (is_stateful(op) and op.type not in CALLS)
        ]
        return walk(sources + users(self._fed), lambda op: users(op.outputs))

    def _term(self, place: Any) -> _Term:
        while True:
            if isinstance(place, Inner) and place.node is None:
                place = place.argument
                continue
            if isinstance(place, Inner):
                term = _Term(place.node.op, place.inputs(control=False), place.node)
            elif self.varies(place) or place.op.type == "Exit":  # A gradient's trip count.
                return _Term("Varying", [], None)
            else:
                term = _Term(place.op.type, list(place.op.inputs), place.op.node_def)
            counter = term.kind == "Merge" and any(map(_is_back_edge, term.operands))
            if term.kind not in _CARRIERS and not counter:
                return term
            place = term.operands[0]

    def _least(self, term: _Term, depth: int) -> float:
        """A lower bound on what the optimisers could fold `term` to."""
        if term.kind == "Varying":
            return math.inf
        if term.kind == "Const":
            return min(tf.make_ndarray(term.node.attr["value"].tensor).flat, default=-math.inf)
        if term.kind == "Shape" and isinstance(term.operands[0], tf.Tensor):
            shape = term.operands[0].shape
            return 0 if shape.rank and 0 in shape.as_list() else 1
        if not depth or term.kind not in _PICKS | {"Minimum", "Maximum"}:
            return -math.inf
        bounds = (self._least(self._term(operand), depth - 1) for operand in term.operands)
        if term.kind in _PICKS:
            return next(bounds)
        return min(bounds) if term.kind == "Minimum" else max(bounds)


def _is_back_edge(place: Any) -> bool:
    return isinstance(place, tf.Tensor) and place.op.type == "NextIteration"
