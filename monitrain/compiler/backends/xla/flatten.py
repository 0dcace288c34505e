"""A step as a plain list of ops: calls inlined, fixed branches taken, and others computed both."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.compiler import function_body
from monitrain.compiler.backends.xla import ops, sparse
from monitrain.compiler.backends.xla.nodes import Finding, Guard, Node, Value
from monitrain.compiler.backends.xla.order import reads_first
from monitrain.compiler.step import Step
from monitrain.compiler.variables import VIEWS
from monitrain.graph import (
    MERGES,
    PLAIN_CALLS,
    REF_VARIABLES,
    SWITCHES,
    VARIABLES,
    Fetch,
    is_random_type,
    is_write,
    written_handles,
)

_FOLDED: dict[str, Callable[..., Any]] = {"Squeeze": bool, "LogicalNot": np.logical_not}
_UNEVEN = "has branches whose results differ in shape or kind. Give them the same, or feed it."
_STALE = (
    "reads part or a reshaped form of a reference variable that has been updated since. Create "
    "the variable with `use_resource=True`."
)


class FlatStep:
    """The ops of `step`, which must have no v1 loop, in an order in which they can run.

    Attributes:
        feeds: For each run, the values that it is fed.
        fetched: The value of each tensor that the last run fetches.
        variables: The value that stands for each variable, by its op.
        findings: What could not be flattened. Such a step must not be compiled.
    """

    def __init__(self, step: Step) -> None:
        self.nodes: list[Node] = []
        self.feeds: list[list[Value]] = []
        self.variables: dict[tf.Operation, Value] = {}
        self.findings: list[Finding] = []
        self._writes = collections.Counter[Value]()
        self._reads: dict[tuple[Value, int], Value] = {}
        self._views: dict[Value, tuple[Value, int]] = {}  # The variable, and its count of writes.
        for run in step.runs:
            fed = [Value(t, t not in step.constants, step.constants.get(t)) for t in run.feeds]
            self.feeds.append(fed)
            values = self._add(run.fetches, _by_name(run.feeds, fed), {})
        tensors = (fetch for fetch in run.fetches if not isinstance(fetch, tf.Operation))
        self.fetched = {tensor: self._read(values[tensor.name], tensor.op) for tensor in tensors}
        self.nodes = _needed(self.nodes, self.fetched.values())
        self.findings += sparse.pad_distinct_rows(self.nodes, self.fetched.values())

    def _add(self, fetches: Iterable[Fetch], given: dict[str, Any], outer: Guard) -> dict[str, Any]:
        """Add the nodes that `fetches` need, and map each tensor's name to its value."""
        values = dict(given)
        guards: dict[str, Guard | None] = {}  # Of tensors and ops. None if they never run.
        for op in reads_first(fetches, given):
            inputs = [values[tensor.name] for tensor in op.inputs]
            awaited = [guards.get(part.name, outer) for part in (*op.inputs, *op.control_inputs)]
            outputs, of_outputs = [None] * len(op.outputs), None
            if op.type in MERGES:
                outputs, guard = self._add_merge(op, inputs, awaited[: len(inputs)])
            elif (guard := _all_of(outer, *awaited)) is None:
                pass
            elif op.type in SWITCHES:
                outputs, of_outputs = [inputs[0]] * 2, self._cases(op, inputs[1], guard)
            else:
                outputs = self._add_op(op, inputs, guard)
            guards[op.name] = guard
            for index, (tensor, output) in enumerate(zip(op.outputs, outputs, strict=True)):
                if tensor.name not in given:
                    values[tensor.name] = output
                    guards[tensor.name] = of_outputs[index] if of_outputs else guard
        return values

    def _add_op(self, op: tf.Operation, inputs: list[Any], guard: Guard) -> list[Any]:
        match op.type:
            case "NoOp":
                return []
            case kind if kind in VARIABLES:
                return [self.variables.setdefault(op, Value(op.outputs[0], True, is_variable=True))]
            case "IsVariableInitialized" | "VarIsInitializedOp":  # If not, the call fails.
                return [Value(op.outputs[0], False, np.array(True))]
            # An optional carries a branch's results to its gradient. Here it is a list of them.
            case "OptionalFromValue" | "OptionalNone":
                return [inputs]
            case "OptionalGetValue" if isinstance(inputs[0], list):
                return inputs[0]
            case kind if kind in ops.PASS_THROUGH:
                return inputs
            case kind if kind in _FOLDED and op.outputs[0].dtype == tf.bool:
                if (known := _fixed(inputs[0])) is not None:
                    return [Value(op.outputs[0], False, np.array(_FOLDED[kind](known)))]
            case kind if kind in PLAIN_CALLS:
                return self._inline(op, "f", inputs, guard)
            case kind if kind in ops.IFS:
                return self._add_if(op, inputs[0], inputs[1:], guard)
            case kind if is_write(kind):
                return self._add_write(op, inputs, guard)
        return self._append(op, op.type, inputs[:1] if op.type == "Assert" else inputs, guard)

    def _append(self, op: tf.Operation, kind: str, inputs: list[Any], guard: Guard) -> list[Value]:
        inputs = [self._read(value, op) for value in tf.nest.flatten(inputs)]
        varies = is_random_type(kind) or (kind not in ops.SHAPES and any(v.varies for v in inputs))
        outputs = [Value(tensor, varies) for tensor in op.outputs]
        self.nodes.append(Node(op, kind, inputs, outputs, guard))
        if kind in VIEWS and inputs[0] in self._views:
            self._views.update(dict.fromkeys(outputs, self._views[inputs[0]]))
        return outputs

    def _add_write(self, op: tf.Operation, inputs: list[Any], guard: Guard) -> list[Value]:
        count = len(written_handles(op))
        inputs = inputs[:count] + [self._read(value, op) for value in inputs[count:]]
        self.nodes.append(Node(op, ops.ON_RESOURCES.get(op.type, op.type), inputs, [], guard))
        self._writes.update(inputs[:count])
        return inputs[:1] * len(op.outputs)

    def _read(self, value: Value, user: tf.Operation) -> Value:
        """A reference is not a copy: an op gets what the variable holds when that op runs."""
        if (seen := self._views.get(value)) and self._writes[seen[0]] != seen[1]:
            self.findings += [] if user.type in ops.SHAPES else [(user, _STALE)]
        if not (value.is_variable and value.tensor.op.type in REF_VARIABLES):
            return value
        if (now := (value, self._writes[value])) not in self._reads:
            read = self._reads[now] = Value(value.tensor, varies=True)
            self._views[read] = now
            self.nodes.append(Node(value.tensor.op, "ReadVariableOp", [value], [read], {}))
        return self._reads[now]

    def _inline(self, op: tf.Operation, attr: str, inputs: list[Any], guard: Guard) -> list[Any]:
        body = function_body(op, attr)
        wanted = [*body.outputs, *body.control_outputs]
        values = self._add(wanted, _by_name(body.inputs, inputs), guard)
        return [values[tensor.name] for tensor in body.outputs]

    def _cases(self, op: tf.Operation, condition: Value, guard: Guard) -> list[Guard | None]:
        """The guards of the branches for false and for true."""
        if (taken := _fixed(condition)) is not None:
            return [None, guard] if taken else [guard, None]
        condition = self._read(condition, op)
        if condition.tensor.dtype.base_dtype != tf.bool:
            self.findings.append((op, "has a condition that is no bool. Compare it with 0."))
        return [_all_of(guard, {condition: case}) for case in (False, True)]

    def _add_if(self, op: tf.Operation, condition: Value, inputs: Any, guard: Guard) -> list[Any]:
        cases = zip(("else_branch", "then_branch"), self._cases(op, condition, guard), strict=True)
        results = [self._inline(op, attr, inputs, case) for attr, case in cases if case is not None]
        if len(results) == 1:
            return results[0]
        choices = zip(op.outputs, *results, strict=True)
        return [self._choose(tensor, condition, both, guard) for tensor, *both in choices]

    def _add_merge(
        self, op: tf.Operation, inputs: list[Any], guards: list[Guard | None]
    ) -> tuple[list[Any], Guard | None]:
        live = [(index, guard) for index, guard in enumerate(guards) if guard is not None]
        if not live:
            return [None, None], None
        places = [Value(op.outputs[1], False, np.array(index)) for index, _ in live]
        (first, guard), (last, other) = live[0], live[-1]
        differing = {condition for condition, _ in guard.items() ^ other.items()}
        if len(live) != 2 or len(differing) != 1 or guard.keys() != other.keys():
            self.findings += [(op, _UNEVEN)] if len(live) > 1 else []
            return [inputs[first], places[0]], guard
        (condition,) = differing
        shared = {key: case for key, case in guard.items() if key is not condition}
        order = -1 if guard[condition] else 1
        choices = zip(op.outputs, ([inputs[first], inputs[last]], places), strict=True)
        return [self._choose(t, condition, both[::order], shared) for t, both in choices], shared

    def _choose(self, tensor: tf.Tensor, condition: Value, both: list[Any], guard: Guard) -> Any:
        """One of `both`, the results for false and for true."""
        if both[0] is both[1] or [] in both:
            return both[0] or both[1]
        if not tensor.dtype.base_dtype.is_numpy_compatible or tensor.dtype == tf.string:
            self.findings.append((tensor.op, _UNEVEN))
            return both[0]
        inputs = [self._read(value, tensor.op) for value in (condition, *both)]
        output = Value(tensor, any(value.varies for value in inputs))
        if output.varies and not inputs[1].tensor.shape.is_compatible_with(inputs[2].tensor.shape):
            self.findings.append((tensor.op, _UNEVEN))
        self.nodes.append(Node(tensor.op, "Merge", inputs, [output], guard))
        return output


def _needed(nodes: Sequence[Node], fetched: Iterable[Value]) -> list[Node]:
    """Leaves out the checks of shapes, which pass at every step if they pass at the first."""
    wanted, kept = set(fetched), []
    for node in reversed(nodes):
        deciding = node.outputs or [*node.inputs, *node.guard]
        if any(value.varies for value in deciding) or not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs, node.guard)
            kept.append(node)
    return kept[::-1]


def _all_of(*guards: Guard | None) -> Guard | None:
    """The guard that holds when all of `guards` do, or None if they never can."""
    merged: dict[Value, bool] = {}
    for guard in guards:
        if guard is None or any(merged.setdefault(c, case) != case for c, case in guard.items()):
            return None
    return merged


def _fixed(condition: Value) -> bool | None:
    """The condition, if it is a constant or a feed such as `training`."""
    value = condition.fed
    if value is None and not condition.varies and condition.tensor.op.type == "Const":
        value = tf.get_static_value(condition.tensor)
    return None if value is None or np.ndim(value) else bool(value)


def _by_name(tensors: Iterable[tf.Tensor], values: Iterable[Any]) -> dict[str, Any]:
    """A function's tensors cannot be hashed, so names stand for them."""
    return {tensor.name: value for tensor, value in zip(tensors, values, strict=True)}
