"""`XlaCall`: a function of a session's variables, compiled, with the means to undo each call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from monitrain._tf.compiler import PreparedRun, private_scope
from monitrain.compiler.backends.xla.flatten import FlatStep
from monitrain.compiler.backends.xla.nodes import Value
from monitrain.compiler.draft import Draft
from monitrain.compiler.variables import assign_variable, read_variable
from monitrain.graph import REF_VARIABLES, Signature, is_optimizer_update

# Given the variables' handles and the arguments. Its first result is whether all checks passed.
Body = Callable[..., list[tf.Tensor]]


class Outcome(NamedTuple):
    """What a call did.

    Attributes:
        checks_passed: Whether the CPU kernels would have taken every input.
        is_sound: Whether, besides, no NaN or infinity arose in the variables.
        before: What the written variables held before the call.
    """

    results: list[Any]
    checks_passed: bool
    is_sound: bool
    before: list[Any]


class XlaCall:
    """`body`, which uses the variables of `flat` and changes at most those in `written`.

    XLA takes no reference variable, so each lends its value to a resource variable for the call.
    Between calls every variable is up to date.
    """

    def __init__(
        self,
        session: tf.compat.v1.Session,
        flat: FlatStep,
        written: Sequence[tf.Operation],
        body: Body,
        arguments: Sequence[tf.TensorSpec],
    ) -> None:
        draft = Draft(session.graph, Signature((), (*flat.variables, *written)))
        self._watched = _to_watch(written, flat)
        self._count = len(written)
        with draft.graph.as_default():
            draft.feeds += [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in arguments]
            own = {op: draft.copy_of(op) for op in (*flat.variables, *written)}
            lent = {op: _borrower(copy) for op, copy in own.items() if op.type in REF_VARIABLES}
            used = own | lent
            # A resource variable's read shares its memory, and XLA then writes elsewhere.
            before = [read_variable(own[op]) for op in written]
            before = [
                tf.raw_ops.DeepCopy(x=value) if op in lent else value
                for op, value in zip(written, before, strict=True)
            ]
            loans = [assign_variable(lent[op], read_variable(own[op])) for op in lent]
            handles: dict[Value, tf.Tensor] = {
                value: used[op].outputs[0] for op, value in flat.variables.items()
            }
            function = tf.function(
                lambda *given: body(dict(handles), *given), autograph=False, jit_compile=True
            )
            with tf.control_dependencies([*before, *loans]):
                results = function(*draft.feeds)
            with tf.control_dependencies(results):
                after = {op: read_variable(used[op]) for op in written}
            returns = [assign_variable(own[op], after[op]).op for op in written if op in lent]
        watched = [after[written[index]] for index in self._watched]
        draft.fetches = [*before, *watched, *results, *returns]
        endpoints = draft.install(session).endpoints(draft.feeds, draft.fetches)
        self._prepared = PreparedRun(session, endpoints, inline=not session.sess_str)

    def __call__(self, arguments: Sequence[Any]) -> Outcome:
        values = self._prepared.run(arguments)
        before, rest = values[: self._count], values[self._count :]
        passed, *results = rest[len(self._watched) :]
        # NumPy looks for these many times faster than XLA does.
        stayed_finite = map(_stayed_finite, (before[index] for index in self._watched), rest)
        return Outcome(results, bool(passed), bool(passed) and all(stayed_finite), before)


def _borrower(variable: tf.Operation) -> tf.Operation:
    dtype, shape = variable.get_attr("dtype"), tf.TensorShape(variable.get_attr("shape"))
    return tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=private_scope()).op


def _to_watch(variables: Sequence[tf.Operation], flat: FlatStep) -> list[int]:
    """Which variables to search for NaN. One in an optimiser's slot reaches its weight at once."""
    updates = (node for node in flat.nodes if is_optimizer_update(node.kind))
    slots = {value.tensor.op for node in updates for value in node.inputs[1:] if value.is_variable}
    return [
        index
        for index, variable in enumerate(variables)
        if variable.get_attr("dtype").is_floating and variable not in slots
    ]


def _stayed_finite(before: np.ndarray, after: np.ndarray) -> bool:
    """A variable may hold an infinity on purpose, such as the best loss so far."""
    finite = np.isfinite(after)
    return bool(finite.all() or finite.sum() >= np.isfinite(before).sum())
