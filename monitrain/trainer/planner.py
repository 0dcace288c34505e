"""The one planner: which path a run's steps take. `check` and `train` both ask it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from monitrain.compiler import costs, fusion
from monitrain.compiler.plan import Plan, pays_step_by_step, plan_step
from monitrain.compiler.serial import with_input_fed
from monitrain.compiler.step import Step
from monitrain.errors import FeedError
from monitrain.feeds import FeedChecker, Prepared, Request
from monitrain.runtime.blocks import Blocks, hooks_part
from monitrain.runtime.entry import HookEntry
from monitrain.runtime.saved_plan import SavedPlan
from monitrain.trainer.input import TrainingInput
from monitrain.trainer.program import Program

TRAINING = "the training step"


class Choice(NamedTuple):
    """A plan, with the step that it is for; None where the step cannot be described or sped up."""

    plan: Plan
    step: Step | None = None


@dataclasses.dataclass(frozen=True)
class Planner:
    """Adds what hooks, data and options decide to what the compiler says of the graph.

    Attributes:
        fast: Whether the options allow anything but stock's own runs.
        alone: Whether this process is the only one that takes steps.
    """

    program: Program
    input: TrainingInput
    hooks: Sequence[HookEntry]
    checker: FeedChecker
    saved: SavedPlan
    session_config: Any
    fast: bool
    alone: bool

    def prepare(
        self, feeds: Sequence[Any], hooks: Sequence[Request], step: int | None
    ) -> list[Prepared]:
        """Check all of a step's runs before any starts. Hooks feed each, and fetch in one."""
        program, prepare = self.program, self.checker.prepare
        if len(feeds) == 1:
            return [prepare([Request(TRAINING, program.runs[0], feeds[0]), *hooks], step)]
        feeding = [request._replace(fetches=None) for request in hooks]
        return [
            prepare([Request(TRAINING, *run), *(hooks if i == program.observed else feeding)], step)
            for i, run in enumerate(zip(program.runs, feeds, strict=True))
            if run[1] is not None
        ]

    def choose(
        self, feeds: Sequence[Any], asked: Mapping[HookEntry, Request], step: int, steps_left: float
    ) -> Choice:
        """Plan from the next step's `feeds`, and from what hooks are known to ask of it."""
        feeders = [asked[hook] for hook in self.hooks if hook.only_feeds and hook in asked]
        try:
            runs = self.prepare(feeds, feeders, None)
        except FeedError:
            unfed = self._watched() or "A hook feeds what the step needs."
            return Choice(Plan("step", unfed, obstacles=(unfed,)))
        shapes = self.saved.usual_shapes(_shapes_of(runs[0]))
        signatures = tuple(run.signature for run in runs)
        described = Step(signatures, shapes, self.program.flags, self.program.loss)
        plan = plan_step(described, self.session_config) if self.fast else Plan("step", "")
        if obstacles := self._obstacles():
            return Choice(_lowered(plan, "step", *obstacles))
        if plan.path == "xla":
            self.saved.apply_to(described)
            first_step = self.saved.compile_from(step, plan.first_step)
            plan = dataclasses.replace(plan, first_step=first_step)
            watchers = [
                asked[hook] for hook in self.hooks if hook.sees_every_step and hook in asked
            ]
            watched = self.prepare(feeds, feeders + watchers, None)
            if reason := self._why_not_compiled(described, runs, watched):
                plan = _lowered(plan, "loop", reason)
            elif step + steps_left <= first_step:
                reason = f"The run ends by step {first_step:,}, before compiling would pay."
                plan = _lowered(plan, "loop", reason)
        if plan.path == "loop" and (reason := self._why_no_blocks(steps_left)):
            plan = dataclasses.replace(plan, path="step", reason=f"{reason} {plan.reason}")
        elif plan.path == "xla" and (reason := self._watched()):
            caveat = "So each call is one step, compiled unless the hook feeds it or fetches much."
            plan = dataclasses.replace(plan, reason=f"{plan.reason} {reason} {caveat}")
        return Choice(plan, described)

    def blocks(self, session: tf.compat.v1.Session, choice: Choice) -> Blocks | None:
        compile_from = choice.plan.first_step if choice.plan.path == "xla" else math.inf
        step = choice.step
        # Steps that go one by one need `Blocks` only to be fed their input as a block's would be.
        if step is None or (
            choice.plan.path == "step" and not with_input_fed(session, step).readers
        ):
            return None
        return Blocks(session, step, compile_from, self.saved)

    def schedule_fusion(
        self, session: tf.compat.v1.Session, runs: Sequence[Prepared], counter: Any, step: int
    ) -> None:
        """Have the global step, `counter`, decide from when steps like `runs` are fused."""
        shapes = {feed: shape for run in runs for feed, shape in _shapes_of(run).items()}
        fetches, usual = self.checker.flatten(self.program.runs), self.saved.usual_shapes(shapes)
        fusion.follow_global_step(session, fetches, usual, counter, self.saved.first_step(step))

    def _obstacles(self) -> list[str]:
        """Why steps must go one by one, whatever their ops."""
        program = self.program
        is_dense = all(isinstance(key, tf.Tensor) for key in program.model.inputs.values())
        is_regular = all(program.reads_batch) and program.observed == len(program.runs) - 1
        reasons = {
            "The fast path is off.": not self.fast,
            "Other processes take part in each step.": not self.alone,
            "Feed rules see every batch.": bool(self.checker.rules),
            "The train op does not add exactly 1 to the step.": not program.counter.adds_one,
            "Each step is accumulated from several batches.": any(program.only_gathers),
            "An input is sparse or ragged.": not is_dense,
            "Some of the step's runs take no batch, or cannot give the loss.": not is_regular,
        }
        return [reason for reason, holds in reasons.items() if holds]

    def _why_not_compiled(
        self, step: Step, runs: list[Prepared], watched: list[Prepared]
    ) -> str | None:
        if len(runs) > 1:
            return "Hooks fetch from the last of a step's runs, which XLA would hide."
        labels = " ".join(hook.label for hook in self.hooks if hook.sees_every_step)
        # Data from Python code is asked for one batch at a time, too.
        labels += "" if self.input.source.fills_blocks else " data"
        pays = not labels or (pays_step_by_step(step) and _asks_little(runs[0], watched[0]))
        if labels and not self.saved.compiles_with(labels, pays):
            return (
                "Each call is one step, and for so few ops, or with a hook that feeds the step or "
                "fetches much, compiling would not pay."
            )
        return self.saved.fallback

    def _why_no_blocks(self, steps_left: float) -> str | None:
        often = [hook.label for hook in self.hooks if hook.schedule and hook.schedule.every_step]
        reasons = {
            "The data is made by Python code, which may look at the weights.": (
                not self.input.source.fills_blocks
            ),
            f"Every step is seen by {', '.join(often)}.": bool(often),
            "Hooks see the first and the last step, and the run has no others.": steps_left <= 2,
        }
        return self._watched() or next((text for text, holds in reasons.items() if holds), None)

    def _watched(self) -> str | None:
        labels = ", ".join(hook.label for hook in self.hooks if hook.sees_every_step)
        return (
            f"{labels} must see every step; an mt.hooks.Hook can have a schedule."
            if labels
            else None
        )


def _lowered(plan: Plan, path: Any, *reasons: str) -> Plan:
    obstacles = (*reasons, *plan.obstacles)
    return dataclasses.replace(plan, path=path, reason=reasons[0], obstacles=obstacles)


def _shapes_of(prepared: Prepared) -> dict[tf.Tensor, tuple[int, ...]]:
    return dict(zip(prepared.signature.feeds, map(np.shape, prepared.values), strict=True))


def _asks_little(step: Prepared, watched: Prepared) -> bool:
    """Whether compiling still pays when every step is `watched` like this one."""
    part, shapes = hooks_part(step.signature, watched.signature), _shapes_of(step)
    if part is None or part.updates:
        return False
    return costs.work([part.signature], shapes) <= costs.work([step.signature], shapes) / 2
