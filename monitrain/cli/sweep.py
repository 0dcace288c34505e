"""`monitrain sweep`."""

import contextlib
import dataclasses
import math
import re
import sys
from pathlib import Path
from typing import Any

from absl import flags

from monitrain.cli import startup, terminal
from monitrain.cli.best import metric_and_mode
from monitrain.cli.experiment import Experiment, read_experiment
from monitrain.cli.invocation import Invocation
from monitrain.cli.train import fresh_directory
from monitrain.config import Config
from monitrain.errors import UsageError, unknown_name
from monitrain.flags.config import FIELDS
from monitrain.flags.functions import parameters_of
from monitrain.flags.values import as_text
from monitrain.records import RUN
from monitrain.sweeps import Sweep, Trial, directory, display, sweep
from monitrain.sweeps.grid import LIMITS

_VALUE = re.compile(r"(?:\[(?:[^][]|\[[^][]*\])*\]|\([^()]*\)|[^,])+")
_COMMANDS_OWN = ("grid", "jobs", "metric", "model", "data", "keep_best", "patience")


def run(invocation: Invocation) -> int:
    text = "Values to try for a parameter or an option, as in hidden=64,128. Repeatable."
    invocation.flags["grid"] = flags.MultiFlag(
        _Axis(invocation), flags.ArgumentSerializer(), "grid", [], text
    )
    flags.DEFINE_integer(
        "jobs", 1, "Trials at a time.", lower_bound=1, flag_values=invocation.flags
    )
    text = "Rank by this, not the loss. Add :min or :max to an unusual name."
    flags.DEFINE_string("metric", None, text, invocation.flags)
    experiment = read_experiment(invocation)
    grid, (metric, mode) = (
        _grid(invocation, experiment),
        metric_and_mode("metric", invocation.flags.metric or ""),
    )
    with contextlib.ExitStack() as stack:
        resume = invocation.command()
        if not experiment.config.run_dir:
            run_dir = stack.enter_context(fresh_directory(experiment, "-sweep"))
            experiment.config = dataclasses.replace(experiment.config, run_dir=run_dir)
            resume = invocation.command(f"--run_dir={run_dir}")
        experiment.config = _shared_config(invocation, experiment, grid)
        train, test = experiment.data()
        hooks = list(experiment.hooks)
        if experiment.best.keep_best or experiment.best.patience:
            startup.load_tensorflow()
            hooks += experiment.best.hooks()
        try:
            trials = sweep(
                experiment.build,
                experiment.best.with_evaluations(experiment.config, train),
                grid,
                data=train,
                eval_data=test,
                params=experiment.arguments(experiment.build),
                hooks=hooks,
                metric=metric or None,
                mode=mode,
                jobs=invocation.flags.jobs,
            )
        except KeyboardInterrupt:
            terminal.say(f"To resume: {resume}")
            raise
    for trial in trials:
        _remember(experiment, trial)
    _conclude(trials, experiment.config, resume)
    return 1 if trials.failed else 0


class _Axis(flags.ArgumentParser):
    """Reads `name=a,b`, each value as the flag of that name would. Lists go in brackets."""

    def __init__(self, invocation: Invocation) -> None:
        self._flags = invocation.flags

    def flag_type(self) -> str:
        return "NAME=A,B,..."

    def parse(self, argument: str) -> Any:
        name, _, listed = argument.partition("=")
        name = name.strip().replace("-", "_")
        if not (texts := [text.strip() for text in _VALUE.findall(listed)]):
            raise ValueError("it takes a name and its values, as in --grid=hidden=64,128")
        choices = {*self._flags} - {*_COMMANDS_OWN}
        if name not in choices:
            raise ValueError(unknown_name("setting", name, choices).removesuffix("."))
        flag = self._flags[name]
        values = [flag.parser.parse(text) for text in texts]
        if flag.value is None and name not in FIELDS:
            flag.value = values[0]  # So that a parameter with no default counts as given.
        return name, values


def _grid(invocation: Invocation, experiment: Experiment) -> dict[str, list[Any]]:
    grid: dict[str, list[Any]] = {}
    for flag, values in invocation.flags.grid:
        name = flag if flag in experiment.parameters else flag.removeprefix("model_")
        if name in parameters_of(experiment.load_data):
            raise UsageError(f"--grid cannot vary {name}: the data is loaded once, for all trials.")
        grid.setdefault(name, []).extend(values)
    if not grid:
        raise UsageError("Say what to try, as in --grid=learning_rate=0.001,0.01 --grid=seed=0,1.")
    return grid


def _shared_config(
    invocation: Invocation, experiment: Experiment, grid: dict[str, list[Any]]
) -> Config:
    changes: dict[str, Any] = {}
    if grid.keys() & LIMITS:  # A default length must not cut short the ones asked for.
        changes = {name: None for name in LIMITS if name not in invocation.given}
    if (
        "seed" in experiment.shared
        and "seed" not in invocation.given
        and invocation.flags["seed"].default is None
    ):
        with directory.opened(experiment.config.run_dir) as home:  # Not a new one on each start.
            changes["seed"] = home.seed()
    return dataclasses.replace(experiment.config, **changes)


def _remember(experiment: Experiment, trial: Trial) -> None:
    """Leave the trial's flags in its directory, as `train` does."""
    options, params = dict(experiment.saved_flags.options), dict(experiment.saved_flags.params)
    options["seed"] = [str(directory.read(Path(str(trial.run_dir), RUN)).get("seed"))]
    for name, value in trial.params.items():
        (options if name in FIELDS else params)[name] = [as_text(value)]
    dataclasses.replace(experiment.saved_flags, options=options, params=params).write(
        str(trial.run_dir)
    )


def _conclude(trials: Sweep, config: Config, resume: str) -> None:
    if not config.progress:
        display.show(trials)
    if not math.isnan(trials.ranked[0].score(trials.metric)):
        terminal.say(f"Best: {trials.ranked[0].run_dir}")
    if trials.failed:
        terminal.say(
            f"{len(trials.failed)} of {len(trials)} trials failed. Each has its "
            f"{directory.OUTPUT}, as in {trials.failed[0].run_dir}\nTo try them again: {resume}",
            sys.stderr,
        )
