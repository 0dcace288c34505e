"""Drives a group of hooks from the callbacks of a stock session."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain.errors import FeedError
from monitrain.feeds import CALLER, FeedChecker, Request
from monitrain.runtime.executor import Executor
from monitrain.runtime.group import HookGroup, Turn
from monitrain.runtime.view import RunView

PREEMPTIONS = (tf.errors.AbortedError, tf.errors.UnavailableError)


class StockAdapter(v1.train.SessionRunHook):
    """Subclasses decide how the group's requests reach the session."""

    def __init__(self, hooks: Sequence[Any]) -> None:
        self.hooks = list(hooks)

    def begin(self) -> None:
        self._group = HookGroup(self.hooks, RunView())
        self._group.begin()

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
        # The session is all that separately listed hooks have in common, so it holds their view.
        run = session.__dict__.setdefault("monitrain_run", self._group.run)
        self._group.join(run)
        self._executor = Executor(session, self._checker(session.graph), run)
        self._ended = False
        session.close = functools.partial(self._close, session.close)
        for hook in self.hooks:
            if hasattr(hook, "resume_in"):
                hook.resume_in(session)
        self._executor.read_step()
        self._group.start(session, coord, self._executor.read_step)
        if run.stop_reason:
            coord.request_stop()

    def end(self, session: v1.Session) -> None:
        self._ended = True
        self._executor.read_step()
        self._group.end(session)

    def _close(self, close: Callable[[], None]) -> None:
        """Stock tells hooks nothing of an exception, but closes the session while handling it."""
        run, error = self._group.run, sys.exception()
        try:
            if error and not self._ended and not isinstance(error, PREEMPTIONS):
                # Which op failed is not known here, so any failure inside a run may be a tear.
                inside = isinstance(error, tf.errors.OpError | KeyboardInterrupt)
                run.torn = inside and not isinstance(error, FeedError)
                self._group.on_exception(error)
        finally:
            close()
            run.resources.close()

    def _checker(self, graph: tf.Graph) -> FeedChecker:
        return FeedChecker(graph, mode="off")

    def _ask(self, run_context: Any) -> Turn:
        fetches, feeds, _ = run_context.original_args
        step = self._group.run.step + self._executor.advances(fetches)
        self._turn = Turn(run_context, Request(CALLER, fetches, feeds), step, None, None)
        self._group.before_run(self._turn)
        return self._turn

    def _tell(self, run_values: Any, results: Sequence[Any]) -> None:
        turn = self._turn
        turn.options, turn.metadata = run_values.options, run_values.run_metadata
        self._group.after_run(turn, results)
        if self._group.run.stop_reason:
            turn.context.request_stop()


class LoneHookAdapter(StockAdapter):
    """A `Hook` listed directly in a stock session, which does the merging and running itself."""

    def before_run(self, run_context: Any) -> Any:
        turn = self._ask(run_context)
        caller, *asked = turn.requests
        if not asked:
            return None
        (request,) = asked
        feeds = request.feed_dict
        if request.defaults:
            resolve = self._executor.checker.resolve
            taken = {tensor for key in caller.feed_dict or () for tensor in resolve(key)}
            feeds = {k: v for k, v in request.defaults.items() if taken.isdisjoint(resolve(k))}
        return v1.train.SessionRunArgs(request.fetches, feeds, turn.options)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        run = self._group.run
        run.step = self._turn.step  # Stands only where the graph has no step to read.
        run.revision += 1
        self._executor.read_step()
        self._tell(run_values, [None, run_values.results])
