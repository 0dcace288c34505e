"""Runs the steps that no hook needs to see in blocks, and keeps every step's arithmetic the same.

XLA rounds differently from TensorFlow's kernels. For a resume to be exact whatever the hooks'
intervals, whether a step is compiled must depend on nothing but its number and its shapes. So a
step that a hook watches is compiled too, and the hook's fetches are computed just before it.
"""

import functools
import logging
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.compiler.fused import CannotFuse, FusedLoop
from monitrain.compiler.plan import Plan
from monitrain.compiler.runner import Runner
from monitrain.errors import FeedError
from monitrain.feeds import Prepared, Request
from monitrain.graph import Signature
from monitrain.runtime.member import Member, at_step
from monitrain.trainer.planning import hooks_part
from monitrain.trainer.program import Program
from monitrain.trainer.supply import Supply

logger = logging.getLogger("monitrain")

_BLOCK_SECS = 0.1  # Signals and timed hooks wait for the end of a block.


class Fusion:
    """The fast path of one session.

    Args:
        runs: One step's runs, with every feed that all steps have and no hook's fetches.
        feeders: The hooks that do nothing but feed.
        shapes: The usual shape of each feed.
    """

    def __init__(
        self,
        session: tf.compat.v1.Session,
        program: Program,
        supply: Supply,
        runs: Sequence[Prepared],
        feeders: Sequence[Member],
        shapes: dict[tf.Tensor, tuple[int, ...]],
        plan: Plan,
    ) -> None:
        self._session, self._program, self._supply, self._feeders = (
            session,
            program,
            supply,
            feeders,
        )
        self._runner = Runner(session)
        self._runs = [run.signature for run in runs]
        self._shapes, self.plan = shapes, plan
        self._usual = functools.lru_cache(maxsize=64)(self._usual_shapes)
        self._loop: FusedLoop | None = None
        self._compiled = False
        self._stride = 1
        self._apart = functools.lru_cache(maxsize=64)(functools.partial(hooks_part, self._runs[-1]))

    def loop_at(self, step: int) -> FusedLoop:
        """The loop for the step that follows `step`."""
        compiled = self.plan.path == "xla" and step >= self.plan.first_step
        if self._loop is None or compiled != self._compiled:
            model = self._program.model
            try:
                self._loop = FusedLoop(
                    self._session,
                    self._runs,
                    self._shapes,
                    loss=model.step_loss,
                    xla=compiled,
                    constants=self._program.flags,
                )
            except CannotFuse as reason:
                logger.info("%s", reason)
                self.plan = Plan("loop", str(reason))
                return self.loop_at(step)
            self._compiled = compiled
        return self._loop

    def fill(self, step: int, most: float, names: Sequence[str]) -> int:
        """Lay out the feeds for up to `most` steps after `step`, and return for how many."""
        loop, program, source = self.loop_at(step), self._program, self._supply.source
        assert source is not None
        if self.plan.path == "xla" and not self._compiled:
            most = min(most, self.plan.first_step - step)
        self._began = time.perf_counter()
        per_step = len(self._runs)
        columns = {name: loop.buffers[program.model.inputs[name]] for name in names}
        steps = source.fill(columns, int(min(most, loop.capacity, self._stride)) * per_step)
        steps //= per_step
        if self._feeders:
            taken = {id(buffer) for buffer in columns.values()}
            free = {feed: rows for feed, rows in loop.buffers.items() if id(rows) not in taken}
            steps = self._fill_from_hooks(free, step, steps)
        if program.key is not None:
            keys, first = loop.buffers[program.key], self._supply.draws
            keys[:, 0], keys[:, 1] = program.seed, np.arange(first, first + len(keys))
        return steps

    def pace(self, steps: int) -> None:
        """Size the next block by how long this one took. That changes no result."""
        fitting = steps * _BLOCK_SECS / (time.perf_counter() - self._began)
        self._stride = max(1, min(int(fitting), 4 * self._stride))

    def watched_step(self, step: int, prepared: Prepared) -> list[Any] | None:
        """Lay out a compiled step and compute the hooks' fetches. None if it is not compiled.

        The step's own fetches are left None, for the caller to run the loop and fill in.
        """
        if self.plan.path != "xla":
            return None
        loop, signature = self.loop_at(step), prepared.signature
        if not self._compiled or [v.shape for v in prepared.values] != self._usual(signature):
            return None
        if (apart := self._apart(signature)) is None:
            return None
        for feed, value in zip(signature.feeds, prepared.values, strict=True):
            if (rows := loop.buffers.get(feed)) is not None:
                rows[0] = value
        if not apart.fetches:
            return [None] * len(signature.fetches)
        values = self._runner.run(apart, prepared.values)
        found = dict(zip(apart.fetches, values, strict=True))
        return [found.get(fetch) for fetch in signature.fetches]

    def _usual_shapes(self, signature: Signature) -> list[Any] | None:
        same_feeds = self._shapes.keys() == set(signature.feeds)
        return [self._shapes[feed] for feed in signature.feeds] if same_feeds else None

    def _fill_from_hooks(self, buffers: dict[tf.Tensor, np.ndarray], first: int, steps: int) -> int:
        """Stop before a step whose values are unusual; going one by one deals with that."""
        per_step, nothing = len(self._runs), Request("", [], None)
        wanted = len(buffers) - (self._program.key is not None)
        for index in range(steps):
            requests = [
                m.request(None, at_step(m.hook.feeds, first + index)) for m in self._feeders
            ]
            try:
                prepared = self._program.checker.prepare([nothing, *requests], None)
            except FeedError:
                return index
            filled = 0
            for feed, value in zip(prepared.signature.feeds, prepared.values, strict=True):
                if (rows := buffers.get(feed)) is not None and rows.shape[1:] == value.shape:
                    rows[index * per_step : (index + 1) * per_step] = value
                    filled += 1
            if filled != wanted:
                return index
        return steps
