"""`FusedLoop`: many steps in one call, on batches laid out ahead."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.compiler import PreparedRun
from monitrain._tf.graph import is_stateful
from monitrain.compiler.compiled import compile_loop
from monitrain.compiler.runner import Runner
from monitrain.graph import Signature, walk

_BUFFER_BYTES = 8 << 20
_MAX_STEPS = 256
_ALIGNMENT = 64  # TensorFlow copies a feed that is not aligned so.
_USES_UP_INPUTS = re.compile("Apply|Scatter|Gather|AssignAdd|AssignSub")


class CannotFuse(Exception):
    """The loop could not be built or compiled. No variable has changed."""


class FusedLoop:
    """Runs steps from `buffers`. The result does not depend on how the steps are cut into calls.

    Without `xla`, each run is the user's own graph on TensorFlow's own kernels, so it equals
    `Session.run` bit for bit. With it, a step that those kernels would refuse is handed to
    them, so it raises their error.

    Attributes:
        capacity: The most steps that a call takes.
        buffers: For each feed that is not constant, the array to fill in place. Row
            `i * len(runs) + r` is for run `r` of step `i`.
        completed: The whole steps that the latest call ran, also if it raised.
    """

    def __init__(
        self,
        session: tf.compat.v1.Session,
        runs: Sequence[Signature],
        shapes: Mapping[tf.Tensor, tuple[int, ...]],
        *,
        loss: tf.Tensor | None,
        xla: bool,
        constants: Mapping[tf.Tensor, np.ndarray] = {},
    ) -> None:
        self._runner = Runner(session)
        self._runs = runs
        self._constants = constants
        self._keeps_feeds = any(map(_may_keep_a_feed, runs))
        self._loss = loss
        self._loss_index = next((i for i, f in enumerate(runs[-1].fetches) if f is loss), None)
        varying = {
            feed: shapes[feed] for run in runs for feed in run.feeds if feed not in constants
        }
        step_bytes = len(runs) * sum(
            math.prod(shape) * np.dtype(feed.dtype.as_numpy_dtype).itemsize
            for feed, shape in varying.items()
        )
        self.capacity = min(_MAX_STEPS, max(1, _BUFFER_BYTES // max(1, step_bytes)))
        self.buffers = {
            feed: _aligned((self.capacity * len(runs), *shape), feed.dtype.as_numpy_dtype)
            for feed, shape in varying.items()
        }
        self.completed = 0
        self._compiled = None
        if xla:
            try:
                self._compiled = compile_loop(session, runs, self.buffers, constants, loss)
                self._run_compiled(self._compiled, 0)
            except Exception as error:  # Tracing and compiling fail in many ways, all harmless.
                message = error.message if isinstance(error, tf.errors.OpError) else error
                raise CannotFuse(f"XLA cannot compile the step: {message}") from error

    def run(self, steps: int) -> tuple[int, Any]:
        """Run the first `steps` steps, or up to the first whose loss is NaN or infinite.

        Returns how many ran, and the loss of the last (None if there is none).
        """
        if not 0 <= steps <= self.capacity:
            raise ValueError(f"steps must be from 0 to {self.capacity}, not {steps}.")
        self.completed = 0
        loss = None
        while self._goes_on(steps, loss):
            if self._compiled:
                loss = self._run_compiled(self._compiled, steps)
            if self._goes_on(steps, loss):
                loss = self._run_plain()
        return self.completed, loss

    def _goes_on(self, steps: int, loss: Any) -> bool:
        return self.completed < steps and (loss is None or math.isfinite(loss))

    def _run_plain(self) -> Any:
        for row, run in enumerate(self._runs, self.completed * len(self._runs)):
            values = [
                self.buffers[feed][row, ...] if feed in self.buffers else self._constants[feed]
                for feed in run.feeds
            ]
            if self._keeps_feeds:
                values = [value.copy() for value in values]
            results = self._runner.run(run, values)
        self.completed += 1
        return None if self._loss_index is None else results[self._loss_index]

    def _run_compiled(self, compiled: PreparedRun, stop: int) -> Any:
        bounds = np.array(self.completed, np.int32), np.array(stop, np.int32)
        reached, loss = compiled.run([*bounds, *self.buffers.values()])
        self.completed = int(reached)
        return None if self._loss is None else self._loss.dtype.as_numpy_dtype(loss)


def _may_keep_a_feed(run: Signature) -> bool:
    """A variable that is assigned a feed goes on using its memory, which the next batch reuses."""
    keepers = [op for op in run.ops if is_stateful(op) and not _USES_UP_INPUTS.search(op.type)]
    reached = walk(keepers, lambda op: [tensor.op for tensor in op.inputs])
    return any(feed.op in reached for feed in run.feeds)


def _aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    if np.dtype(dtype).hasobject:
        return np.full(shape, b"", dtype)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
