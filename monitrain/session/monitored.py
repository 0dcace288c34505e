"""TensorFlow's `MonitoredSession`, with our own way through a run."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain._tf.graph import reopen
from monitrain._tf.hooks import cached_writers
from monitrain.diagnostics.numerics import NumericsWatch
from monitrain.feeds import CALLER, FeedChecker, Prepared, Request
from monitrain.hooks.saver import CheckpointSaverHook
from monitrain.hooks.summaries import close_writer
from monitrain.runtime.executor import Executor
from monitrain.runtime.group import HookGroup, Turn
from monitrain.runtime.step import add_step_reads
from monitrain.runtime.stock import PREEMPTIONS
from monitrain.runtime.view import RunView
from monitrain.session.creator import Creator
from monitrain.session.forensics import failed_op, may_have_torn
from monitrain.session.signals import SignalGuard, on_main_thread
from monitrain.session.stepping import StepAudit

logger = logging.getLogger("monitrain")

_Args, _Context = v1.train.SessionRunArgs, v1.train.SessionRunContext  # `v1` is slow to ask.
_END_OF_INPUT = (tf.errors.OutOfRangeError, StopIteration)


class _Lifecycle(v1.train.SessionRunHook):
    """The one hook that TensorFlow's session has. Runs go round it, for speed."""

    def __init__(self, begin: Callable[..., None], start: Callable[..., None]) -> None:
        self.begin, self.after_create_session = begin, start


class Session(v1.train.MonitoredSession):
    """Stock creates, coordinates and closes the raw session; this runs steps and hooks on it."""

    _caller = CALLER

    def __init__(
        self,
        hooks: Sequence[Any],
        run: RunView,
        creator: Creator,
        *,
        check_feeds: str = "error",
        feed_rules: Iterable[Any] = (),
        fast: bool = True,
        debug_numerics: bool = False,
        stop_grace_period_secs: float = 120,
    ) -> None:
        self._graph = graph = v1.get_default_graph()
        self._run, self._creator, self._fast = run, creator, fast
        self._checker = FeedChecker(
            graph, mode=check_feeds, rules=feed_rules, can_skip_hooks=run.model is None
        )
        self._debug = debug_numerics or os.environ.get("MONITRAIN_DEBUG", "0") not in ("", "0")
        self._group = HookGroup(hooks, run)
        signals = self._signals = SignalGuard(self._answer_signal)
        run.signalled = lambda: signals.pending
        self._busy: list[None] = []  # One entry for each thread that is inside a call.
        self._closed = self._stepped = False
        self._foreign: BaseException | None = None  # An end of input, but not the training's.
        self._told: BaseException | None = None
        self._coord: Any = None
        was_open = not graph.finalized
        try:
            lifecycle = _Lifecycle(self._begin, self._start)
            super().__init__(creator, [lifecycle], stop_grace_period_secs)
        except BaseException as error:
            if self._coord:
                self._group.on_exception(error)
                self._coord.request_stop()
                run.session.close()
            if was_open:
                reopen(graph)
            run.resources.close()
            raise
        self._release = weakref.finalize(self, run.resources.close)  # Also if never closed.
        if run.find(CheckpointSaverHook):
            self._signals.install()

    @property
    def step(self) -> int:
        """The global step, as of the last run."""
        return self._run.step

    @property
    def stop_reason(self) -> str | None:
        """Why the session stopped, or None while it goes on."""
        return self._run.stop_reason

    def request_stop(self, reason: str = "requested") -> None:
        """Make `should_stop` true."""
        self._run.request_stop(reason)

    def should_stop(self) -> bool:
        if self._signals.pending:
            self._answer_signal()
        # Stock has more to say only once the coordinator has stopped, and it is slow to ask.
        if self._run.stop_reason is None and self._coord.should_stop() and super().should_stop():
            self._run.request_stop("requested by the coordinator")
        return self._run.stop_reason is not None

    def run(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        """Run `fetches` together with what the hooks ask for."""
        return self._guarded(self._run_once, fetches, feed_dict, options, run_metadata)

    def run_without_hooks(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        """Run `fetches` alone, with feeds checked. It also works after the stop."""

        def run() -> Any:
            executor = self._executor
            prepared = self._checker.prepare([Request(CALLER, fetches, feed_dict)], None)
            try:
                flat = executor.call(prepared, options, run_metadata)
            except tf.errors.OutOfRangeError as error:
                self._foreign = error
                raise
            executor.read_step()
            return executor.results(prepared, flat)[0]

        return self._guarded(run)

    def run_step_fn(self, step_fn: Callable[[Any], Any]) -> Any:
        """As in stock: after a recovery the whole function runs again, on the new session."""

        def call() -> Any:
            def run_with_hooks(
                fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
            ) -> Any:
                return self._run_once(fetches, feed_dict, options, run_metadata)

            self._run.revision += 1  # The raw session may change anything.
            result = step_fn(self.StepContext(self._run.session, run_with_hooks))
            self._executor.read_step()
            return result

        return self._guarded(call)

    def close(self) -> None:
        if self._closed:
            raise RuntimeError("Session is already closed.")
        self._close(None)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if type(error) in _END_OF_INPUT and error is not self._foreign:
            asked = "step_fn has requested" in str(error)
            self._run.request_stop("requested" if asked else "end_of_data")
            error = None
        if not self._closed:
            self._close(error)
        return error is None

    def _begin(self) -> None:
        known = set(cached_writers())
        self._group.begin()
        if self._run.model is None:  # The Trainer fetches the new step itself.
            add_step_reads(self._graph)
        for directory in cached_writers().keys() - known:  # Stock hooks never close theirs.
            self._run.resources.callback(close_writer, directory)

    def _start(self, session: v1.Session, coord: Any) -> None:
        run, before = self._run, self._run.step
        run.session, run.torn, self._coord = session, False, coord
        self._executor = Executor(session, self._checker, run, self._fast)
        self._watch = None
        if self._debug:
            loss = run.model and run.model.step_loss
            loss = None if loss is None else self._graph.as_graph_element(loss)
            self._watch = NumericsWatch(session, run.directory, loss=loss)
        self._audit = StepAudit(self._executor.global_step, run)
        if self._executor.read_step() < before:
            logger.warning("Rolled back from step %d to step %d, the last saved.", before, run.step)
        self._group.start(session, coord, self._executor.read_step)

    def _guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        """Call `action` with signals held back, and again after each recovery."""
        if self._closed:
            raise RuntimeError("The session is closed.")
        self._busy.append(None)
        try:
            while True:
                try:
                    return action(*args)
                except PREEMPTIONS as error:
                    self._recover(error)
        finally:
            self._busy.pop()
            if self._signals.pending:
                self._answer_signal()

    def _recover(self, error: Exception) -> None:
        """Have stock make a new session, which it does when a step function fails this way."""
        self._creator.failure, self._run.torn, unraised = error, True, [error]

        def fail_once(step_context: Any) -> None:
            if unraised:
                raise unraised.pop()

        super().run_step_fn(fail_once)

    def _run_once(self, fetches: Any, feed_dict: Any, options: Any, metadata: Any) -> Any:
        run = self._run
        advances = self._executor.advances(fetches)
        # A finished job may still be asked for its step, or to initialise an iterator.
        if run.stop_reason and (advances or self._stepped):
            raise RuntimeError(
                f"Run called even after should_stop requested ({run.stop_reason}, at step "
                f"{run.step}). Check should_stop() first, or call run_without_hooks()."
            )
        context = _Context(_Args(fetches, feed_dict), run.session)
        caller = Request(self._caller, fetches, feed_dict)
        turn = Turn(context, caller, run.step + advances, options, metadata)
        in_hooks = True
        try:
            self._group.before_run(turn)
            in_hooks = False
            results = self._execute(turn)
            in_hooks, self._stepped = True, self._stepped or advances
            self._group.after_run(turn, results)
        except _END_OF_INPUT as error:
            if in_hooks:
                self._foreign = error
            raise
        return results[0]

    def _execute(self, turn: Turn) -> list[Any]:
        prepared = self._checker.prepare(turn.requests, turn.step)
        before = self._run.step
        self._audit.before(prepared)
        results = self._executor.finish(prepared, self._call(prepared, turn))
        if self._run.step <= before:
            self._audit.stood_still(prepared.signature)
            if self._run.step < before:
                self._group.reschedule()
        self._run.torn = False
        return results

    def _call(self, prepared: Prepared, turn: Turn) -> list[Any]:
        """One run's flat results. It leaves `torn` set, for the caller to clear with the step."""
        run, was_torn = self._run, self._run.torn
        run.torn = True
        try:
            if self._watch:
                signature, values = prepared.signature, prepared.values
                return self._watch.run(signature, values, turn.step, turn.options, turn.metadata)
            return self._executor.call(prepared, turn.options, turn.metadata)
        except Exception as error:
            run.torn = was_torn or may_have_torn(error, prepared.signature.ops)
            if isinstance(error, tf.errors.OutOfRangeError) and self._is_foreign(prepared, error):
                self._foreign = error
            # A queue runner that lost its server shows here as a closed queue.
            if isinstance(cause := self._background_error(), PREEMPTIONS):
                raise cause from None
            raise

    def _background_error(self) -> Exception | None:
        """What stopped a queue runner or another of the coordinator's threads."""
        try:
            self._coord.raise_requested_exception()
        except Exception as error:
            return error
        return None

    def _is_foreign(self, prepared: Prepared, error: tf.errors.OutOfRangeError) -> bool:
        """Whether the input that ran out is a hook's or an evaluation's."""
        op = failed_op(error, prepared.signature.ops)
        if op is None:
            return False
        return 0 not in prepared.owners_of(op) or not self._audit.may_feed_training(op, prepared)

    def _is_between_steps(self) -> bool:
        return not self._busy

    def _answer_signal(self) -> None:
        """Save, then let the signal act. Inside a call, that waits until the call is over."""
        if not (self._signals.pending and on_main_thread() and self._is_between_steps()):
            return
        name = self._signals.pending.name
        self._busy.append(None)
        try:
            if not self._closed:
                self._group.on_exception(self._signals.exception())
                logger.warning("%s: stopped at step %d.", name, self._run.step)
        finally:
            self._busy.pop()
        try:
            # If the user's handler takes it, their own loop knows what to do; a Trainer's stops.
            if self._signals.deliver() and self._run.model:
                self._run.request_stop(name)
        except BaseException as error:
            self._told = error
            raise

    def _close(self, error: BaseException | None) -> None:
        run = self._run
        with contextlib.ExitStack() as closing:
            closing.callback(self._finish_closing)
            closing.callback(self._close_stock)
            closing.callback(self._release)
            self._busy.append(None)
            closing.callback(self._busy.pop)
            error = error or self._background_error()  # Stock's close raises the latter.
            if error is None:
                run.request_stop("closed")
                self._executor.read_step()
                self._group.end(run.session, stepped=self._stepped)
            elif error is not self._told and not self._signals.forced:
                run.request_stop("error")
                self._group.on_exception(error)

    def _close_stock(self) -> None:
        with self._graph.as_default():  # Stock reopens whichever graph is the default.
            super().close()

    def _finish_closing(self) -> None:
        self._closed = True
        self._signals.uninstall()
        self._answer_signal()
