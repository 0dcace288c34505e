"""Which placeholders a run needs and lacks, and whether that is certain.

TensorFlow optimises a graph before it runs it, and may drop the only path to a placeholder: the
branch behind a constant predicate, say. A need is certain if some path survives every such rewrite.
"""

import functools
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from monitrain._tf.graph import is_stateful
from monitrain.feeds.conditions import Conditions
from monitrain.feeds.functions import Function, Inner
from monitrain.graph import (
    BRANCHES,
    CALLS,
    LOOPS,
    MERGES,
    PLACEHOLDERS,
    Signature,
    called_functions,
    inner_nodes,
    op_of,
    upstream,
    walk,
)

_SELECTS = frozenset({"Select", "SelectV2"})
_SHAPE_QUERIES = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
# The optimisers may remove these, or some of their inputs.
_FRAGILE = frozenset({"Pack", "Assert", "PlaceholderWithDefault"})
_FRAGILE_IN_FUNCTIONS = _FRAGILE | CALLS | _SELECTS | MERGES | {"IdentityN"}


class Unfed(NamedTuple):
    """A placeholder with no value. If it is a `node` inside a function, `op` calls the function."""

    name: str
    op: tf.Operation
    node: Any = None


class Needs(NamedTuple):
    certain: list[Unfed]
    doubtful: list[Unfed]


def unmet_needs(signature: Signature) -> Needs:
    ops = signature.ops
    if not any(op.type in PLACEHOLDERS or (op.type in CALLS and hidden_in(op)) for op in ops):
        return Needs([], [])
    certain = _Search(signature, certain=True).unfed()
    names = {unfed.name for unfed in certain}
    possible = _Search(signature, certain=False).unfed()
    return Needs(certain, [unfed for unfed in possible if unfed.name not in names])


def hidden_in(op: tf.Operation) -> list[Unfed]:
    """The placeholders inside the functions that `op` calls. Nothing can feed them."""
    nodes = inner_nodes(op)
    return [Unfed(f"{node.name}:0", op, node) for node in nodes if node.op in PLACEHOLDERS]


class _Search:
    """A walk over tensors, ops and the insides of functions, by certain edges or by all."""

    def __init__(self, signature: Signature, *, certain: bool) -> None:
        self._fetches = signature.fetches
        self._certain = certain
        self._fed = set(signature.feeds)
        self._fetched = set(map(op_of, signature.fetches))
        self._conditions = Conditions(signature)
        self._function = functools.cache(Function)
        self._callees: dict[tf.Operation, list[Function]] = {}

    def unfed(self) -> list[Unfed]:
        found = {}
        for place in walk(self._unfed(self._fetches), self._edges):
            if isinstance(place, Inner):
                if place.node is not None and place.node.op in PLACEHOLDERS:
                    found[place.name] = Unfed(f"{place.name}:0", place.call, place.node)
            elif isinstance(place, tf.Operation) and place.type in PLACEHOLDERS:
                found[place.name] = Unfed(f"{place.name}:0", place)
        return [found[name] for name in sorted(found) if self._counts(found[name])]

    def _counts(self, unfed: Unfed) -> bool:
        """A placeholder in a branch or a loop fails only if that part runs."""
        if unfed.node is None:
            return not (self._certain and unfed.op.control_inputs)
        return not (self._certain and unfed.op.type in BRANCHES | LOOPS)

    def _unfed(self, places: Iterable[Any]) -> list[Any]:
        return [place for place in places if place not in self._fed]

    def _edges(self, place: Any) -> list[Any]:
        if isinstance(place, Inner):
            return self._from_inner(place)
        if isinstance(place, tf.Operation):
            return self._data_edges(place) + self._control_edges(place)
        op, index = place.op, place.value_index
        if op.type == "IdentityN":
            return [op, *self._unfed([op.inputs[index]])]
        if op.type in LOOPS:
            body = self._called(op)[0]
            return [op, Inner(op, body, body.arguments[index])]
        if op.type in CALLS and self._enters(op):
            return [op, *(Inner(op, f, f.results[index]) for f in self._called(op))]
        return [op]

    def _data_edges(self, op: tf.Operation) -> list[Any]:
        kind = op.type
        if kind in CALLS:
            return self._from_call(op)
        if self._certain:
            if kind in _FRAGILE or kind == "IdentityN":
                return []
            if any(map(self._slips_control, op.inputs)) and _may_fold(op):
                return []
            if kind in MERGES and not self._conditions.keeps_switches:
                return []
            if kind in _SELECTS and not self._conditions.varies(op.inputs[0]):
                return self._unfed([op.inputs[0]])
        return self._unfed(op.inputs)

    def _control_edges(self, op: tf.Operation) -> list[Any]:
        others = [
            other
            for other in op.control_inputs
            if other.type != "Placeholder" or other.outputs[0] not in self._fed
        ]
        if not self._certain or not others:
            return others
        if op.type in _FRAGILE | MERGES | CALLS:
            return []
        if self._behind_feeds:
            return [o for o in others if _is_kept(o) and o not in self._behind_feeds]
        return others if _is_kept(op) else [other for other in others if _is_kept(other)]

    def _from_call(self, op: tf.Operation) -> list[Any]:
        edges = self._unfed([op.inputs[0]]) if op.type in BRANCHES else []
        if op.type in LOOPS:
            edges.append(self._condition(op))
        if not self._certain:
            if op in self._fetched:  # It is not inlined, so its unused inputs stay.
                edges += self._unfed(op.inputs)
            edges += [Inner(op, f, name) for f in self._called(op) for name in f.effects]
        return edges

    def _from_inner(self, place: Inner) -> list[Any]:
        if place.node is not None:
            fragile = self._certain and place.node.op in _FRAGILE_IN_FUNCTIONS
            return [] if fragile else place.inputs(control=not self._certain)
        edges = self._unfed([place.argument])
        if place.call.type in LOOPS and self._enters(place.call):
            body = self._called(place.call)[0]
            edges.append(
                Inner(place.call, body, body.results[place.function.positions[place.name]])
            )
        return edges

    def _called(self, op: tf.Operation) -> list[Function]:
        """The functions that `op` calls; for a loop, its body and then its condition."""
        if op not in self._callees:
            names = called_functions(op.node_def)
            self._callees[op] = [self._function(op.graph, name) for name in names]
        return self._callees[op]

    def _condition(self, loop: tf.Operation) -> Inner:
        function = self._called(loop)[1]
        return Inner(loop, function, function.results[0])

    def _enters(self, call: tf.Operation) -> bool:
        """Whether the search goes into the branches or the body of `call`."""
        if self._certain and call.type in BRANCHES:
            return self._conditions.varies(call.inputs[0])
        if self._certain and call.type in LOOPS:
            return self._conditions.keeps_loop(self._condition(call))
        return True

    def _slips_control(self, tensor: tf.Tensor) -> bool:
        """Whether a control edge, in place of `tensor`, may fail to hold its inputs."""
        return tensor.op.type == "IdentityN" or tensor.op in self._behind_feeds

    @functools.cached_property
    def _behind_feeds(self) -> Collection[tf.Operation]:
        """The optimisers drop a control edge that another path implies, even one cut by a feed."""
        return upstream(t.op for t in self._fed if t.op.inputs or t.op.control_inputs)


def _may_fold(op: tf.Operation) -> bool:
    """Whether `op` may become a constant that only control edges tie to its inputs."""
    if op.type != "Mul":
        return op.type in _SHAPE_QUERIES
    constants = (tensor.op for tensor in op.inputs if tensor.op.type == "Const")
    return any(not tf.make_ndarray(constant.get_attr("value")).any() for constant in constants)


def _is_kept(op: tf.Operation) -> bool:
    return op.type == "NoOp" or is_stateful(op)
