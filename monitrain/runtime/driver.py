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
from monitrain.runtime.entry import PROTOCOL, DeclaringHook, HookEntry
from monitrain.runtime.request import StepRequest
from monitrain.runtime.shared import Runtime

logger = logging.getLogger("monitrain")

_Values = v1.train.SessionRunValues  # Looking a name up in `v1` is slow.


class HookDriver:
    """Hooks that share one `Runtime`."""

    def __init__(self, hooks: Sequence[Any], runtime: Runtime) -> None:
        for hook in hooks:
            if isinstance(hook, type) or not any(hasattr(hook, name) for name in PROTOCOL):
                raise UsageError(f"hooks must hold SessionRunHook instances, not {hook!r}.")
        self.entries = list(map(HookEntry, hooks, labels(hooks)))
        self._no_values = _Values(None, v1.RunOptions(), v1.RunMetadata())
        self.join(runtime)

    def join(self, runtime: Runtime) -> None:
        """Make these hooks part of the run that `runtime` belongs to."""
        self.runtime, self._state = runtime, runtime.state
        for entry in self.entries:
            key = runtime.add_hook(entry.hook)
            if isinstance(entry.hook, DeclaringHook):
                entry.hook.attach(runtime)
            runtime.restore_hook(key)

    def begin(self, *, plain_hooks: bool = True) -> None:
        """`plain_hooks=False` leaves out the hooks that have nothing to declare, for a dry run."""
        for entry in self.entries:
            if plain_hooks or isinstance(entry.hook, DeclaringHook):
                entry.begin(self.runtime)
        self._askers = [entry for entry in self.entries if entry.asks]
        self._listeners = [entry for entry in self.entries if entry.listens]
        self._always_watched = any(entry.sees_every_step for entry in self.entries)
        self._schedules = [entry.schedule for entry in self.entries if entry.schedule]

    def start(self, session: v1.Session, coord: Any, sync_step: Callable[[], bool]) -> None:
        """Tell the hooks of a new session.

        Args:
            sync_step: Brings the step up to date after hooks' own runs, and says if it moved.
        """
        is_first, self.runtime.session = self.runtime.session is None, session
        self._sync_step = sync_step
        self._state.mark_consistent()
        self.reschedule()
        for entry in self.entries:
            if is_first:
                self.runtime.first_step = self._state.step
            entry.call("after_create_session", session, coord)
            if sync_step():  # The hook restored other weights, or reset the step.
                self.reschedule()
        if is_first:
            self.runtime.first_step = self._state.step
        self.run_deferred()

    def reschedule(self) -> None:
        for schedule in self._schedules:
            schedule.restart(self._state.step)

    def before_run(self, request: StepRequest) -> None:
        """Add to `request` what the hooks that are due ask for."""
        step, requests = request.step, request.requests
        for entry in self._askers:
            if entry.schedule is None or entry.schedule.due(step):
                args = entry.before_run(request.context)
                request.asked[entry] = 0 if args is None else len(requests)
                if args is not None:
                    requests.append(entry.request(args.fetches, args.feed_dict))
                    if args.options is not None:
                        request.add_options(args.options)

    def after_run(self, request: StepRequest, results: Sequence[Any]) -> None:
        """Tell the hooks that are due. One's failure hides the step from none of the others."""
        state, failures = self._state, list[Exception]()
        step = state.step
        not_due = self._tell(self._listeners, request, results, failures)
        if self._sync_step():  # A hook's own run has moved the step, so others may be due now.
            if state.step < step:
                self.reschedule()
            self._tell(not_due, request, results, failures)
        for entry in request.asked:
            if entry.schedule and not entry.listens:
                entry.schedule.restart(state.step)
        if request.context.stop_requested:
            state.request_stop()
        if failures:
            _raise_first(failures)
        if self.runtime.deferred:
            self.run_deferred()

    def end(self, session: v1.Session) -> None:
        """End every hook and save, whichever of them fails; then raise the first failure."""
        _raise_first(self._call_all("end", session))

    def on_exception(self, error: BaseException) -> None:
        """Tell every hook and save. Nothing that fails here may hide `error`."""
        _report(self._call_all("on_exception", error))

    def unwatched_steps(self) -> float:
        """How many steps can run before the next one that a hook must see."""
        if self._always_watched:
            return 0
        step = self._state.step + 1
        gaps = (0 if each.due(step) else each.next_step - step for each in self._schedules)
        return min(gaps, default=math.inf)

    def run_deferred(self) -> None:
        _raise_first(_attempt(self._deferred()))

    def _tell(
        self,
        entries: Iterable[HookEntry],
        request: StepRequest,
        results: Sequence[Any],
        failures: list[Exception],
    ) -> list[HookEntry]:
        """Call `after_run` on those of `entries` that are due, and return those that are not."""
        state, context, empty, not_due = self._state, request.context, self._no_values, []
        if request.options is not None or request.metadata is not None:
            empty = _Values(None, request.options or empty[1], request.metadata or empty[2])
        for entry in entries:
            slot, schedule = request.asked.get(entry), entry.schedule
            if slot is None and entry.asks:
                continue
            if schedule and not schedule.due(state.step):
                not_due.append(entry)
                continue
            values = _Values(results[slot], empty[1], empty[2]) if slot else empty
            try:
                entry.after_run(context, values)
            except Exception as error:
                failures.append(error)
            if context.stop_requested:
                state.request_stop(f"requested by {entry.label}")
            if schedule:
                schedule.restart(state.step)
        return not_due

    def _call_all(self, name: str, argument: Any) -> list[Exception]:
        calls = (functools.partial(entry.call, name, argument) for entry in self.entries)
        return _attempt(itertools.chain(calls, self._deferred()))

    def _deferred(self) -> Iterator[Callable[[], None]]:
        deferred = self.runtime.deferred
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
