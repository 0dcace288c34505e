"""`MonitoredTrainingSession`: stock's arguments, turned into hooks."""

import os
from collections.abc import Iterable
from typing import Any

from tensorflow.compat import v1

from monitrain.hooks import CheckpointSaverHook
from monitrain.hooks.summaries import BoardHook, SummarySaverHook
from monitrain.hooks.validator import rules_of
from monitrain.runtime.view import RunView
from monitrain.session.creator import Creator
from monitrain.session.monitored import Session
from monitrain.session.savers import restorer, saver_for
from monitrain.session.upgrade import upgraded

Path = str | os.PathLike[str]

_UNSET: Any = object()


class MonitoredTrainingSession(Session):
    """Takes the place of `tf.compat.v1.train.MonitoredTrainingSession`, and its arguments.

    Args:
        check_feeds: "error" refuses a bad run, "warn" logs the problem, "off" does neither.
        feed_rules: Functions from a run's feeds to a complaint or None.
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
        max_wait_secs: float = 7200,
        save_checkpoint_steps: int | None = _UNSET,
        summary_dir: Path | None = None,
        save_graph_def: bool = True,
        *,
        check_feeds: str = "error",
        feed_rules: Iterable[Any] = (),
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
        run = RunView(directory=directory)
        creator = Creator(
            run,
            scaffold,
            restorer(directory, all_hooks, scaffold),
            master=master,
            is_chief=is_chief,
            config=config,
            max_wait_secs=max_wait_secs,
        )
        super().__init__(
            all_hooks,
            run,
            creator,
            check_feeds=check_feeds,
            feed_rules=[*feed_rules, *rules_of([*given[0], *given[1]])],
            stop_grace_period_secs=stop_grace_period_secs,
        )


def _interval(steps: Any, secs: Any, default: tuple[Any, Any]) -> tuple[Any, Any]:
    """Stock's reading of a steps-or-seconds pair: giving either drops the default."""
    if steps is _UNSET and secs is _UNSET:
        return default
    steps, secs = (None if n is _UNSET or not n or n < 0 else n for n in (steps, secs))
    return steps, secs
