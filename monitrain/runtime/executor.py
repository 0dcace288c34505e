"""Runs merged requests: check the feeds, call the engine, find out the new step."""

import functools
from typing import Any, NamedTuple

from tensorflow.compat import v1

from monitrain.compiler.runner import Runner
from monitrain.feeds import FeedChecker, Prepared
from monitrain.graph import Signature, changes_state
from monitrain.runtime.step import GlobalStep
from monitrain.runtime.view import RunView

_UNCHANGING = (v1.Operation, v1.Tensor, tuple)


class _Facts(NamedTuple):
    writes: bool  # Whether the run changes variables.
    step_slot: int | None  # Where the step is among its fetches.
    with_step: Signature  # The run, and if it can tell the new step, that as one more fetch.


class Executor:
    """One raw session with its checker, keeping a `RunView` up to date."""

    def __init__(
        self, session: v1.Session, checker: FeedChecker, run: RunView, fast: bool = True
    ) -> None:
        self.checker = checker
        self.runner = Runner(session, fast=fast)
        self.global_step = GlobalStep(session.graph)
        self._run = run
        self._last_asked: tuple[Any, bool] = (object(), False)
        self._facts = functools.lru_cache(maxsize=256)(self._study)

    def advances(self, fetches: Any) -> bool:
        """Whether a run of `fetches` is a step."""
        last, verdict = self._last_asked
        if fetches is not last:
            verdict = self.global_step.advanced_by(self.checker.flatten(fetches))
            if isinstance(fetches, _UNCHANGING):
                self._last_asked = fetches, verdict
        return verdict

    def read_step(self) -> int:
        if self.global_step.variable is not None:
            self._run.step = int(self.runner.run(self.global_step.read, [])[0])
        return self._run.step

    def call(self, prepared: Prepared, options: Any = None, metadata: Any = None) -> list[Any]:
        """The flat results of one run, perhaps followed by the new step for `finish`."""
        signature = self._facts(prepared.signature).with_step
        try:
            return self.runner.run(signature, prepared.values, options, metadata)
        except v1.errors.InvalidArgumentError as error:
            if (named := prepared.explain(error)) is error:
                raise
            raise named from None

    def results(self, prepared: Prepared, flat: list[Any]) -> list[Any]:
        """Each request's results. A fetched step, which races the update, is the new one."""
        writes, step_slot, _ = self._facts(prepared.signature)
        self._run.revision += writes
        if step_slot is not None:
            flat[step_slot] = self.global_step.dtype(self._run.step)
        return prepared.results(flat)

    def finish(self, prepared: Prepared, flat: list[Any]) -> list[Any]:
        """`results`, for a run that may have moved the step."""
        if len(flat) > len(prepared.signature.fetches):
            self._run.step = int(flat.pop())
        elif self.global_step.variable is None:
            self._run.step += 1
        else:
            self.read_step()
        return self.results(prepared, flat)

    def _study(self, signature: Signature) -> _Facts:
        step, (feeds, fetches) = self.global_step, (signature.feeds, signature.fetches)
        fed = any(feed is step.tensor for feed in feeds)
        slots = (i for i, fetch in enumerate(fetches) if fetch is step.tensor and not fed)
        after = step.read_after(signature.ops)
        return _Facts(
            writes=any(map(changes_state, signature.ops)),
            step_slot=next(slots, None),
            with_step=signature if after is None else Signature(feeds, (*fetches, after)),
        )
