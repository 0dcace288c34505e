"""Finds before the first step what would otherwise stop a run at its five-thousandth."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.data import Source
from monitrain.errors import FeedError, MonitrainError, UsageError
from monitrain.feeds import FeedChecker, MissingFeedError, Request
from monitrain.feeds.problems import StepRefused, refusal
from monitrain.hooks import EvalHook, Hook
from monitrain.hooks.watcher import MetricWatcher
from monitrain.runtime.entry import DefaultFeeds, HookEntry
from monitrain.runtime.request import StepRequest
from monitrain.runtime.shared import state_key
from monitrain.trainer.planner import TRAINING, Planner
from monitrain.trainer.program import Program

_HEADLINE = "training cannot start"
_EVAL_FIX = (
    "Training's hooks do not feed an evaluation; give it a value with FeedHook(eval_feeds=...)."
)
_SCAN_BYTES = 16 << 20


def inspect(planner: Planner, batch_size: int, *, peek: bool) -> list[str]:
    """Raise one error for every problem that shows without running anything; return the doubts.

    Args:
        peek: Whether the data may be asked for a batch. If not, the first step checks it.
    """
    program, source, runtime = planner.program, planner.input.source, planner.input.runtime
    problems: list[Exception] = [UsageError(text) for text in program.errors]
    doubts = []
    opaque = ", ".join(hook.label for hook in planner.hooks if hook.opaque and _may_feed(hook))
    requests = declared(program, planner.hooks).values()
    for batch in sample_batches(planner) if peek else ():
        feeds = planner.input.with_extras(batch)
        found = program.checker.problems([Request(TRAINING, program.runs, feeds), *requests])
        if found is None:
            continue
        missing = [p for p in found.problems if opaque and p.kind is MissingFeedError]
        doubts = [f"Unless {opaque} feeds them, {problem}" for problem in missing]
        if certain := [problem for problem in found.problems if problem not in missing]:
            problems.append(refusal(_HEADLINE, certain))
            break
    else:
        problems += _scan(program, source, planner.checker, batch_size)
    for hook in runtime.find(EvalHook):
        if isinstance(found := hook.problems(), StepRefused):
            problems.append(refusal(_HEADLINE, list(map(_with_eval_fix, found.problems))))
    for watcher in runtime.find(MetricWatcher):
        try:
            watcher.check_name()
        except UsageError as error:
            problems.append(error)
    if problems:
        raise _combined(problems)
    return doubts


def inspect_first_step(planner: Planner, request: StepRequest) -> None:
    """Check what later steps will ask for, now that every hook has shown what it feeds."""
    later = declared(planner.program, (h for h in planner.hooks if h not in request.asked))
    if found := planner.program.checker.problems([*request.requests, *later.values()]):
        raise refusal(_HEADLINE, found.problems)


def sample_batches(planner: Planner) -> list[Mapping[Any, Any]]:
    inputs, batches = planner.program.model.inputs, planner.input.source.samples()
    return [{inputs[name]: value for name, value in batch.items()} for batch in batches]


def _may_feed(entry: HookEntry) -> bool:
    return state_key(entry.hook) is None


def declared(program: Program, hooks: Iterable[HookEntry]) -> dict[HookEntry, Request]:
    """What hooks say that they need. Their functions are not called, as those may have effects."""
    requests = {}
    for entry in hooks:
        if isinstance(hook := entry.hook, Hook) and (hook.feeds or hook.fetches is not None):
            # Scheduled hooks may never meet on one step, so their feeds are no certain conflict.
            feeds = DefaultFeeds() if entry.schedule or type(hook.feeds) is DefaultFeeds else {}
            for key, value in (hook.feeds or {}).items():
                if callable(value):
                    feeds.update({part: _zeros(part) for part in program.checker.resolve(key)})
                else:
                    feeds[key] = value
            requests[entry] = entry.request(hook.fetches, feeds)
    return requests


def _zeros(tensor: tf.Tensor) -> np.ndarray:
    sizes = tensor.shape.as_list() if tensor.shape.rank else []
    shape = [1 if size is None else size for size in sizes]
    return np.full(shape, b"" if tensor.dtype == tf.string else 0, tensor.dtype.as_numpy_dtype)


def _scan(
    program: Program, source: Source, checker: FeedChecker, batch_size: int
) -> Iterator[FeedError]:
    """Look through arrays for a value that a cast would corrupt or that breaks a feed rule."""
    arrays = source.arrays or {}
    columns = {program.model.inputs[name]: column for name, column in arrays.items()}
    if not checker.rules:
        columns = {t: column for t, column in columns.items() if _may_corrupt(column, t)}
    if not columns:
        return
    rows = batch_size
    if not checker.rules and all(not t.shape[:1].is_fully_defined() for t in columns):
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
