"""Which placeholders a run needs and lacks, and whether that is certain.

TensorFlow optimises a graph before it runs it, and may drop the only path to a placeholder: the
branch behind a constant predicate, say. A need is certain if some path survives every such rewrite.
"""

import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from monitrain import graphs
from monitrain._tf.graph import function_def, is_stateful

PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2"})

_BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
_LOOPS = frozenset({"While", "StatelessWhile"})
_CALLS = _BRANCHES | _LOOPS | {"PartitionedCall", "StatefulPartitionedCall"}
_SELECTS = frozenset({"Select", "SelectV2"})
_MERGES = frozenset({"Merge", "RefMerge"})
_SWITCHES = frozenset({"Switch", "RefSwitch", "_SwitchN"})
_SHAPE_QUERIES = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
# The optimisers may remove these, or some of their inputs.
_FRAGILE = frozenset({"Pack", "Assert", "PlaceholderWithDefault"})
_FRAGILE_IN_FUNCTIONS = _FRAGILE | _CALLS | _SELECTS | _MERGES | {"IdentityN"}
# No optimiser can tell the result of these unless it knows every input.
_UNFOLDABLE = frozenset(
    {"Identity", "Squeeze", "Cast", "LogicalNot", "LoopCond", "Enter", "PlaceholderWithDefault"}
    | {"Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"}
)


class Unfed(NamedTuple):
    """A placeholder with no value. If it is a `node` inside a function, `op` calls the function."""

    name: str
    op: tf.Operation
    node: Any = None


class Needs(NamedTuple):
    certain: list[Unfed]
    doubtful: list[Unfed]


class _Inner(NamedTuple):
    """A node or argument of a function, as one op calls it."""

    call: tf.Operation
    function: str
    name: str


class _Function:
    def __init__(self, definition: Any) -> None:
        signature = definition.signature
        self.nodes = {node.name: node for node in definition.node_def}
        self.arguments = {argument.name: i for i, argument in enumerate(signature.input_arg)}
        self.results = [definition.ret[out.name].split(":")[0] for out in signature.output_arg]
        self.effects = list(definition.control_ret.values())


def unmet_needs(signature: graphs.Signature) -> Needs:
    if not any(op.type in PLACEHOLDERS or hidden_in(op) for op in _suspects(signature)):
        return Needs([], [])
    certain = _Search(signature, certain=True).unfed()
    names = {unfed.name for unfed in certain}
    possible = _Search(signature, certain=False).unfed()
    return Needs(certain, [unfed for unfed in possible if unfed.name not in names])


def hidden_in(op: tf.Operation) -> list[Unfed]:
    """The placeholders inside the functions that `op` calls. Nothing can feed them."""
    nodes = graphs.inner_nodes(op)
    return [Unfed(f"{node.name}:0", op, node) for node in nodes if node.op in PLACEHOLDERS]


def _suspects(signature: graphs.Signature) -> Iterator[tf.Operation]:
    kinds = PLACEHOLDERS | _CALLS
    return (op for op in signature.ops if op.type in kinds)


class _Search:
    """A walk over tensors, ops and the insides of functions, by certain edges or by all."""

    def __init__(self, signature: graphs.Signature, *, certain: bool) -> None:
        self._signature = signature
        self._certain = certain
        self._fed = set(signature.feeds)
        self._fetched = set(map(graphs.op_of, signature.fetches))
        self._functions: dict[str, _Function] = {}
        self._callees: dict[tf.Operation, list[str]] = {}

    def unfed(self) -> list[Unfed]:
        found = {}
        for place in graphs.walk(self._unfed(self._signature.fetches), self._edges):
            if isinstance(place, _Inner):
                node = self._functions[place.function].nodes.get(place.name)
                if node is not None and node.op in PLACEHOLDERS:
                    found[f"{node.name}:0"] = Unfed(f"{node.name}:0", place.call, node)
            elif isinstance(place, tf.Operation) and place.type in PLACEHOLDERS:
                found[f"{place.name}:0"] = Unfed(f"{place.name}:0", place)
        return [found[name] for name in sorted(found) if self._counts(found[name])]

    def _counts(self, unfed: Unfed) -> bool:
        """A placeholder in a branch or a loop fails only if that part runs."""
        if unfed.node is None:
            return not (self._certain and unfed.op.control_inputs)
        return not (self._certain and unfed.op.type in _BRANCHES | _LOOPS)

    def _unfed(self, places: Iterable[Any]) -> list[Any]:
        return [place for place in places if place not in self._fed]

    def _edges(self, place: Any) -> list[Any]:
        if isinstance(place, _Inner):
            return self._from_inner(place)
        if isinstance(place, tf.Operation):
            return self._data_edges(place) + self._control_edges(place)
        op, index = place.op, place.value_index
        if op.type == "IdentityN":
            return [op, *self._unfed([op.inputs[index]])]
        if op.type in _LOOPS:
            return [op, _Inner(op, self._called(op)[0], self._argument(op, index))]
        if op.type in _CALLS and self._enters(op):
            return [
                op,
                *(_Inner(op, f, self._functions[f].results[index]) for f in self._called(op)),
            ]
        return [op]

    def _data_edges(self, op: tf.Operation) -> list[Any]:
        kind = op.type
        if kind in _CALLS:
            return self._from_call(op)
        if self._certain:
            if kind in _FRAGILE or kind == "IdentityN":
                return []
            if any(map(self._slips_control, op.inputs)) and _may_fold(op):
                return []
            if kind in _MERGES and not self._switches_vary:
                return []
            if kind in _SELECTS and not self._varies(op.inputs[0]):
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
        if op.type in _FRAGILE | _MERGES | _CALLS:
            return []
        if self._behind_feeds:
            return [
                other for other in others if _is_kept(other) and other not in self._behind_feeds
            ]
        return others if _is_kept(op) else [other for other in others if _is_kept(other)]

    def _from_call(self, op: tf.Operation) -> list[Any]:
        edges = self._unfed([op.inputs[0]]) if op.type in _BRANCHES else []
        if op.type in _LOOPS:
            edges.append(self._condition(op))
        if not self._certain:
            if op in self._fetched:  # It is not inlined, so its unused inputs stay.
                edges += self._unfed(op.inputs)
            called = self._called(op)
            edges += [_Inner(op, f, name) for f in called for name in self._functions[f].effects]
        return edges

    def _from_inner(self, place: _Inner) -> list[Any]:
        call, function = place.call, self._functions[place.function]
        if place.name not in function.arguments:
            node = function.nodes[place.name]
            if self._certain and node.op in _FRAGILE_IN_FUNCTIONS:
                return []
            inputs = (name for name in node.input if not (self._certain and name[0] == "^"))
            return [place._replace(name=name.lstrip("^").split(":")[0]) for name in inputs]
        index = function.arguments[place.name]
        edges = self._unfed([call.inputs[index + (call.type in _BRANCHES)]])
        if call.type in _LOOPS and self._enters(call):
            body = self._called(call)[0]
            edges.append(_Inner(call, body, self._functions[body].results[index]))
        return edges

    def _called(self, op: tf.Operation) -> list[str]:
        """The functions that `op` calls; for a loop, its body and then its condition."""
        if op not in self._callees:
            if op.type in _LOOPS:
                names = [op.get_attr("body").name, op.get_attr("cond").name]
            else:
                names = graphs.called_functions(op.node_def)
            for name in set(names) - self._functions.keys():
                self._functions[name] = _Function(function_def(op.graph, name))
            self._callees[op] = names
        return self._callees[op]

    def _argument(self, loop: tf.Operation, index: int) -> str:
        return list(self._functions[self._called(loop)[0]].arguments)[index]

    def _condition(self, loop: tf.Operation) -> _Inner:
        name = self._called(loop)[1]
        return _Inner(loop, name, self._functions[name].results[0])

    def _enters(self, call: tf.Operation) -> bool:
        """Whether the search goes into the branches or the body of `call`."""
        if not self._certain or call.type not in _BRANCHES | _LOOPS:
            return True
        if call.type in _BRANCHES:
            return self._varies(call.inputs[0])
        start = self._condition(call)
        function = self._functions[start.function]

        def operands(name: Any) -> list[Any]:
            node = function.nodes.get(name)
            return [i.split(":")[0] for i in node.input] if node and node.op in _UNFOLDABLE else []

        used = graphs.walk([start.name], operands).keys() & function.arguments.keys()
        return any(self._varies(call.inputs[function.arguments[name]]) for name in used)

    def _slips_control(self, tensor: tf.Tensor) -> bool:
        """Whether a control edge, in place of `tensor`, may fail to hold its inputs."""
        return tensor.op.type == "IdentityN" or tensor.op in self._behind_feeds

    def _varies(self, tensor: tf.Tensor) -> bool:
        """Whether the value of `tensor` is surely unknown until the step runs."""
        return tensor in self._fed or tensor.op in self._varying

    @functools.cached_property
    def _varying(self) -> Collection[tf.Operation]:
        def users(tensors: Iterable[tf.Tensor]) -> list[tf.Operation]:
            return [op for tensor in tensors for op in tensor.consumers() if op.type in _UNFOLDABLE]

        sources = [op for op in self._signature.ops if op.type in PLACEHOLDERS or _is_source(op)]
        return graphs.walk(sources + users(self._fed), lambda op: users(op.outputs))

    @functools.cached_property
    def _switches_vary(self) -> bool:
        return all(self._varies(op.inputs[1]) for op in self._signature.ops if op.type in _SWITCHES)

    @functools.cached_property
    def _behind_feeds(self) -> Collection[tf.Operation]:
        """The optimisers drop a control edge that another path implies, even one cut by a feed."""
        return graphs.upstream(t.op for t in self._fed if t.op.inputs or t.op.control_inputs)


def _may_fold(op: tf.Operation) -> bool:
    """Whether `op` may become a constant that only control edges tie to its inputs."""
    if op.type != "Mul":
        return op.type in _SHAPE_QUERIES
    constants = (tensor.op for tensor in op.inputs if tensor.op.type == "Const")
    return any(not tf.make_ndarray(constant.get_attr("value")).any() for constant in constants)


def _is_kept(op: tf.Operation) -> bool:
    return op.type == "NoOp" or is_stateful(op)


def _is_source(op: tf.Operation) -> bool:
    return is_stateful(op) and op.type not in _CALLS
