"""Calls a list of hooks in order, each on its own schedule."""

import collections
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tensorflow.compat import v1

from monitrain.errors import UsageError
from monitrain.feeds import Request
from monitrain.runtime.member import PROTOCOL, Driven, Member
from monitrain.runtime.view import RunView

logger = logging.getLogger("monitrain")

_Values = v1.train.SessionRunValues  # Looking a name up in `v1` is slow.


class Turn:
    """One run as the hooks shaped it: the caller's request, then theirs."""

    __slots__ = ("context", "metadata", "options", "requests", "slots", "step")

    def __init__(self, context: Any, caller: Request, step: int, options: Any, metadata: Any):
        self.step = step  # What the step will be after the run.
        self.context = context
        self.requests = [caller]
        self.slots: dict[Member, int] = {}  # Who was asked, and the index of its request (or 0).
        self.options = options
        self.metadata = metadata

    def add_options(self, options: Any) -> None:
        """Merge as stock does, but into a copy: the caller's options are the caller's."""
        merged, earlier = v1.RunOptions(), self.options or v1.RunOptions()
        merged.MergeFrom(earlier)
        merged.MergeFrom(options)
        for name in ("trace_level", "timeout_in_ms", "inter_op_thread_pool"):
            setattr(merged, name, max(getattr(earlier, name), getattr(options, name)))
        self.options = merged
        if self.metadata is None:
            self.metadata = v1.RunMetadata()


class HookGroup:
    """Hooks that share one `RunView`."""

    def __init__(self, hooks: Sequence[Any], run: RunView) -> None:
        for hook in hooks:
            if isinstance(hook, type) or not any(hasattr(hook, name) for name in PROTOCOL):
                raise UsageError(f"hooks must hold SessionRunHook instances, not {hook!r}.")
        self.members = list(map(Member, hooks, labels(hooks)))
        self._nothing = _Values(None, v1.RunOptions(), v1.RunMetadata())
        self.join(run)

    def join(self, run: RunView) -> None:
        """Make `run` the view of these hooks."""
        self.run = run
        for member in self.members:
            key = run.enter(member.hook)
            if isinstance(member.hook, Driven):
                member.hook.__dict__["run"] = run
            run.restore_hook(key)

    def begin(self, *, plain: bool = True) -> None:
        """`plain=False` leaves out the hooks that have nothing to declare, for a dry run."""
        for member in self.members:
            if plain or isinstance(member.hook, Driven):
                member.begin(self.run)
        self._askers = [member for member in self.members if member.asks]
        self._listeners = [member for member in self.members if member.listens]
        self._always_watched = any(member.sees_every_step for member in self.members)
        self._schedules = [member.schedule for member in self.members if member.schedule]

    def start(self, session: v1.Session, coord: Any, read_step: Callable[[], int]) -> None:
        self.run.session = session
        self.reschedule()
        for member in self.members:
            step = self.run.step
            member.call("after_create_session", session, coord)
            if member.is_users("after_create_session") and read_step() != step:
                self.reschedule()  # It restored other weights, or reset the step.
        self.settle()

    def reschedule(self) -> None:
        for schedule in self._schedules:
            schedule.restart(self.run.step)

    def before_run(self, turn: Turn) -> None:
        """Add to `turn` what the hooks that are due ask for."""
        step, requests = turn.step, turn.requests
        for member in self._askers:
            if member.schedule is None or member.schedule.due(step):
                args = member.before_run(turn.context)
                turn.slots[member] = 0 if args is None else len(requests)
                if args is not None:
                    requests.append(member.request(args.fetches, args.feed_dict))
                    if args.options is not None:
                        turn.add_options(args.options)

    def after_run(self, turn: Turn, results: Sequence[Any]) -> None:
        """Tell the hooks that are due. One's failure hides the step from none of the others."""
        run, context, failures = self.run, turn.context, []
        nothing = self._nothing
        if turn.options is not None or turn.metadata is not None:
            nothing = _Values(None, turn.options or nothing[1], turn.metadata or nothing[2])
        for member in self._listeners:
            slot, schedule = turn.slots.get(member), member.schedule
            if slot is None and (member.asks or (schedule and not schedule.due(run.step))):
                continue
            values = _Values(results[slot], nothing[1], nothing[2]) if slot else nothing
            try:
                member.after_run(context, values)
            except Exception as error:
                failures.append(error)
            if context.stop_requested:
                run.request_stop(f"requested by {member.label}")
            if schedule:
                schedule.restart(run.step)
        for member in turn.slots:
            if member.schedule and not member.listens:
                member.schedule.restart(run.step)
        if context.stop_requested:
            run.request_stop()
        if failures:
            _raise_first(failures)
        if run.deferred:
            self.settle()

    def end(self, session: v1.Session, *, stepped: bool = False) -> None:
        """End every hook and save, whichever of them fails; then raise the first failure."""
        if stepped and self.run.model and any(member.is_users("end") for member in self.members):
            self.run.revision += 1  # It may change the weights, as by swapping in their averages.
        _raise_first(self._call_all("end", session))

    def on_exception(self, error: BaseException) -> None:
        """Tell every hook and save. Nothing that fails here may hide `error`."""
        _report(self._call_all("on_exception", error))

    def quiet_steps(self) -> float:
        """How many steps can run before the next one that a hook must see."""
        if self._always_watched:
            return 0
        step = self.run.step + 1
        gaps = (0 if each.due(step) else each.next_step - step for each in self._schedules)
        return min(gaps, default=math.inf)

    def _call_all(self, name: str, argument: Any) -> list[Exception]:
        calls = (functools.partial(member.call, name, argument) for member in self.members)
        return _attempt(itertools.chain(calls, self._deferred()))

    def settle(self) -> None:
        """Do what the hooks have deferred."""
        _raise_first(_attempt(self._deferred()))

    def _deferred(self) -> Iterator[Callable[[], None]]:
        deferred = self.run.deferred
        while deferred:
            # Threads that share a session may race here; only one gets to pop an action.
            yield from (action for action in list(deferred) if deferred.pop(action, False))


def labels(hooks: Sequence[Any]) -> list[str]:
    """A distinct name for each hook, for errors."""
    names = [getattr(hook, "name_in_errors", type(hook).__name__) for hook in hooks]
    totals, seen = collections.Counter(names), collections.Counter[str]()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(f"{name} #{seen[name]}" if totals[name] > 1 else name)
    return numbered


def _attempt(actions: Iterable[Callable[[], None]]) -> list[Exception]:
    failures = []
    for action in actions:
        try:
            action()
        except Exception as error:
            failures.append(error)
    return failures


def _raise_first(failures: Sequence[Exception]) -> None:
    if failures:
        _report(failures[1:])
        raise failures[0]


def _report(failures: Iterable[Exception]) -> None:
    for failure in failures:
        logger.error("Another error followed: %s: %s", type(failure).__name__, failure)
