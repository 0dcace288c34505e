"""One trial, in its own process."""

import dataclasses
import logging
import os
import random
import shutil
import traceback
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.config import Config
from monitrain.errors import CheckpointError, MonitrainError
from monitrain.hooks.base import BuiltinHook
from monitrain.hooks.watcher import MetricWatcher
from monitrain.records import RUN
from monitrain.result import Result
from monitrain.runtime.entry import is_known
from monitrain.sweeps import directory, hparams, sources, user_flags
from monitrain.sweeps.grid import LIMITS, PerTrialData, TrialSpec
from monitrain.sweeps.pools import SharedInputs, Task
from monitrain.trainer import Trainer

_PROGRESS_SECS = 0.5


def run(shared: SharedInputs, task: Task, spool: int) -> None:
    """Train, and put the result or the error in the trial's record."""
    with open(task.place / directory.OUTPUT, "ab") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    directory.note_progress(task.place, {})
    warnings = _Warnings(logging.WARNING)
    logging.getLogger("monitrain").addHandler(warnings)
    outcome: dict[str, Any]
    read: set[str] = set()
    try:
        outcome = {"result": directory.stored(_train(shared, task, spool, read))}
        if shared.sweeps_flags:
            outcome["flags_read"] = sorted(read)
    except BaseException as error:
        traceback.print_exc()
        words = error.message if isinstance(error, tf.errors.OpError) else error
        outcome = {"error": f"{type(error).__name__}: {words}"}
        if not isinstance(error, MonitrainError):
            outcome["error"] += "\n\n" + "".join(traceback.format_tb(error.__traceback__)[-3:])
    directory.amend(task.place, **outcome, warnings=warnings.messages)


def _train(shared: SharedInputs, task: Task, spool: int, flags_read: set[str]) -> Result:
    earlier = directory.read(task.place / sources.RECORD)
    if task.shorter and not (task.place / RUN).exists():
        earlier = directory.read(task.shorter / sources.RECORD)
    shared.sources.record(task.place, earlier)
    swept = task.flags.open(spool)
    shared.state.restore_settings(spool, swept)
    user_flags.note_reads(swept, flags_read)
    shared.state.restore_variables(spool)
    build, params, hooks, data, eval_data = (packed.open(spool) for packed in shared.values)
    spec: TrialSpec = task.spec.open(spool)
    config = dataclasses.replace(spec.config, progress=False)
    if config.run_dir:
        config = dataclasses.replace(config, run_dir=task.place)
        if directory.trained_elsewhere(task.place):
            raise CheckpointError(
                f"{task.place} has been trained with other settings since the sweep began it. "
                "Move it out of the sweep's directory, and the trial will start afresh."
            )
        if task.shorter and not (task.place / RUN).exists():
            _copy_shorter(task.shorter, task.place)
        options = {name: getattr(config, name) for name in ("seed", *LIMITS)}
        given = {name: value for name, value in options.items() if value is not None}
        hparams.write(task.place, given | params | spec.settings)
    random.seed(config.seed)
    np.random.seed(random.getrandbits(32))
    if isinstance(data, PerTrialData):
        config, data, eval_data = data.load(spec.settings, config)
    reporter = _Reporter(task.place, config, hooks)
    trainer = Trainer(build, config, params=params | spec.params, hooks=[*hooks, reporter])
    return trainer.train(data, eval_data)


def _copy_shorter(shorter: Path, place: Path) -> None:
    """Start from a copy of a shorter trial, which keeps its own result."""
    records = (RUN, directory.TRIAL, directory.OUTPUT, sources.RECORD)
    own = shutil.ignore_patterns(".*", "*" + hparams.SUFFIX, *records)
    shutil.copytree(shorter, place, ignore=own, dirs_exist_ok=True)


class _Warnings(logging.Handler):
    def __init__(self, level: int) -> None:
        super().__init__(level)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())
        print(self.messages[-1])


class _Reporter(BuiltinHook):
    """Tells the sweep how far the trial is, and whether a longer one could start where it ends."""

    state_key = "_Reporter"

    def __init__(self, place: Path, config: Config, others: list[Any]) -> None:
        super().__init__(every_secs=_PROGRESS_SECS)
        self._place, self._config, self._others = place, config, others

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        self.runtime.defer(self._record)
        self._report()

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._report()

    def _record(self) -> None:
        run = directory.run_settings(self._place)
        directory.amend(self._place, extendable=self._extendable(), run=run)

    def _report(self) -> None:
        progress = {
            "step": self.run.step,
            "last": self.runtime.final_step(),
            "metrics": {k: f"{v:.4g}" for k, v in self.runtime.metrics.latest("train/").items()},
        }
        directory.note_progress(self._place, progress)

    def _extendable(self) -> bool:
        """Whether stopping here leaves every hook as it would be in the middle of a longer run.

        A hook that watches a metric sees the final evaluation too; a user's hook may do anything.
        """
        assert self.run.model
        hooks, config = [*self.run.model.hooks, *self._others], self._config
        if not all(map(is_known, hooks)):
            return False
        last = self.runtime.final_step()
        intervals = (config.eval_every_steps, config.log_every_steps)
        on_schedule = last is not None and all(every and last % every == 0 for every in intervals)
        return on_schedule or not any(isinstance(hook, MetricWatcher) for hook in hooks)
