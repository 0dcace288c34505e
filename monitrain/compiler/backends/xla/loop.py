"""`XlaLoop`: a step, compiled as a loop over the rows of some buffers."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from monitrain._tf.compiler import PreparedRun
from monitrain.compiler.backends.xla.flatten import FlatStep
from monitrain.compiler.backends.xla.translate import tensor_of, translate
from monitrain.compiler.draft import Draft
from monitrain.compiler.step import Step
from monitrain.compiler.variables import read_variable, written_by
from monitrain.graph import Signature, is_optimizer_update


class Outcome(NamedTuple):
    """What a call of the loop did.

    Attributes:
        loss: That of the last step that ran, or None if the step has none.
        checks_passed: Whether the CPU kernels would have taken every input.
        is_sound: Whether, besides, no NaN or infinity arose in the loss or the variables. If so,
            all steps ran.
        before: What the variables of `written_by(step)` held before the call.
    """

    loss: Any
    checks_passed: bool
    is_sound: bool
    before: list[Any]


class XlaLoop:
    """Compiles `step`, which must have no obstacles. Making one changes no variable."""

    def __init__(
        self, session: tf.compat.v1.Session, step: Step, buffers: Mapping[tf.Tensor, np.ndarray]
    ) -> None:
        self._step, self._buffers, self._flat = step, buffers, FlatStep(step)
        handles = [node.outputs[0] for node in self._flat.nodes if node.op.type == "VarHandleOp"]
        draft = Draft(session.graph, Signature((), tuple(value.tensor for value in handles)))
        self._handles = dict(zip(handles, draft.fetches, strict=True))
        variables = written_by(step)
        written = list(map(draft.copy_of, variables))
        self._watched = _to_watch(variables, self._flat)
        with draft.graph.as_default():
            draft.feeds += [tf.compat.v1.placeholder(tf.int32, []) for _ in ("start", "stop")]
            draft.feeds += [tf.compat.v1.placeholder(t.dtype, b.shape) for t, b in buffers.items()]
            # A read shares the variable's memory, and the loop then writes elsewhere.
            before = list(map(read_variable, written))
            function = tf.function(self._loop, autograph=False, jit_compile=True)
            with tf.control_dependencies(before):
                loss, passed = function(*draft.feeds)
            with tf.control_dependencies([loss]):
                after = [read_variable(written[index]) for index in self._watched]
        draft.fetches = [loss, passed, *after, *before]
        endpoints = draft.install(session).endpoints(draft.feeds, draft.fetches)
        self._prepared = PreparedRun(session, endpoints, inline=not session.sess_str)
        self.run(0, 0)

    def run(self, start: int, stop: int) -> Outcome:
        """Run steps `start` to `stop` of the buffers. A call that is not sound may end early."""
        bounds = np.array(start, np.int32), np.array(stop, np.int32)
        loss, passed, *values = self._prepared.run([*bounds, *self._buffers.values()])
        after, before = values[: len(self._watched)], values[len(self._watched) :]
        # NumPy looks for these many times faster than XLA does.
        stayed_finite = map(_stayed_finite, (before[index] for index in self._watched), after)
        is_sound = bool(passed) and math.isfinite(loss) and all(stayed_finite)
        loss = None if self._step.loss is None else self._step.loss.dtype.as_numpy_dtype(loss)
        return Outcome(loss, bool(passed), is_sound, before)

    def _loop(self, start: tf.Tensor, stop: tf.Tensor, *buffers: tf.Tensor) -> list[tf.Tensor]:
        """The last loss, and whether all checks passed."""
        rows = dict(zip(map(id, self._buffers), buffers, strict=True))
        _, loss, passed = tf.while_loop(
            lambda number, loss, passed: (number < stop) & tf.math.is_finite(loss) & passed,
            lambda number, *_: (number + 1, *self._one_step(number, rows)),
            (start, tf.zeros([], tf.float64), True),
        )
        return [loss, passed]

    def _one_step(self, number: tf.Tensor, rows: dict[int, tf.Tensor]) -> list[tf.Tensor]:
        flat, tensors = self._flat, dict(self._handles)
        for index, fed in enumerate(flat.feeds):
            row = number * len(flat.feeds) + index
            tensors |= {v: tf.gather(rows[id(v.tensor)], row) for v in fed if v.varies}
        passed = translate(flat.nodes, tensors)
        loss = 0 if self._step.loss is None else tensor_of(flat.fetched[self._step.loss], tensors)
        return [tf.cast(tf.reshape(loss, []), tf.float64), passed]


def _to_watch(variables: list[tf.Operation], flat: FlatStep) -> list[int]:
    """Which variables to search for NaN. One in an optimiser's slot reaches its weight at once."""
    updates = (node for node in flat.all_nodes() if is_optimizer_update(node.op.type))
    slots = {
        v.tensor.op for node in updates for v in node.inputs[1:] if v.tensor.dtype == tf.resource
    }
    return [
        index
        for index, variable in enumerate(variables)
        if variable.get_attr("dtype").is_floating and variable not in slots
    ]


def _stayed_finite(before: np.ndarray, after: np.ndarray) -> bool:
    """A variable may hold an infinity on purpose, such as the best loss so far."""
    finite = np.isfinite(after)
    return bool(finite.all() or finite.sum() >= np.isfinite(before).sum())
