"""A step as a plain list of ops, with calls inlined and fixed branches already taken."""

import dataclasses
import graphlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.compiler import function_body
from monitrain.compiler.backends.xla.ops import IFS, PASS_THROUGH, SHAPES
from monitrain.compiler.step import Step
from monitrain.graph import PLAIN_CALLS, Fetch, is_write, op_of, walk

_DEAD = object()  # What a v1 `cond` gives the branch that is not taken.


@dataclasses.dataclass(eq=False)
class Value:
    """One computation of `tensor`. A function that is called twice gives two.

    Attributes:
        varies: Whether it can change from step to step.
        fed: For a feed that is the same at every step, its value.
    """

    tensor: tf.Tensor
    varies: bool
    fed: np.ndarray | None = None


@dataclasses.dataclass(eq=False)
class Node:
    """One execution of `op`. An `If` whose condition is not fixed has two `branches`."""

    op: tf.Operation
    inputs: list[Value]
    outputs: list[Value]
    branches: Sequence["Branch"] = ()


@dataclasses.dataclass(eq=False)
class Branch:
    nodes: list[Node]
    results: list[Any]


class FlatStep:
    """The ops of `step`, which must have no v1 loop, in an order in which they can run.

    Attributes:
        feeds: For each run, the values that it is fed.
        fetched: The value of each tensor that the last run fetches.
    """

    def __init__(self, step: Step) -> None:
        self.nodes: list[Node] = []
        self.feeds: list[list[Value]] = []
        self._handles: dict[str, list[Value]] = {}
        for run in step.runs:
            fed = [Value(t, t not in step.constants, step.constants.get(t)) for t in run.feeds]
            self.feeds.append(fed)
            values = self._add(run.fetches, _by_name(run.feeds, fed), self.nodes)
        self.fetched = {f: values[f.name] for f in run.fetches if not isinstance(f, tf.Operation)}

    def all_nodes(self) -> Iterator[Node]:
        """The nodes, each after those in its branches."""

        def within(nodes: list[Node]) -> Iterator[Node]:
            for node in nodes:
                for branch in node.branches:
                    yield from within(branch.nodes)
                yield node

        return within(self.nodes)

    def _add(self, fetches: Iterable[Fetch], given: dict[str, Any], nodes: list[Node]) -> Any:
        """Append what `fetches` need to `nodes`, and map each tensor's name to its value."""
        values = dict(given)
        dead: set[tf.Operation] = set()
        for op in _reads_first(fetches, given):
            inputs = [values[tensor.name] for tensor in op.inputs]
            live = [index for index, value in enumerate(inputs) if value is not _DEAD]
            if op.type == "Merge" and len(live) == 1:
                outputs = [inputs[live[0]], Value(op.outputs[1], False, np.array(live[0]))]
            elif len(live) < len(inputs) or not dead.isdisjoint(op.control_inputs):
                dead.add(op)
                outputs = [_DEAD] * len(op.outputs)
            else:
                outputs = self._add_op(op, inputs, nodes)
            for tensor, output in zip(op.outputs, outputs, strict=True):
                values.setdefault(tensor.name, output)
        return values

    def _add_op(self, op: tf.Operation, inputs: list[Any], nodes: list[Node]) -> list[Any]:
        match op.type:
            case "NoOp":
                return []
            case "VarHandleOp":
                if op.name not in self._handles:
                    self._handles[op.name] = _append(op, [], self.nodes)
                return self._handles[op.name]
            # An optional carries a branch's results to its gradient. Here it is a list of them.
            case "OptionalFromValue" | "OptionalNone":
                return [inputs]
            case "OptionalGetValue" if isinstance(inputs[0], list):
                return inputs[0]
            case "Switch" if (taken := _fixed(inputs[1])) is not None:
                return [_DEAD, inputs[0]] if taken else [inputs[0], _DEAD]
            case kind if kind in PASS_THROUGH:
                return inputs
            case kind if kind in PLAIN_CALLS:
                return self._inline(op, "f", inputs, nodes)
            case kind if kind in IFS:
                return self._add_if(op, inputs[0], inputs[1:], nodes)
        return _append(op, inputs, nodes)

    def _inline(self, op: tf.Operation, attr: str, inputs: list[Any], nodes: list[Node]) -> Any:
        body = function_body(op, attr)
        wanted = [*body.outputs, *body.control_outputs]
        values = self._add(wanted, _by_name(body.inputs, inputs), nodes)
        return [values[tensor.name] for tensor in body.outputs]

    def _add_if(self, op: tf.Operation, condition: Value, inputs: Any, nodes: list[Node]) -> Any:
        if (taken := _fixed(condition)) is not None:
            return self._inline(op, "then_branch" if taken else "else_branch", inputs, nodes)
        branches = []
        for attr in ("then_branch", "else_branch"):
            inner: list[Node] = []
            branches.append(Branch(inner, self._inline(op, attr, inputs, inner)))
        outputs = [Value(tensor, varies=True) for tensor in op.outputs]
        nodes.append(Node(op, [condition], outputs, branches))
        return outputs


def _append(op: tf.Operation, inputs: list[Any], nodes: list[Node]) -> list[Value]:
    inputs = tf.nest.flatten(inputs)
    varies = op.type == "VarHandleOp" or (op.type not in SHAPES and any(v.varies for v in inputs))
    nodes.append(Node(op, inputs, [Value(tensor, varies) for tensor in op.outputs]))
    return nodes[-1].outputs


def _fixed(condition: Value) -> bool | None:
    """The condition, if it is a constant or a feed such as `training`."""
    value = condition.fed
    if value is None and not condition.varies and condition.tensor.op.type == "Const":
        value = tf.get_static_value(condition.tensor)
    return None if value is None or np.ndim(value) else bool(value)


def _by_name(tensors: Iterable[tf.Tensor], values: Iterable[Any]) -> dict[str, Any]:
    """A function's tensors cannot be hashed, so names stand for them."""
    return {tensor.name: value for tensor, value in zip(tensors, values, strict=True)}


def _reads_first(fetches: Iterable[Fetch], given: dict[str, Any]) -> Iterator[tf.Operation]:
    """Inputs before their users, and each write as late as can be.

    Where the graph leaves the order open, a session reads a variable as soon as it may.
    """
    sorter: graphlib.TopologicalSorter[tf.Operation] = graphlib.TopologicalSorter()

    def is_needed(op: tf.Operation) -> bool:
        return op.type != "Placeholder" or op.outputs[0].name not in given

    def edges(op: tf.Operation) -> list[tf.Operation]:
        before = [tensor.op for tensor in op.inputs if tensor.name not in given]
        before += filter(is_needed, op.control_inputs)
        sorter.add(op, *before)
        return before

    walk(filter(is_needed, (op_of(fetch) for fetch in fetches if fetch.name not in given)), edges)
    sorter.prepare()
    writes: list[tf.Operation] = []
    while sorter.is_active():
        ready = sorter.get_ready()
        writes += [op for op in ready if is_write(op.type)]
        batch = [op for op in ready if not is_write(op.type)]
        if not batch:
            batch, writes = writes, []
        yield from batch
        sorter.done(*batch)
