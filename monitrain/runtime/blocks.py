"""Chooses the block that runs a step, and keeps every step's arithmetic the same.

XLA rounds differently from TensorFlow's kernels. For a resume to be exact whatever the hooks'
intervals, whether a step is compiled must depend on nothing but its number and its shapes. So a
step that a hook watches is compiled too, and the hook's fetches are computed just before it.
"""

import contextlib
import functools
import logging
import time
from typing import Any, NamedTuple

import tensorflow as tf

from monitrain.compiler.block import Block
from monitrain.compiler.runner import Runner
from monitrain.compiler.step import Step
from monitrain.feeds import Prepared
from monitrain.graph import Signature, changes_state, state_read, state_written
from monitrain.runtime.saved_plan import SavedPlan

logger = logging.getLogger("monitrain")

_BLOCK_SECS = 0.1  # Signals and timed hooks wait for the end of a block.


class HooksPart(NamedTuple):
    """What hooks added to a step, as a run of its own.

    Attributes:
        updates: Whether it also makes some of the step's updates, which must then be undone.
    """

    signature: Signature
    updates: bool


def hooks_part(step: Signature, watched: Signature) -> HooksPart | None:
    """None if the hooks feed the step or change what it reads: then they are part of it."""
    if set(watched.feeds) != set(step.feeds):
        return None
    own = set(step.fetches)
    apart = Signature(watched.feeds, tuple(f for f in watched.fetches if f not in own))
    if state_written(op for op in apart.ops if op not in step.ops) & state_read(step.ops):
        return None
    return HooksPart(apart, any(op in step.ops and changes_state(op) for op in apart.ops))


class Blocks:
    """The blocks of one session: plain ones, then compiled ones after the step `compile_from`.

    Attributes:
        compiled_steps: How many steps XLA has run.
    """

    def __init__(
        self, session: tf.compat.v1.Session, step: Step, compile_from: float, saved: SavedPlan
    ) -> None:
        self.step, self.compiled_steps = step, 0
        self._session, self._compile_from, self._saved = session, compile_from, saved
        self._runner = Runner(session)
        self._block: Block | None = None
        self._compiled = False
        self._length, self._began = 1, 0.0
        self._hooks_part = functools.lru_cache(maxsize=64)(self._study)

    def at(self, step: int) -> Block:
        """The block for the step that follows `step`."""
        compiled = self._compiles(step)
        if self._block is None or compiled != self._compiled:
            verify = not self._saved.verified
            self._block = Block(self._session, self.step, compiled=compiled, verify=verify)
            self._compiled = compiled
        return self._block

    def room(self, step: int, most: float) -> int:
        """How many steps, of at most `most`, the next block may take."""
        capacity = self.at(step).capacity
        if step < self._compile_from:
            most = min(most, self._compile_from - step)
        self._began = time.perf_counter()
        return int(min(most, capacity, self._length))

    def run(self, block: Block, steps: int) -> Any:
        """Run steps from the buffers of `block`, and return the last one's loss."""
        before = block.compiled_steps
        try:
            return block.run(steps)[1]
        finally:
            self.compiled_steps += block.compiled_steps - before
            self._saved.verified |= block.compiled_steps > 0
            if block.fallback and not self._saved.fallback:
                logger.info("Steps are not compiled. %s", block.fallback)
                self._saved.fallback = block.fallback

    def pace(self, steps: int) -> None:
        """Size the next block by how long this one took. That changes no result."""
        fitting = steps * _BLOCK_SECS / (time.perf_counter() - self._began)
        self._length = max(1, min(int(fitting), 4 * self._length))

    def lay_out(self, step: int, watched: Prepared, options: Any, metadata: Any) -> Any:
        """Put a watched step in the block, and return the hooks' results by fetch.

        Returns None, and does nothing, if this step is not one to compile.
        """
        if not self._compiles(step):
            return None
        part, shapes = self._hooks_part(watched.signature)
        if part is None or [value.shape for value in watched.values] != shapes:
            return None
        block = self.at(step)
        for feed, value in zip(watched.signature.feeds, watched.values, strict=True):
            if (rows := block.buffers.get(feed)) is not None:
                rows[0] = value
        if options is not None:  # A trace must show the whole step.
            part = HooksPart(watched.signature, updates=True)
        if not part.signature.fetches:
            return {}
        with block.undoing() if part.updates else contextlib.nullcontext():
            values = self._runner.run(part.signature, watched.values, options, metadata)
        return dict(zip(map(id, part.signature.fetches), values, strict=True))

    def _compiles(self, step: int) -> bool:
        return step >= self._compile_from and not self._saved.fallback

    def _study(self, watched: Signature) -> tuple[HooksPart | None, list[Any]]:
        shapes = [self.step.shapes.get(feed) for feed in watched.feeds]
        return hooks_part(self.step.runs[-1], watched), shapes
