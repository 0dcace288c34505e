"""`XlaCall`: a function of a session's variables, compiled, with the means to undo each call."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from monitrain._tf.compiler import PreparedRun, private_scope
from monitrain.compiler.backends.xla.flatten import FlatStep
from monitrain.compiler.draft import Draft
from monitrain.compiler.variables import assign_variable, read_variable, shape_of
from monitrain.graph import REF_VARIABLES, Signature, is_optimizer_update

# Given the variables' handles and the arguments. Its first result is whether all checks passed.
Body = Callable[..., list[tf.Tensor]]


_MAX_PACKED = 8192  # Elements. Smaller variables are fetched as one vector, which saves ops.


class Outcome(NamedTuple):
    """What a call did.

    Attributes:
        checks_passed: Whether the CPU kernels would have taken every input.
        is_sound: Whether, besides, no NaN or infinity arose in the variables.
        before: Gives what the written variables held before the call.
    """

    results: list[Any]
    checks_passed: bool
    is_sound: bool
    before: Callable[[], list[Any]]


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
        self._written, self._watched = written, _to_watch(written, flat)
        self._small = [op for op in written if _is_small(op)]
        self._large = [op for op in written if not _is_small(op)]
        self._scanned = [op for op in self._large if op in self._watched]
        variables = tuple(dict.fromkeys([*flat.variables, *written]))
        draft = Draft(session.graph, Signature((), variables))
        own = {op: draft.copy_of(op) for op in variables}
        with draft.graph.as_default():
            draft.feeds += [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in arguments]
            lent = {op: _borrower(op) for op in variables if op.type in REF_VARIABLES}
            used = own | lent

            def function(*given: tf.Tensor) -> list[tf.Tensor]:
                first = _packed(used[op] for op in self._small)
                handles = {value: used[op].outputs[0] for op, value in flat.variables.items()}
                results = body(handles, *given)
                return [first, _packed(used[op] for op in self._small), *results]

            before = [_snapshot(own[op]) for op in self._large]
            loans = [assign_variable(lent[op], own[op].outputs[0]) for op in lent]
            with tf.control_dependencies([*before, *loans]):
                results = tf.function(function, autograph=False, jit_compile=True)(*draft.feeds)
            with tf.control_dependencies(results[:1]):
                after = {op: read_variable(used[op]) for op in written}
            returns = [assign_variable(own[op], after[op]).op for op in written if op in lent]
        draft.fetches = [*before, *(after[op] for op in self._scanned), *results, *returns]
        endpoints = draft.install(session).endpoints(draft.feeds, draft.fetches)
        self._prepared = PreparedRun(session, endpoints, inline=not session.sess_str)

    def __call__(self, arguments: Sequence[Any]) -> Outcome:
        values = self._prepared.run(arguments)
        large, count = values[: len(self._large)], len(self._large) + len(self._scanned)
        scanned, (first, last, passed, *results) = values[len(large) : count], values[count:]

        def before() -> list[Any]:
            found = self._unpacked(first) | dict(zip(self._large, large, strict=True))
            return [found[op] for op in self._written]

        # NumPy looks for these many times faster than XLA does.
        is_sound = all(np.isfinite(value).all() for value in (last, *scanned))
        if not is_sound:
            after = self._unpacked(last) | dict(zip(self._scanned, scanned, strict=True))
            pairs = zip(self._written, before(), strict=True)
            is_sound = all(
                _stayed_finite(old, after[op]) for op, old in pairs if op in self._watched
            )
        return Outcome(results, bool(passed), bool(passed) and is_sound, before)

    def _unpacked(self, vector: np.ndarray) -> dict[tf.Operation, np.ndarray]:
        shapes = list(map(shape_of, self._small))
        parts = np.split(vector, np.cumsum([shape.num_elements() for shape in shapes], dtype=int))
        found = zip(self._small, parts, shapes, strict=False)
        return {op: part.reshape(shape.as_list()) for op, part, shape in found}


def _is_small(variable: tf.Operation) -> bool:
    size = shape_of(variable).num_elements()
    return variable.get_attr("dtype") == tf.float32 and size is not None and size <= _MAX_PACKED


def _packed(variables: Iterable[tf.Operation]) -> tf.Tensor:
    return tf.concat([tf.zeros([0]), *(tf.reshape(read_variable(op), [-1]) for op in variables)], 0)


def _snapshot(variable: tf.Operation) -> tf.Tensor:
    """A resource variable's read shares its memory, and XLA then writes elsewhere."""
    value = read_variable(variable)
    return tf.raw_ops.DeepCopy(x=value) if variable.type in REF_VARIABLES else value


def _borrower(variable: tf.Operation) -> tf.Operation:
    dtype, shape = variable.get_attr("dtype"), shape_of(variable)
    return tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=private_scope()).op


def _to_watch(variables: Sequence[tf.Operation], flat: FlatStep) -> set[tf.Operation]:
    """Which variables to search for NaN. One in an optimiser's slot reaches its weight at once."""
    updates = (node for node in flat.nodes if is_optimizer_update(node.kind))
    slots = {value.tensor.op for node in updates for value in node.inputs[1:] if value.is_variable}
    return {op for op in variables if op.get_attr("dtype").is_floating} - slots


def _stayed_finite(before: np.ndarray, after: np.ndarray) -> bool:
    """A variable may hold an infinity on purpose, such as the best loss so far."""
    finite = np.isfinite(after)
    return bool(finite.all() or finite.sum() >= np.isfinite(before).sum())
