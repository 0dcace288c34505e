"""Copies a run's ops into the function being traced, in a form that XLA compiles faithfully.

Calls and settled branches are inlined, random ops keep their numbers, and whatever a CPU kernel
would have refused becomes a check, since XLA drops assertions and clamps indices.
"""

import functools
import graphlib
from collections.abc import Collection, Iterator
from typing import Any

import tensorflow as tf

from monitrain._tf.engine import function_body
from monitrain.engine import xla_ops
from monitrain.graphs import Signature, is_write, upstream

# A value is a tensor or, for the optionals that carry a branch's results to its gradient, a list.
Values = dict[tf.Tensor, Any]

_DEAD = object()  # What a v1 `cond` gives the branch that is not taken.


class Translation:
    """Attributes:
    checks: Scalar booleans. If one is False, TensorFlow's kernels would have raised.
    written: The handles of the variables that the copied ops change.
    """

    def __init__(self) -> None:
        self.checks: list[tf.Tensor] = []
        self.written: dict[tf.Tensor, None] = {}

    def add_run(self, run: Signature, feeds: Values) -> Values:
        """Copy `run`, and map each of its tensors to the copy."""
        return self._copy_all(run.ops, feeds)

    def _copy_all(self, ops: Collection[tf.Operation], given: Values) -> Values:
        values = dict(given)
        dead = set()
        for op in _reads_first(ops, given):
            inputs = [values[tensor] for tensor in op.inputs]
            live = [value for value in inputs if value is not _DEAD]
            if op.type == "Merge" and live:
                (taken,) = live
                outputs = [taken, tf.constant([value is taken for value in inputs].index(True))]
            elif len(live) < len(inputs) or not dead.isdisjoint(op.control_inputs):
                dead.add(op)
                outputs = [_DEAD] * len(op.outputs)
            else:
                outputs = self._copy(op, inputs)
            for tensor, output in zip(op.outputs, outputs, strict=True):
                values.setdefault(tensor, output)
        return values

    def _copy(self, op: tf.Operation, inputs: list[Any]) -> list[Any]:
        self.checks += xla_ops.checks(op, inputs)
        match op.type:
            case "VarHandleOp":
                return list(op.outputs)
            case "NoOp" | "Assert":
                return []
            case _ if op.type in xla_ops.PASS_THROUGH:
                return inputs
            case "OptionalFromValue":
                return [inputs]
            case "OptionalNone":
                return [[]]
            case "OptionalGetValue":
                return inputs[0]
            case "Switch":
                taken = _settled(inputs[1])
                if taken is None:
                    raise ValueError(f"the branch that {op.name} takes varies")
                return [_DEAD, inputs[0]] if taken else [inputs[0], _DEAD]
            case "If" | "StatelessIf":
                return self._branch(op, inputs[0], inputs[1:])
            case "PartitionedCall" | "StatefulPartitionedCall":
                return self._inline(op, "f", inputs)
            case _ if op.type in xla_ops.RANDOM:
                return [xla_ops.draw(op, *inputs)]
        if is_write(op.type):
            self.written |= dict.fromkeys(
                mine
                for theirs, mine in zip(op.inputs, inputs, strict=True)
                if theirs.dtype == tf.resource
            )
        attrs = {name: value for name, value in op.node_def.attr.items() if name[0] != "_"}
        return tf.compat.v1.get_default_graph().create_op(op.type, inputs, attrs=attrs).outputs

    def _inline(self, op: tf.Operation, attr: str, inputs: list[Any]) -> list[Any]:
        body = function_body(op, attr)
        ops = upstream([*body.outputs, *body.control_outputs], body.inputs)
        values = self._copy_all(ops, dict(zip(body.inputs, inputs, strict=True)))
        return [values[tensor] for tensor in body.outputs]

    def _branch(self, op: tf.Operation, predicate: tf.Tensor, inputs: list[Any]) -> list[Any]:
        taken = _settled(predicate)
        if taken is not None:
            return self._inline(op, "then_branch" if taken else "else_branch", inputs)

        def branch(attr: str) -> list[Any]:
            inner = Translation()
            outputs = inner._inline(op, attr, inputs)
            self.written |= inner.written
            return [*outputs, inner.passed()]

        *outputs, passed = tf.cond(
            predicate, lambda: branch("then_branch"), lambda: branch("else_branch"), strict=True
        )
        self.checks.append(passed)
        return outputs

    def passed(self) -> tf.Tensor:
        """Whether every check holds."""
        return functools.reduce(tf.logical_and, self.checks, tf.constant(True))


def _settled(predicate: tf.Tensor) -> bool | None:
    value = tf.get_static_value(predicate)
    return None if value is None else bool(value)


def _reads_first(ops: Collection[tf.Operation], given: Values) -> Iterator[tf.Operation]:
    """Inputs before users, and each write as late as can be: the order in which a session,
    which reads variables as soon as it may, settles what the graph leaves open."""
    sorter: graphlib.TopologicalSorter[tf.Operation] = graphlib.TopologicalSorter()
    for op in ops:
        before = [tensor.op for tensor in op.inputs if tensor not in given] + op.control_inputs
        sorter.add(op, *(other for other in before if other in ops))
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
