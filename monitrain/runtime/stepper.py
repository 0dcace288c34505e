"""`Stepper`: the one thing that runs a step. It knows nothing of hooks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.compat import v1

from monitrain._tf.hooks import count_runs
from monitrain.compiler.repeats import Repeats
from monitrain.compiler.runner import Runner
from monitrain.compiler.serial import SerialRunner, runner_for
from monitrain.compiler.step import Step
from monitrain.diagnostics.numerics import NumericsWatch
from monitrain.feeds import FeedChecker, Prepared
from monitrain.graph import Signature, changes_state
from monitrain.runtime.blocks import Blocks
from monitrain.runtime.forensics import may_have_updated_partly
from monitrain.runtime.global_step import GlobalStep
from monitrain.runtime.state import RunState

_IMMUTABLE = (v1.Operation, v1.Tensor, tuple)


class _RunFacts(NamedTuple):
    signature: Signature  # The run, perhaps with a read of the new step as one more fetch.
    writes: bool
    new_step: int | None  # Where the new step is among the results.
    racing_step: int | None  # Where the step variable is fetched, which races its update.
    loss: int | None


class Stepper:
    """Runs checked runs and blocks of steps on one raw session, and keeps `state` true.

    Args:
        fast: False leaves every run to `Session.run`.
        debug: Runs each step in place of the runner, and finds the op behind a NaN.
        new_step: A tensor that gives the global step after the run that fetches it.
        loss: A tensor whose value is to be kept.
        plain_run: Stock's `run`, for a session that has overridden it.

    Attributes:
        blocks: They run blocks of steps and compile watched ones, once `follow_plan` gives them.
        last_loss: The loss of the latest step.
        last_feeds: Gives what the run of that loss was fed.
    """

    def __init__(
        self,
        session: v1.Session,
        checker: FeedChecker,
        state: RunState,
        *,
        fast: bool = True,
        debug: NumericsWatch | None = None,
        new_step: tf.Tensor | None = None,
        loss: tf.Tensor | None = None,
        plain_run: Callable[..., Any] | None = None,
    ) -> None:
        self.checker, self.runner = checker, Runner(session, fast=fast, plain_run=plain_run)
        self.blocks: Blocks | None = None
        self.last_loss: Any = None
        self.last_feeds: Callable[[], dict[tf.Tensor, Any]] = dict
        self._session, self._state, self._debug = session, state, debug
        self._new_step, self._loss = new_step, loss
        # The Trainer, which gives `new_step`, goes by its plan and not by counts.
        self._step_runner: Runner | Repeats | SerialRunner = (
            Repeats(session, self.runner) if fast and new_step is None else self.runner
        )
        self._facts = functools.lru_cache(maxsize=256)(self._study)
        self._last_asked: tuple[Any, int | None] = (object(), 0)
        self._largest_advance = 1
        self._raw_runs_seen = 0

    @functools.cached_property
    def global_step(self) -> GlobalStep:
        return GlobalStep(self._session.graph)

    @functools.cached_property
    def _raw_runs(self) -> list[int]:
        return count_runs(self._session)

    def follow_plan(self, blocks: Blocks | None, step: Step | None = None) -> None:
        """From now on use `blocks`, and make the other runs in the way that suits `step`."""
        self.blocks = blocks
        if step:
            self._step_runner = runner_for(self._session, step, self.runner)

    def expected_advance(self, fetches: Any) -> int:
        """How far a run of `fetches` moves the step; where that varies, the most seen so far."""
        last, advance = self._last_asked
        if fetches is not last:
            advance = self.global_step.advance_of(self.checker.flatten(fetches))
            if isinstance(fetches, _IMMUTABLE):
                self._last_asked = fetches, advance
        return self._largest_advance if advance is None else advance

    def read_step(self) -> int:
        if self.global_step.variable is not None:
            self._state.set_step(int(self.runner.run(self.global_step.read, [])[0]))
        self._raw_runs_seen = self._raw_runs[0]
        return self._state.step

    def sync_step(self) -> bool:
        """Read the step again if others have used the raw session, and say whether it moved."""
        return self._raw_runs[0] != self._raw_runs_seen and self._state.step != self.read_step()

    def run_alone(self, prepared: Prepared, options: Any = None, metadata: Any = None) -> list[Any]:
        """Each request's results, for a session that keeps no track of steps."""
        return prepared.results(self._call(prepared.signature, prepared, options, metadata))

    def run(
        self,
        runs: Sequence[Prepared],
        options: Any = None,
        metadata: Any = None,
        *,
        observed: int = -1,
        is_step: bool = True,
    ) -> list[Any]:
        """Make the runs of one step, and return each request's results in the `observed` one.

        Args:
            is_step: Whether it counts as a step in a graph that has no global step.
        """
        state, blocks = self._state, self.blocks
        if blocks and len(runs) == 1:
            runs = [blocks.with_input(state.step, runs[0])]
        watched = runs[observed]
        facts = self._facts(watched.signature)
        found = blocks.lay_out(state.step, watched, options, metadata) if blocks else None
        if found is None:
            flat = self._run_plainly(runs, options, metadata, is_step)[observed]
            if facts.loss is not None:
                self.last_loss = flat[facts.loss]
                pairs = zip(watched.signature.feeds, watched.values, strict=True)
                self.last_feeds = functools.partial(dict, pairs)
        else:
            assert blocks
            self._run_in_block(1, pulled=True)
            found |= blocks.read_after(watched)
            flat = [found.get(id(fetch)) for fetch in facts.signature.fetches]
            for slot, value in ((facts.new_step, state.step), (facts.loss, self.last_loss)):
                if slot is not None:
                    flat[slot] = value
        if facts.racing_step is not None:
            flat[facts.racing_step] = self.global_step.dtype(state.step)
        return watched.results(flat)

    def run_block(self, steps: int) -> None:
        """Run steps that no hook sees, from the buffers of `blocks`. A bad loss ends them early."""
        assert self.blocks
        self._run_in_block(steps)
        self.blocks.pace(steps)

    def _run_plainly(
        self, runs: Sequence[Prepared], options: Any, metadata: Any, is_step: bool
    ) -> list[list[Any]]:
        state, results = self._state, []
        before, updated = state.step, state.partial_update
        state.mark_partial_update()
        for prepared in runs:
            facts = self._facts(prepared.signature)
            try:
                results.append(self._call(facts.signature, prepared, options, metadata))
            except Exception as error:
                if not (updated or may_have_updated_partly(error, prepared.signature.ops)):
                    state.mark_consistent()
                raise
            updated = updated or facts.writes
        if facts.new_step is not None:
            state.set_step(int(results[-1][facts.new_step]))
        elif self.global_step.variable is None:
            state.set_step(before + is_step)
        else:
            self.read_step()
        self._largest_advance = max(self._largest_advance, state.step - before)
        if updated:
            state.note_change()
        state.mark_consistent()
        return results

    def _run_in_block(self, steps: int, *, pulled: bool = False) -> None:
        state, blocks = self._state, self.blocks
        assert blocks
        block, runs = blocks.at(state.step), blocks.step.runs
        state.mark_partial_update()
        try:
            blocks.run(block, steps, pulled=pulled)
            state.mark_consistent()
        except Exception as error:
            if len(runs) == 1 and not may_have_updated_partly(error, runs[0].ops):
                state.mark_consistent()
            raise
        finally:
            self.last_loss = block.loss if block.completed else self.last_loss
            state.set_step(state.step + block.completed)
            state.note_change()
        row = block.completed * len(runs) - 1
        self.last_feeds = lambda: {feed: rows[row] for feed, rows in block.rows.items()}

    def _call(self, signature: Signature, prepared: Prepared, options: Any, metadata: Any) -> Any:
        try:
            if self._debug:
                step = self._state.step + 1
                return self._debug.run(signature, prepared.values, step, options, metadata)
            return self._step_runner.run(signature, prepared.values, options, metadata)
        except tf.errors.InvalidArgumentError as error:
            if (named := prepared.explain(error)) is error:
                raise
            raise named from None

    def _study(self, signature: Signature) -> _RunFacts:
        step, feeds, fetches = self.global_step, signature.feeds, signature.fetches
        slots = {id(fetch): slot for slot, fetch in enumerate(fetches)}
        writes, new_step = any(map(changes_state, signature.ops)), slots.get(id(self._new_step))
        if new_step is None and (read := step.read_after(signature.ops)) is not None:
            signature, new_step = Signature(feeds, (*fetches, read)), len(fetches)
        is_fed = any(feed is step.tensor for feed in feeds)
        racing = None if is_fed else slots.get(id(step.tensor))
        return _RunFacts(signature, writes, new_step, racing, slots.get(id(self._loss)))
