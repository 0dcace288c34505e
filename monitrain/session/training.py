"""The monitored sessions that users make: stock's arguments, turned into hooks."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

from tensorflow.compat import v1

from monitrain.config import debug_requested
from monitrain.diagnostics.numerics import NumericsWatch
from monitrain.feeds import FeedChecker
from monitrain.hooks import CheckpointSaverHook
from monitrain.hooks.summaries import BoardHook, SummarySaverHook, closing_new_writers
from monitrain.hooks.validator import flatten, rules_of
from monitrain.runtime.driver import HookDriver
from monitrain.runtime.global_step import add_step_reads
from monitrain.runtime.shared import Runtime
from monitrain.runtime.stepper import Stepper
from monitrain.session.connector import Connector
from monitrain.session.monitored import DrivenSession
from monitrain.session.recovery import RetryingCreator
from monitrain.session.savers import restorer, saver_for
from monitrain.session.upgrade import upgraded

Path = str | os.PathLike[str]

_UNSET: Any = object()
_MAX_WAIT_SECS = 7200


class MonitoredTrainingSession(DrivenSession):
    """Takes the place of `tf.compat.v1.train.MonitoredTrainingSession`, and its arguments.

    Args:
        check_feeds: "error" refuses a bad run, "warn" logs the problem, "off" does neither.
        feed_rules: Functions from a run's feeds to a complaint or None.
        fast: False leaves every run to stock's `run`, after the checks.
    """

    def __init__(
        self,
        master: str = "",
        is_chief: bool = True,
        checkpoint_dir: Path | None = None,
        scaffold: v1.train.Scaffold | None = None,
        hooks: Iterable[Any] | None = None,
        chief_only_hooks: Iterable[Any] | None = None,
        save_checkpoint_secs: float | None = _UNSET,
        save_summaries_steps: int | None = _UNSET,
        save_summaries_secs: float | None = _UNSET,
        config: v1.ConfigProto | None = None,
        stop_grace_period_secs: float = 120,
        log_step_count_steps: int | None = 100,
        max_wait_secs: float = _MAX_WAIT_SECS,
        save_checkpoint_steps: int | None = _UNSET,
        summary_dir: Path | None = None,
        save_graph_def: bool = True,
        *,
        check_feeds: str = "error",
        feed_rules: Iterable[Any] = (),
        fast: bool = True,
    ) -> None:
        scaffold = scaffold or v1.train.Scaffold()
        directory = os.fspath(checkpoint_dir) if checkpoint_dir else None
        given = list(chief_only_hooks or ()) if is_chief else [], list(hooks or ())
        first, last = (list(upgraded(part)) for part in given)
        added: list[Any] = []
        save_steps, save_secs = _interval(save_checkpoint_steps, save_checkpoint_secs, (None, 600))
        saves = directory and (save_steps or save_secs)
        if is_chief and (events := os.fspath(summary_dir or directory or "")):
            steps, secs = _interval(save_summaries_steps, save_summaries_secs, (100, None))
            rate_steps, _ = _interval(log_step_count_steps, None, (None, None))
            if saves or steps or secs or rate_steps:
                added.append(BoardHook(events, {}, rate_steps))
            if steps or secs:
                added.append(SummarySaverHook(events, scaffold, steps, secs))
                cause = "summary_dir" if summary_dir else "checkpoint_dir"
                added[-1].name_in_errors = f"SummarySaverHook (added because {cause} is set)"
        if is_chief and directory and saves and not saver_for(directory, first + last):
            added.append(
                CheckpointSaverHook(
                    directory,
                    save_secs,
                    save_steps,
                    scaffold=scaffold,
                    save_graph_def=save_graph_def,
                )
            )
        all_hooks = [*first, *added, *last]
        runtime = Runtime(directory=directory)
        find_restore = restorer(directory, all_hooks, scaffold)
        connector = Connector(runtime, scaffold, find_restore, config, master)
        as_worker = functools.partial(connector.as_worker, max_wait_secs)
        creator = RetryingCreator(
            connector.as_chief if is_chief else as_worker,
            runtime.state,
            max_wait_secs if master else None,
        )
        rules = [*feed_rules, *rules_of([*given[0], *given[1]])]
        make_stepper = _stepper_maker(runtime, check_feeds, rules, fast)
        super().__init__(_begun(all_hooks, runtime), creator, make_stepper, stop_grace_period_secs)


class MonitoredSession(DrivenSession):
    """Takes the place of `tf.compat.v1.train.MonitoredSession`: `session_creator` restores."""

    def __init__(
        self,
        session_creator: v1.train.SessionCreator | None = None,
        hooks: Iterable[Any] | None = None,
        stop_grace_period_secs: float = 120,
        *,
        check_feeds: str = "error",
        feed_rules: Iterable[Any] = (),
        fast: bool = True,
    ) -> None:
        runtime, given = Runtime(), list(hooks or ())
        create = (session_creator or v1.train.ChiefSessionCreator()).create_session

        def connect() -> v1.Session:
            session = create()
            for hook in flatten(given):  # Ours resumes by itself, as it does in stock's session.
                if isinstance(hook, CheckpointSaverHook):
                    hook.resume_in(session)
            return session

        is_remote = isinstance(session_creator, v1.train.WorkerSessionCreator)
        creator = RetryingCreator(connect, runtime.state, _MAX_WAIT_SECS if is_remote else None)
        make_stepper = _stepper_maker(runtime, check_feeds, [*feed_rules, *rules_of(given)], fast)
        begun = _begun(list(upgraded(given)), runtime)
        super().__init__(begun, creator, make_stepper, stop_grace_period_secs)


def _stepper_maker(
    runtime: Runtime, check_feeds: str, rules: Iterable[Any], fast: bool
) -> Callable[[v1.Session], Stepper]:
    checker = FeedChecker(v1.get_default_graph(), mode=check_feeds, rules=rules)

    def make_stepper(session: v1.Session) -> Stepper:
        debug = NumericsWatch(session, runtime.directory) if debug_requested() else None
        return Stepper(session, checker, runtime.state, fast=fast, debug=debug)

    return make_stepper


def _begun(hooks: list[Any], runtime: Runtime) -> HookDriver:
    driver = HookDriver(hooks, runtime)
    with closing_new_writers(runtime):
        driver.begin()
    add_step_reads(v1.get_default_graph())
    return driver


def _interval(steps: Any, secs: Any, default: tuple[Any, Any]) -> tuple[Any, Any]:
    """Stock's reading of a steps-or-seconds pair: giving either drops the default."""
    if steps is _UNSET and secs is _UNSET:
        return default
    steps, secs = (None if n is _UNSET or not n or n < 0 else n for n in (steps, secs))
    return steps, secs
