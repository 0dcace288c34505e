"""TensorFlow's `MonitoredSession`, holding a hook driver and a stepper."""

import contextlib
import logging
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain._tf.graph import reopen
from monitrain.feeds import CALLER, Request
from monitrain.hooks.saver import CheckpointSaverHook
from monitrain.runtime.driver import HookDriver
from monitrain.runtime.request import StepRequest
from monitrain.runtime.stepper import Stepper
from monitrain.runtime.stock import PREEMPTIONS
from monitrain.session.audit import StepAudit
from monitrain.session.interrupts import Interrupts
from monitrain.session.recovery import RetryingCreator

logger = logging.getLogger("monitrain")

_Args, _Context = v1.train.SessionRunArgs, v1.train.SessionRunContext  # `v1` is slow to ask.
_END_OF_INPUT = (tf.errors.OutOfRangeError, StopIteration)


class _OnNewSession(v1.train.SessionRunHook):
    """The one hook that TensorFlow's session has. Runs go round it, for speed."""

    def __init__(self, start: Callable[..., None]) -> None:
        self.after_create_session = start


class DrivenSession(v1.train.MonitoredSession):
    """Stock creates, coordinates and closes the raw session; this runs steps and hooks on it.

    Args:
        hooks: They have had their `begin`.
        make_stepper: Called with each raw session.

    Attributes:
        stepper: That of the current raw session. A recovery replaces it.
    """

    def __init__(
        self,
        hooks: HookDriver,
        creator: RetryingCreator,
        make_stepper: Callable[[v1.Session], Stepper],
        stop_grace_period_secs: float = 120,
    ) -> None:
        self.hooks, self.interrupts = hooks, Interrupts(hooks)
        self._graph, self._creator, self._make_stepper = (
            v1.get_default_graph(),
            creator,
            make_stepper,
        )
        self._runtime = runtime = hooks.runtime
        self._state = runtime.state
        self._closed = False
        self._other_input_ended: BaseException | None = None  # It must not pass for training's end.
        self._coord: Any = None
        was_open = not self._graph.finalized
        try:
            super().__init__(creator, [_OnNewSession(self._start)], stop_grace_period_secs)
        except BaseException as error:
            if self._coord:
                hooks.on_exception(error)
                self._coord.request_stop()
                self._raw.close()
            if was_open:
                reopen(self._graph)
            runtime.resources.close()
            raise
        self._release = weakref.finalize(self, runtime.resources.close)  # Also if never closed.
        if runtime.find(CheckpointSaverHook):
            self.interrupts.signals.install()

    @property
    def step(self) -> int:
        """The global step, as of the last run."""
        return self._state.step

    @property
    def stop_reason(self) -> str | None:
        """Why the session stopped, or None while it goes on."""
        return self._state.stop_reason

    def request_stop(self, reason: str = "requested") -> None:
        """Make `should_stop` true."""
        self._state.request_stop(reason)

    def should_stop(self) -> bool:
        if self.interrupts.signals.pending:
            self.interrupts.answer()
        # Stock has more to say only once the coordinator has stopped, and it is slow to ask.
        if self._state.stop_reason is None and self._coord.should_stop() and super().should_stop():
            self._state.request_stop("requested by the coordinator")
        return self._state.stop_reason is not None

    def run(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        """Run `fetches` together with what the hooks ask for."""
        return self.guarded(self._run_with_hooks, fetches, feed_dict, options, run_metadata)

    def run_without_hooks(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        """Run `fetches` alone, with feeds checked. It also works after the stop."""

        def run() -> Any:
            prepared = self.stepper.checker.prepare([Request(CALLER, fetches, feed_dict)], None)
            try:
                return self.stepper.run([prepared], options, run_metadata, is_step=False)[0]
            except tf.errors.OutOfRangeError as error:
                self._other_input_ended = error
                raise

        return self.guarded(run)

    def run_step_fn(self, step_fn: Callable[[Any], Any]) -> Any:
        """As in stock: after a recovery the whole function runs again, on the new session."""

        def call() -> Any:
            self._state.note_change()  # The raw session may change anything.
            result = step_fn(self.StepContext(self._raw, self._run_with_hooks))
            self.stepper.sync_step()
            return result

        return self.guarded(call)

    def guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        """Call `action` with signals held back, and again after each recovery."""
        if self._closed:
            raise RuntimeError("The session is closed.")
        with self.interrupts:
            stop_reason = self._state.stop_reason
            while True:
                try:
                    return action(*args)
                except PREEMPTIONS as error:
                    self._recover(error, stop_reason)
                except Exception:
                    # A queue runner that lost its server shows here as a closed queue.
                    if not isinstance(cause := self._background_error(), PREEMPTIONS):
                        raise
                    self._recover(cause, stop_reason)

    def close(self) -> None:
        if self._closed:
            raise RuntimeError("Session is already closed.")
        self.close_after(None)

    def close_after(self, error: BaseException | None) -> None:
        """End the hooks, or tell them of `error`; then close."""
        with self.interrupts, contextlib.ExitStack() as closing:
            closing.callback(self.interrupts.close)
            closing.callback(self._close_stock)
            closing.callback(self._release)
            error = error or self._background_error()  # Stock's close raises the latter.
            if error is None:
                self._state.request_stop("closed")
                self.stepper.read_step()
                self.hooks.end(self._raw)
            elif error is not self.interrupts.reported and not self.interrupts.signals.forced:
                self._state.request_stop("error")
                self.hooks.on_exception(error)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if type(error) in _END_OF_INPUT and error is not self._other_input_ended:
            asked = "step_fn has requested" in str(error)
            self._state.request_stop("requested" if asked else "end_of_data")
            error = None
        if not self._closed:
            self.close_after(error)
        return error is None

    def _start(self, session: v1.Session, coord: Any) -> None:
        before, is_recovery = self._state.step, self._coord is not None
        self._raw, self._coord, self.stepper = session, coord, self._make_stepper(session)
        self._audit = StepAudit(self.stepper, self._runtime)
        if self.stepper.read_step() < before and is_recovery:
            logger.warning(
                "Rolled back from step %d to step %d, the last saved.", before, self.step
            )
        self.hooks.start(session, coord, self.stepper.sync_step)

    def _run_with_hooks(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        state, stepper = self._state, self.stepper
        advance = stepper.expected_advance(fetches)
        # A finished job may still be asked for its step, or to initialise an iterator.
        if state.stop_reason and (advance or state.has_stepped):
            raise RuntimeError(
                f"Run called even after should_stop requested ({state.stop_reason}, at step "
                f"{state.step}). Check should_stop() first, or call run_without_hooks()."
            )
        context, before = _Context(_Args(fetches, feed_dict), self._raw), state.step
        caller = Request(CALLER, fetches, feed_dict)
        request = StepRequest(context, caller, before + advance, options, run_metadata)
        running = None
        try:
            self.hooks.before_run(request)
            prepared = running = stepper.checker.prepare(request.requests, request.step)
            self._audit.before(prepared)
            results = stepper.run([prepared], request.options, request.metadata)
            running = None
            if advance:
                state.note_step_taken()
            if state.step < before:
                self.hooks.reschedule()
            self.hooks.after_run(request, results)
        except _END_OF_INPUT as error:
            if running is None or not self._audit.ends_training(error, running):
                self._other_input_ended = error
            raise
        if state.step == before:
            self._audit.stood_still(prepared.signature)
        return results[0]

    def _recover(self, error: Exception, stop_reason: str | None) -> None:
        """Have stock make a new session, which it does when a step function fails this way.

        Args:
            stop_reason: As it was before the failed step, which a rollback may undo.
        """
        self._state.replace_stop_reason(stop_reason)
        self._creator.failure, unraised = error, [error]
        self._state.mark_partial_update()

        def fail_once(step_context: Any) -> None:
            if unraised:
                raise unraised.pop()

        super().run_step_fn(fail_once)

    def _background_error(self) -> Exception | None:
        """What stopped a queue runner or another of the coordinator's threads."""
        try:
            self._coord.raise_requested_exception()
        except Exception as error:
            return error
        return None

    def _close_stock(self) -> None:
        self._closed = True
        with self._graph.as_default():  # Stock reopens whichever graph is the default.
            super().close()
