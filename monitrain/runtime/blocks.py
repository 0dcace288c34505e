"""Chooses the block that runs a step, and keeps every step's arithmetic the same.

XLA rounds differently from TensorFlow's kernels. For a resume to be exact whatever the hooks'
intervals, whether a step is compiled must depend on nothing but its number and its shapes. So a
step that a hook watches is compiled too, and the hook's fetches are computed just before it.
"""

import contextlib
import copy
import functools
import logging
import time
from typing import Any, NamedTuple

import tensorflow as tf

from monitrain.compiler.block import Block
from monitrain.compiler.reading import outputs_of
from monitrain.compiler.runner import Runner
from monitrain.compiler.step import Step
from monitrain.compiler.variables import reference_behind
from monitrain.feeds import Prepared
from monitrain.graph import Signature, changes_state, state_read, state_written
from monitrain.runtime.saved_plan import SavedPlan

logger = logging.getLogger("monitrain")

_BLOCK_SECS = 0.1  # Signals and timed hooks wait for the end of a block.


class HooksPart(NamedTuple):
    """What hooks added to a step, as a run of its own.

    Attributes:
        updates: Whether it also makes some of the step's updates, which must then be undone.
        after: Fetches of the reference variables that the step updates, which show the new value.
    """

    signature: Signature
    updates: bool
    after: Signature | None = None


def hooks_part(step: Signature, watched: Signature) -> HooksPart | None:
    """None if the hooks feed the step or change what it reads: then they are part of it."""
    if set(watched.feeds) != set(step.feeds):
        return None
    own, written = set(step.fetches), state_written(step.ops)
    asked = tuple(fetch for fetch in watched.fetches if fetch not in own)
    apart = Signature(watched.feeds, asked)
    if state_written(op for op in apart.ops if op not in step.ops) & state_read(step.ops):
        return None
    late = Signature(watched.feeds, tuple(f for f in asked if reference_behind(f) in written))
    if any(map(changes_state, late.ops)):
        return HooksPart(watched, updates=True)
    early = Signature(watched.feeds, tuple(f for f in asked if reference_behind(f) not in written))
    updates = any(op in step.ops and changes_state(op) for op in early.ops)
    return HooksPart(early, updates, late if late.fetches else None)


class Blocks:
    """The blocks of one session: plain ones, then compiled ones after the step `compile_from`.

    Attributes:
        compiled_steps: How many steps XLA has run.
        read_too_far: Whether the graph's iterators are past batches that no step has trained on.
    """

    def __init__(
        self, session: tf.compat.v1.Session, step: Step, compile_from: float, saved: SavedPlan
    ) -> None:
        self.step, self.compiled_steps, self.read_too_far = step, 0, False
        self._session, self._compile_from, self._saved = session, compile_from, saved
        self._runner = Runner(session)
        self._block: Block | None = None
        self._compiled = False
        self._length, self._began = 1, 0.0
        self._with_input = functools.lru_cache(maxsize=64)(self._feeding_input)
        self._hooks_part = functools.lru_cache(maxsize=64)(self._study)

    def at(self, step: int) -> Block:
        """The block for the step that follows `step`."""
        compiled = self._compiles(step)
        if self._block is None or compiled != self._compiled:
            verify = not self._saved.verified
            self._block = Block(self._session, self.step, compiled=compiled, verify=verify)
            self._compiled = compiled
            self._hooks_part.cache_clear()
        return self._block

    def room(self, step: int, most: float) -> int:
        """How many steps, of at most `most`, the next block may take."""
        capacity = self.at(step).capacity
        if step < self._compile_from:
            most = min(most, self._compile_from - step)
        self._began = time.perf_counter()
        return int(min(most, capacity, self._length))

    def run(self, block: Block, steps: int, *, pulled: bool) -> None:
        """Run steps from the buffers of `block`."""
        before = block.compiled_steps
        try:
            block.run(steps, pulled=pulled)
        finally:
            self.compiled_steps += block.compiled_steps - before
            self.read_too_far |= block.read_too_far
            self._saved.verified |= block.compiled_steps > 0
            if block.fallback and not self._saved.fallback:
                logger.info("Steps are not compiled. %s", block.fallback)
                self._saved.fallback = block.fallback

    def pace(self, steps: int) -> None:
        """Size the next block by how long this one took. That changes no result."""
        fitting = steps * _BLOCK_SECS / (time.perf_counter() - self._began)
        self._length = max(1, min(int(fitting), 4 * self._length))

    def with_input(self, step: int, watched: Prepared) -> Prepared:
        """A watched step, fed the next batch of its iterators if a block would feed it."""
        puller = self.at(step).puller
        if puller is None or (signature := self._with_input(watched.signature)) is None:
            return watched
        fed = copy.copy(watched)
        fed.signature, fed.values = signature, [*watched.values, *puller.pull()]
        return fed

    def lay_out(self, step: int, watched: Prepared, options: Any, metadata: Any) -> Any:
        """Put a watched step in the block, and return the hooks' results by fetch.

        Returns None, and does nothing, if this step is not one to compile.
        """
        if not self._compiles(step):
            return None
        block = self.at(step)
        part, shapes, buffers = self._hooks_part(watched.signature)
        if part is None or [value.shape for value in watched.values] != shapes:
            return None
        for rows, value in zip(buffers, watched.values, strict=True):
            if rows is not None:
                rows[0] = value
        if options is not None:  # A trace must show the whole step.
            part = HooksPart(watched.signature, updates=True)
        if not part.signature.fetches:
            return {}
        with block.undoing() if part.updates else contextlib.nullcontext():
            values = self._runner.run(part.signature, watched.values, options, metadata)
        return dict(zip(map(id, part.signature.fetches), values, strict=True))

    def read_after(self, watched: Prepared) -> dict[int, Any]:
        """The rest of the hooks' results, once the step that was laid out has run."""
        part = self._hooks_part(watched.signature)[0]
        if part is None or part.after is None:
            return {}
        values = self._runner.run(part.after, watched.values)
        return dict(zip(map(id, part.after.fetches), values, strict=True))

    def _compiles(self, step: int) -> bool:
        return step >= self._compile_from and not self._saved.fallback

    def _feeding_input(self, watched: Signature) -> Signature | None:
        assert self._block
        readers = self._block.step.readers
        fed = Signature((*watched.feeds, *outputs_of(readers)), watched.fetches)
        is_usual = set(watched.feeds) == set(self.step.runs[-1].feeds)
        return fed if is_usual and not any(op in fed.ops for op in readers) else None

    def _study(self, watched: Signature) -> tuple[HooksPart | None, list[Any], list[Any]]:
        """What hooks added to a compiled step, and each feed's shape and buffer."""
        assert self._block
        step, rows = self._block.step, self._block.rows
        shapes = [step.shapes.get(feed) for feed in watched.feeds]
        return hooks_part(step.runs[-1], watched), shapes, list(map(rows.get, watched.feeds))
