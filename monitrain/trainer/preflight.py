"""Finds before the first step what would otherwise stop a run at its five-thousandth."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.compiler.plan import Plan
from monitrain.config import Config
from monitrain.errors import FeedError, MonitrainError, UsageError
from monitrain.feeds import FeedChecker, MissingFeedError, Request
from monitrain.feeds.problems import StepRefused, refusal
from monitrain.hooks import EvalHook, Hook
from monitrain.hooks.evaluation import samples
from monitrain.hooks.watcher import MetricWatcher
from monitrain.runtime.group import HookGroup, Turn
from monitrain.runtime.member import Defaults, Member
from monitrain.trainer.planning import obstacle, plan_for, shapes_of
from monitrain.trainer.program import Program
from monitrain.trainer.supply import Supply

TRAINING = "the training step"
_HEADLINE = "training cannot start"
_EVAL_FIX = (
    "Training's hooks do not feed an evaluation; give it a value with FeedHook(eval_feeds=...)."
)
_SCAN_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class Report:
    """What `Trainer.check` has to say when nothing is wrong.

    Attributes:
        plan: How steps will run (`path`, from `first_step` on) and why (`reason`).
        notes: What will be mended, and what deserves a look.
    """

    plan: Plan
    notes: list[str]

    def __str__(self) -> str:
        paths = {
            "xla": f"compiled by XLA from step {self.plan.first_step:,} on",
            "loop": "many steps in a row on TensorFlow's kernels",
            "step": "one step at a time",
        }
        path = f"Path: {self.plan.path} ({paths[self.plan.path]}). {self.plan.reason}"
        return "\n".join(["No problems found.", path, *(f"Note: {note}" for note in self.notes)])


def inspect(
    program: Program, supply: Supply, group: HookGroup, checker: FeedChecker, config: Config
) -> list[str]:
    """Raise one error for every problem that shows without running anything; return the doubts."""
    problems: list[Exception] = [UsageError(text) for text in program.errors]
    doubts = []
    opaque = ", ".join(member.label for member in group.members if member.opaque)
    declared = _declared(program, group.members)
    for batch in _samples(program, supply, config):
        feeds = supply.with_extras(batch)
        found = program.checker.problems([Request(TRAINING, program.runs, feeds), *declared])
        if found is None:
            continue
        missing = [p for p in found.problems if opaque and p.kind is MissingFeedError]
        doubts = [f"Unless {opaque} feeds them, {problem}" for problem in missing]
        if certain := [problem for problem in found.problems if problem not in missing]:
            problems.append(refusal(_HEADLINE, certain))
            break
    else:
        problems += _scan(program, supply, checker, config.batch_size)
    for hook in group.run.find(EvalHook):
        if isinstance(found := hook.problems(), StepRefused):
            problems.append(refusal(_HEADLINE, list(map(_with_eval_fix, found.problems))))
    for watcher in group.run.find(MetricWatcher):
        try:
            watcher.check_name()
        except UsageError as error:
            problems.append(error)
    if problems:
        raise _combined(problems)
    return doubts


def inspect_first_step(program: Program, members: Sequence[Member], turn: Turn) -> None:
    """Check what later steps will ask for, now that every hook has shown what it feeds."""
    later = [member for member in members if member not in turn.slots]
    if found := program.checker.problems([*turn.requests, *_declared(program, later)]):
        raise refusal(_HEADLINE, found.problems)


def foresee_plan(
    program: Program,
    supply: Supply,
    members: Sequence[Member],
    config: Config,
    rules: bool,
    session_config: Any,
) -> Plan:
    fast = config.fast and not config.debug_numerics
    if reason := obstacle(program, supply, fast=fast, rules=rules):
        return Plan("step", reason)
    feeds = supply.with_extras(_samples(program, supply, config)[0])
    feeders = _declared(program, [member for member in members if member.only_feeds])
    steps = ([Request(TRAINING, fetches, feeds), *feeders] for fetches in program.runs)
    watchers = ", ".join(member.label for member in members if member.sees_every_step)
    watched = f"{watchers} must see every step; an mt.hooks.Hook can have a schedule."
    try:
        runs = [program.checker.prepare(requests, None) for requests in steps]
    except FeedError:
        return Plan("step", watched if watchers else "A hook feeds what the step needs.")
    plan = plan_for(runs, shapes_of(runs[0]), session_config)
    if watchers and plan.path == "xla":
        caveat = "So each call runs one step, compiled unless the hook feeds it or fetches much."
        return dataclasses.replace(plan, reason=f"{plan.reason} {watched} {caveat}")
    return Plan("step", watched) if watchers and plan.path == "loop" else plan


def feeds_only(request: Request) -> Request:
    return request._replace(fetches=None)


def _samples(program: Program, supply: Supply, config: Config) -> list[Mapping[Any, Any]]:
    if supply.source is None:
        return [{}]
    return samples(supply.source, program.model.inputs, config.batch_size)


def _declared(program: Program, members: Sequence[Member]) -> list[Request]:
    """What hooks say that they need. Their functions are not called, as those may have effects."""
    requests = []
    for member in members:
        if isinstance(hook := member.hook, Hook) and (hook.feeds or hook.fetches is not None):
            # Scheduled hooks may never meet on one step, so their feeds are no certain conflict.
            feeds = Defaults() if member.schedule or type(hook.feeds) is Defaults else {}
            for key, value in (hook.feeds or {}).items():
                if callable(value):
                    feeds.update({part: _zeros(part) for part in program.checker.resolve(key)})
                else:
                    feeds[key] = value
            requests.append(member.request(hook.fetches, feeds))
    return requests


def _zeros(tensor: tf.Tensor) -> np.ndarray:
    shape = [1 if size is None else size for size in (tensor.shape if tensor.shape.rank else ())]
    return np.full(shape, b"" if tensor.dtype == tf.string else 0, tensor.dtype.as_numpy_dtype)


def _scan(
    program: Program, supply: Supply, checker: FeedChecker, batch_size: int
) -> Iterator[FeedError]:
    """Look through arrays for a value that a cast would corrupt or that breaks a feed rule."""
    arrays = (supply.source and supply.source.arrays) or {}
    columns = {program.model.inputs[name]: column for name, column in arrays.items()}
    if not checker.rules:
        columns = {t: column for t, column in columns.items() if _may_corrupt(column, t)}
    if not columns:
        return
    rows = batch_size
    if not checker.rules and all(t.shape.rank is None or t.shape[0] is None for t in columns):
        rows = max(rows, _SCAN_BYTES // sum(max(1, c[:1].nbytes) for c in columns.values()))
    length = len(next(iter(columns.values())))
    for start in range(0, length, rows):
        owner = f"the training data (rows {start:,} to {min(start + rows, length) - 1:,})"
        batch = {tensor: column[start : start + rows] for tensor, column in columns.items()}
        if found := checker.problems([Request(owner, [], batch)]):
            yield refusal(_HEADLINE, found.problems)
            return


def _may_corrupt(column: Any, tensor: Any) -> bool:
    if not isinstance(tensor, tf.Tensor) or tensor.dtype == tf.string:
        return False
    given, wanted = np.dtype(column.dtype), np.dtype(tensor.dtype.as_numpy_dtype)
    return not (np.can_cast(given, wanted) or (given.kind in "biuf" and tensor.dtype.is_floating))


def _with_eval_fix(problem: Any) -> Any:
    extra = [_EVAL_FIX] if problem.kind is MissingFeedError else []
    return dataclasses.replace(problem, lines=[*problem.lines, *extra])


def _combined(problems: Sequence[Exception]) -> MonitrainError:
    refused = [problem for problem in problems if isinstance(problem, StepRefused)]
    if len(refused) == len(problems):
        return refusal(_HEADLINE, [each for problem in refused for each in problem.problems])
    return UsageError(f"{_HEADLINE}: " + "\n".join(getattr(p, "details", str(p)) for p in problems))
