"""`Block`: many steps in one call, on batches laid out ahead."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.graph import is_stateful
from monitrain.compiler import reading, serial
from monitrain.compiler.agreement import first_difference, nudge
from monitrain.compiler.backends.xla.loop import XlaLoop
from monitrain.compiler.pulling import Batch, Puller
from monitrain.compiler.runner import Runner
from monitrain.compiler.step import Step
from monitrain.compiler.variables import WrittenVariables, written_by
from monitrain.graph import Signature, walk

_BUFFER_BYTES = 8 << 20
_MAX_STEPS = 256
_ALIGNMENT = 64  # TensorFlow copies a feed that is not aligned so.
_USES_UP_INPUTS = re.compile("Apply|Scatter|Gather|AssignAdd|AssignSub")


class Block:
    """Runs steps from `buffers`. The result does not depend on how the steps are cut into calls.

    A plain step is what `Runner` does. A compiled step that meets a bad input, or makes a NaN or
    an infinity, is undone and run plainly too. So an error or a divergence is always the plain
    kernels' own.

    A block of compiled or small steps takes the batches of the graph's iterators itself, never more
    than it is asked to run. Any other leaves that to each step.

    Args:
        compiled: Whether to use XLA. The step's plan must allow it.
        verify: Whether to compare the first compiled step with the plain one.

    Attributes:
        capacity: The most steps that a call takes.
        buffers: For each feed that is not constant, the array to fill in place. Row
            `i * len(runs) + r` is for run `r` of step `i`.
        rows: The buffers, and those for the iterators' batches.
        step: The step as it is run, with those batches among its feeds.
        completed: The whole steps that the latest call ran, also if it raised.
        loss: That of the last of them.
        read_too_far: Whether a call that ended early had taken batches for later steps.
        compiled_steps: How many steps, over all calls, got their results from XLA.
        fallback: Why steps are run plainly from now on although `compiled` was set, or None.
    """

    def __init__(
        self, session: tf.compat.v1.Session, step: Step, *, compiled: bool, verify: bool
    ) -> None:
        self._runner = serial.runner_for(session, step, Runner(session))
        given = step.shapes
        step = reading.fed(step) if compiled else serial.with_input_fed(session, step)
        self._session, self.step, self._verify = session, step, verify
        self.puller = Puller(session, step.readers) if step.readers else None
        self._keeps_feeds = any(map(_may_keep_a_feed, step.runs))
        last = step.runs[-1].fetches
        self._loss_index = next((i for i, fetch in enumerate(last) if fetch is step.loss), None)
        feeds = (feed for run in step.runs for feed in run.feeds)
        shapes = {feed: step.shapes[feed] for feed in feeds if feed not in step.constants}
        step_bytes = len(step.runs) * sum(
            math.prod(shape) * np.dtype(feed.dtype.as_numpy_dtype).itemsize
            for feed, shape in shapes.items()
        )
        self.capacity = min(_MAX_STEPS, max(1, _BUFFER_BYTES // max(1, step_bytes)))
        self.rows = {
            feed: _aligned((self.capacity * len(step.runs), *shape), feed.dtype.as_numpy_dtype)
            for feed, shape in shapes.items()
        }
        self.buffers = {feed: rows for feed, rows in self.rows.items() if feed in given}
        self.completed = self.compiled_steps = 0
        self.loss: Any = None
        self.read_too_far = False
        self.fallback: str | None = None
        self._loop: XlaLoop | None = None
        if compiled:
            try:
                self._loop = XlaLoop(session, step, self.rows)
            except Exception as error:  # Tracing and compiling fail in many ways, all harmless.
                message = error.message if isinstance(error, tf.errors.OpError) else error
                self.fallback = f"XLA cannot compile the step: {message}"

    def run(self, steps: int, *, pulled: bool = False) -> tuple[int, Any]:
        """Run the first `steps` steps, or up to the first whose loss is NaN or infinite.

        A batch of unusual shape from an iterator is run plainly, and ends the call too. Returns
        how many steps ran, and the loss of the last (None if there is none).

        Args:
            pulled: Whether the iterators' batches are in `rows` already.
        """
        if not 0 <= steps <= self.capacity:
            raise ValueError(f"steps must be from 0 to {self.capacity}, not {steps}.")
        self.completed, self.loss = 0, None
        if pulled or self.puller is None:
            self._run_until(steps)
            return self.completed, self.loss
        try:
            with contextlib.closing(self.puller.fill(self.rows, steps)) as arrivals:
                for ready in arrivals:
                    if isinstance(ready, int):
                        self._run_until(ready)
                    else:
                        self.loss = self._run_plain(ready)
                        self.completed += 1
                    if self._diverged:
                        break
        finally:
            self.read_too_far |= self.puller.taken > self.completed
        return self.completed, self.loss

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """On leaving, put back every variable that the step writes."""
        before = self._variables.read()
        try:
            yield
        finally:
            self._variables.write(before)

    @functools.cached_property
    def _variables(self) -> WrittenVariables:
        return WrittenVariables(self._session, self.step)

    @property
    def _diverged(self) -> bool:
        return self.loss is not None and not math.isfinite(self.loss)

    def _run_until(self, stop: int) -> None:
        stride = stop
        while self.completed < stop and not self._diverged:
            count = 1
            if self._loop is None:
                self.loss = self._run_plain()
            elif self._verify:
                self.loss = self._run_both_ways(self._loop)
            else:
                count = min(stride, stop - self.completed)
                outcome = self._loop.run(self.completed, self.completed + count)
                if not outcome.is_sound:
                    # Go on one step at a time, up to the step that is to be compared.
                    self._variables.write(outcome.before())
                    self._verify, stride = count == 1, 1
                    continue
                (self.loss,) = outcome.results
                self.compiled_steps += count
            self.completed += count

    def _run_plain(self, batch: Batch | None = None) -> Any:
        runs, given = self.step.runs, {**self.step.constants, **(batch or {})}
        for row, run in enumerate(runs, self.completed * len(runs)):
            values = [
                given[feed] if feed in given else self.rows[feed][row, ...] for feed in run.feeds
            ]
            if self._keeps_feeds:
                values = [value.copy() for value in values]
            results = self._runner.run(run, values)
        return None if self._loss_index is None else results[self._loss_index]

    def _run_both_ways(self, loop: XlaLoop) -> Any:
        """Keep the compiled step if it agrees with the plain one. If not, stop compiling."""

        def results(loss: Any) -> list[np.ndarray]:
            return [*self._variables.read(), np.array(loss or 0.0, np.float32)]

        before = results(None)
        with self.undoing():
            outcome = loop.run(self.completed, self.completed + 1)
            compiled = results(outcome.results[0])
        plain_loss = self._run_plain()
        plain = results(plain_loss)
        differs = first_difference(before, plain, compiled)
        if differs is not None:
            with self.undoing(), contextlib.suppress(tf.errors.OpError):
                self._variables.write(nudge(before[:-1]))
                differs = first_difference(before, plain, compiled, results(self._run_plain()))
        if differs is None and outcome.checks_passed:
            self._variables.write(compiled[:-1])
            self._verify = False
            self.compiled_steps += 1
            return outcome.results[0]
        names = [*(variable.name for variable in written_by(self.step)), "the loss"]
        self._loop = None
        self.fallback = (
            "An op got a value that XLA and TensorFlow's own kernels treat differently."
            if differs is None
            else f"XLA and TensorFlow's own kernels gave different values for {names[differs]}."
        )
        return plain_loss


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
