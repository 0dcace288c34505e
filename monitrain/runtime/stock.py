"""Drives hooks from the callbacks of a stock session."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain.errors import FeedError
from monitrain.feeds import CALLER, FeedChecker, Request
from monitrain.runtime.driver import HookDriver
from monitrain.runtime.entry import PROTOCOL, Redirect, own_method
from monitrain.runtime.request import StepRequest
from monitrain.runtime.shared import Runtime
from monitrain.runtime.stepper import Stepper

PREEMPTIONS = (tf.errors.AbortedError, tf.errors.UnavailableError)


class StockAdapter(v1.train.SessionRunHook):
    """A stock hook that holds a driver. Subclasses decide how its requests reach the session.

    Attributes:
        stepper: On the raw session, from `after_create_session` on.
        request: That of the run under way.
    """

    def __init__(
        self, hooks: Sequence[Any], check_feeds: str = "off", feed_rules: Sequence[Any] = ()
    ) -> None:
        self.hooks, self.check_feeds, self.feed_rules = list(hooks), check_feeds, list(feed_rules)

    def begin(self) -> None:
        self._driver = HookDriver(self.hooks, Runtime())
        self._driver.begin()

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
        # The session is all that separately listed hooks have in common, so it holds their runtime.
        runtime = vars(session).setdefault("monitrain_runtime", self._driver.runtime)
        self._driver.join(runtime)
        checker = FeedChecker(
            session.graph, mode=self.check_feeds, rules=self.feed_rules, can_skip_hooks=False
        )
        self.stepper = Stepper(session, checker, runtime.state)
        self._ended = False
        session.close = functools.partial(self._close, session.close)
        for hook in self.hooks:
            if hasattr(hook, "resume_in"):
                hook.resume_in(session)
        self.stepper.read_step()
        self._driver.start(session, coord, self.stepper.sync_step)
        if runtime.state.stop_reason:
            coord.request_stop()

    def end(self, session: v1.Session) -> None:
        self._ended = True
        self.stepper.read_step()
        self._driver.end(session)

    def ask_hooks(self, run_context: Any) -> StepRequest:
        fetches, feeds, _ = run_context.original_args
        step = self._driver.runtime.state.step + self.stepper.expected_advance(fetches)
        self.request = StepRequest(run_context, Request(CALLER, fetches, feeds), step)
        self._driver.before_run(self.request)
        return self.request

    def tell_hooks(self, run_values: Any, results: Sequence[Any]) -> None:
        request = self.request
        request.options, request.metadata = run_values.options, run_values.run_metadata
        self._driver.after_run(request, results)
        if self._driver.runtime.state.stop_reason:
            request.context.request_stop()

    def _close(self, close: Callable[[], None]) -> None:
        """Stock tells hooks nothing of an exception, but closes the session while handling it."""
        runtime, error = self._driver.runtime, sys.exception()
        try:
            if error and not self._ended and not isinstance(error, PREEMPTIONS):
                # Which op failed is not known here, so any failure inside a run may be a bad one.
                inside = isinstance(error, tf.errors.OpError | KeyboardInterrupt)
                if inside and not isinstance(error, FeedError):
                    runtime.state.mark_partial_update()
                self._driver.on_exception(error)
        finally:
            close()
            runtime.resources.close()


class LoneHookAdapter(StockAdapter):
    """For a `Hook` listed directly in a stock session, which merges and runs requests itself.

    From `begin` to `end`, the session's calls to the hook come here first.
    """

    def __init__(self, hook: Any) -> None:
        super().__init__([hook])
        self._is_calling = False

    @staticmethod
    def take_over(hook: Any) -> None:
        """What a stock session gets when it calls the hook's `begin`."""
        adapter = LoneHookAdapter(hook)
        _undo_redirects(hook)
        adapter.begin()
        for name in PROTOCOL[1:]:
            vars(hook)[name] = Redirect(
                functools.partial(adapter._call, name), vars(hook).get(name)
            )

    def before_run(self, run_context: Any) -> Any:
        request = self.ask_hooks(run_context)
        caller, *asked = request.requests
        if not asked:
            return None
        (own,) = asked
        feeds = own.feed_dict
        if own.defaults:
            resolve = self.stepper.checker.resolve
            taken = {tensor for key in caller.feed_dict or () for tensor in resolve(key)}
            feeds = {k: v for k, v in own.defaults.items() if taken.isdisjoint(resolve(k))}
        return v1.train.SessionRunArgs(own.fetches, feeds, request.options)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        state = self._driver.runtime.state
        state.set_step(self.request.step)  # Stands only where the graph has no step to read.
        state.note_change()
        self.stepper.read_step()
        self.tell_hooks(run_values, [None, run_values.results])

    def end(self, session: v1.Session) -> None:
        _undo_redirects(self.hooks[0])
        super().end(session)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if self._is_calling:  # One of the hook's methods is calling another.
            return own_method(self.hooks[0], name)(*args, **kwargs)
        self._is_calling = True
        try:
            return getattr(self, name)(*args, **kwargs)
        finally:
            self._is_calling = False


def _undo_redirects(hook: Any) -> None:
    for name in PROTOCOL[1:]:
        if isinstance(redirect := vars(hook).get(name), Redirect):
            del vars(hook)[name]
            vars(hook).update({name: redirect.hidden} if redirect.hidden else {})
