"""Copies a run's ops into the function being traced, in a form that XLA compiles faithfully.

Calls and settled branches are inlined, and whatever a CPU kernel would have refused becomes a
check, since XLA drops assertions and clamps indices.
"""

import functools
import graphlib
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from monitrain._tf.compiler import function_body
from monitrain.compiler import xla_ops
from monitrain.graph import Fetch, is_write, op_of, walk

# By name, as a function's tensors cannot be hashed. A value is a tensor or, for the optionals that
# carry a branch's results to its gradient, a list.
Values = dict[str, Any]

_DEAD = object()  # What a v1 `cond` gives the branch that is not taken.


class Translation:
    """Ops copied one after another. The tracer orders the uses of a variable as they are added."""

    def __init__(self) -> None:
        self._checks: list[tf.Tensor] = []
        self.writes = False

    def passed(self) -> tf.Tensor:
        """Whether TensorFlow's own kernels would have run every op so far without an error."""
        return functools.reduce(tf.logical_and, self._checks, tf.constant(True))

    def add(self, fetches: Iterable[Fetch], given: Values) -> Values:
        """Copy what `fetches` need, with `given` fed. Map each tensor to its copy."""
        values = dict(given)
        dead: set[tf.Operation] = set()
        for op in _reads_first(fetches, given):
            inputs = [values[tensor.name] for tensor in op.inputs]
            live = [index for index, value in enumerate(inputs) if value is not _DEAD]
            if op.type == "Merge" and live:
                (taken,) = live
                outputs = [inputs[taken], tf.constant(taken)]
            elif len(live) < len(inputs) or not dead.isdisjoint(op.control_inputs):
                dead.add(op)
                outputs = [_DEAD] * len(op.outputs)
            else:
                outputs = self._copy(op, inputs)
            for tensor, output in zip(op.outputs, outputs, strict=True):
                values.setdefault(tensor.name, output)
        return values

    def _copy(self, op: tf.Operation, inputs: list[Any]) -> list[Any]:
        self._checks += xla_ops.checks(op, inputs)
        self.writes |= is_write(op.type)
        match op.type:
            case "VarHandleOp":
                return list(op.outputs)
            case "NoOp" | "Assert":
                return []
            case "OptionalFromValue" | "OptionalNone":
                return [inputs]
            case "OptionalGetValue":
                return inputs[0]
            case "Switch":
                taken = tf.get_static_value(inputs[1])
                if taken is None:
                    raise ValueError(f"the branch that {op.name} takes varies")
                return [_DEAD, inputs[0]] if taken else [inputs[0], _DEAD]
            case kind if kind in xla_ops.PASS_THROUGH:
                return inputs
            case kind if kind in xla_ops.BRANCHES:
                return self._branch(op, inputs[0], inputs[1:])
            case kind if kind in xla_ops.CALLS:
                return self._inline(op, "f", inputs)
        return xla_ops.rebuild(op, inputs)

    def _inline(self, op: tf.Operation, attr: str, inputs: list[Any]) -> list[Any]:
        body = function_body(op, attr)
        values = self.add([*body.outputs, *body.control_outputs], by_name(body.inputs, inputs))
        return [values[tensor.name] for tensor in body.outputs]

    def _branch(self, op: tf.Operation, predicate: tf.Tensor, inputs: list[Any]) -> list[Any]:
        taken = tf.get_static_value(predicate)
        if taken is not None:
            return self._inline(op, "then_branch" if taken else "else_branch", inputs)

        def branch(attr: str) -> list[Any]:
            inner = Translation()
            outputs = inner._inline(op, attr, inputs)
            self.writes |= inner.writes
            return [*outputs, inner.passed()]

        *outputs, passed = tf.cond(
            predicate, lambda: branch("then_branch"), lambda: branch("else_branch")
        )
        self._checks.append(passed)
        return outputs


def by_name(tensors: Iterable[tf.Tensor], values: Iterable[Any]) -> Values:
    return {tensor.name: value for tensor, value in zip(tensors, values, strict=True)}


def _reads_first(fetches: Iterable[Fetch], given: Values) -> Iterator[tf.Operation]:
    """Inputs before their users, and each write as late as can be.

    A session reads a variable as soon as it may, and so settles what the graph leaves open.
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
