"""`monitrain sweep`."""

import contextlib
import dataclasses
import enum
import functools
import math
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from absl import flags

from monitrain.cli import loading, startup, terminal
from monitrain.cli.best import BestOptions, metric_and_mode
from monitrain.cli.experiment import Experiment, read_experiment
from monitrain.cli.invocation import Invocation, users_flags
from monitrain.cli.train import fresh_directory
from monitrain.config import Config
from monitrain.errors import UsageError, unknown_name
from monitrain.flags.config import FIELDS
from monitrain.flags.functions import parameters_of
from monitrain.flags.values import as_text
from monitrain.records import RUN
from monitrain.sweeps import Sweep, Trial, directory, display, sweep
from monitrain.sweeps.grid import LIMITS, PerTrialData
from monitrain.tf1 import enabling

_VALUE = re.compile(r"(?:\[(?:[^][]|\[[^][]*\])*\]|\([^()]*\)|[^,])+")
_COMMANDS_OWN = ("grid", "jobs", "metric", "model", "data", "keep_best", "patience")


def run(invocation: Invocation) -> int:
    if not invocation.script and (start := _start_of_program(invocation.typed)) is not None:
        return _run_script(invocation, start)
    _define(invocation, _Axis(invocation))
    experiment = read_experiment(invocation)
    grid = _grid(invocation, experiment)
    metric, mode = metric_and_mode("metric", invocation.flags.metric or "")
    with contextlib.ExitStack() as stack:
        resume = invocation.command()
        if not experiment.config.run_dir:
            name = getattr(experiment.build, "__name__", "")
            run_dir = stack.enter_context(fresh_directory(name, "-sweep"))
            experiment.config = dataclasses.replace(experiment.config, run_dir=run_dir)
            resume = invocation.command(f"--run_dir={run_dir}")
        experiment.config = _shared_config(invocation, experiment, grid)
        config, train, test = _data(experiment, grid)
        hooks = list(experiment.hooks)
        if experiment.best.keep_best or experiment.best.patience:
            startup.load_tensorflow()
            hooks += experiment.best.hooks()
        try:
            trials = sweep(
                experiment.build,
                config,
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
    return _conclude(trials, experiment.config.progress, resume)


def _define(invocation: Invocation, axis: flags.ArgumentParser) -> None:
    text = (
        "Values to try for a parameter, an option or a flag of yours, as in hidden=64,128. "
        "Repeatable. To sweep an unedited script, end with SCRIPT [ITS ARGUMENTS]."
    )
    invocation.flags["grid"] = flags.MultiFlag(axis, flags.ArgumentSerializer(), "grid", [], text)
    text = "Trials at a time."
    flags.DEFINE_integer("jobs", 1, text, lower_bound=1, flag_values=invocation.flags)
    text = "Rank by this, not the loss. Add :min or :max to an unusual name."
    flags.DEFINE_string("metric", None, text, invocation.flags)


def _start_of_program(typed: list[str]) -> int | None:
    for index, (before, word) in enumerate(zip(["", *typed], typed, strict=False)):
        is_value = word.startswith("-") or before in ("--model", "--data")
        if word == "-m" or (word.endswith(".py") and not is_value):
            return index
    return None


def _run_script(whole: Invocation, start: int) -> int:
    from monitrain.sweeps.scripts.sweeping import sweep_script

    program, summary = whole.typed[start:], "Run a script with many settings and rank the results."
    invocation = Invocation(whole.program, whole.name, summary, whole.typed[:start], None)
    given = invocation.flags
    _define(invocation, _ScriptAxis())
    flags.DEFINE_string("run_dir", None, "Gets a directory for each trial.", given)
    flags.DEFINE_bool("progress", True, "Show the trials as they run.", given)
    flags.DEFINE_list("library", [], "As for `monitrain run`.", given)
    flags.DEFINE_string("check_feeds", None, "As for `monitrain run`.", given)
    invocation.parse()
    if program == ["-m"] or not (program[0] == "-m" or os.path.isfile(program[0])):
        raise UsageError(f"There is no file {program[0]!r}. For a module, write -m and its name.")
    grid: dict[str, list[Any]] = {}
    for name, values in given.grid:
        grid.setdefault(name, []).extend(values)
    if not grid:
        raise UsageError("Say what to try before the script's name, as in --grid=hidden=8,16.")
    metric, mode = metric_and_mode("metric", given.metric or "")
    if mode not in ("min", "max"):
        raise UsageError(unknown_name("mode", mode, ["min", "max"]))
    name = program[1].partition(".")[0] if program[0] == "-m" else Path(program[0]).stem
    enabling.configure([*given.library, *[name] * (program[0] == "-m")], given.check_feeds)
    with contextlib.ExitStack() as stack:
        run_dir = loading.expanded(given.run_dir or "")
        resume = invocation.command(*program)
        if not run_dir:
            run_dir = stack.enter_context(fresh_directory(name, "-sweep"))
            resume = invocation.command(f"--run_dir={run_dir}", *program)
        try:
            trials = sweep_script(
                program,
                grid,
                runner="monitrain.cli.sweep_trial",
                run_dir=run_dir,
                metric=metric or "loss",
                mode=mode,
                jobs=given.jobs,
                progress=given.progress,
            )
        except KeyboardInterrupt:
            terminal.say(f"To resume: {resume}")
            raise
        except UsageError as error:
            records = map(directory.read, Path(run_dir).glob(f"*/{directory.TRIAL}"))
            if not given.run_dir and any("result" in record for record in records):
                error.add_note(f"To keep the trials so far, give the sweep --run_dir={run_dir}")
            raise
    return _conclude(trials, given.progress, resume)


def _axis(argument: str) -> tuple[str, list[str]]:
    name, _, listed = argument.partition("=")
    if not name.strip() or not (texts := [text.strip() for text in _VALUE.findall(listed)]):
        raise ValueError("it takes a name and its values, as in --grid=hidden=64,128")
    return name.strip().lstrip("-"), texts


def _unbracketed(text: str) -> str:
    return text[1:-1] if text.startswith("[") and text.endswith("]") else text


class _ScriptAxis(flags.ArgumentParser):
    """Reads `name=a,b` as texts for a script. A value with commas goes in brackets."""

    def flag_type(self) -> str:
        return "NAME=A,B,..."

    def parse(self, argument: str) -> Any:
        name, texts = _axis(argument)
        return name, [self._shown(_unbracketed(text)) for text in texts]

    def _shown(self, text: str) -> Any:
        """A number for the table, if it reaches the script as it was typed."""
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                if str(kind(text)) == text and math.isfinite(float(text)):
                    return kind(text)
        return text


class _Axis(flags.ArgumentParser):
    """Reads `name=a,b`, each value as the flag of that name would. Lists go in brackets."""

    def __init__(self, invocation: Invocation) -> None:
        self._flags = invocation.flags

    def flag_type(self) -> str:
        return "NAME=A,B,..."

    def parse(self, argument: str) -> Any:
        name, texts = _axis(argument)
        name = name if name in self._flags else name.replace("-", "_")
        choices = {*self._flags} - {*_COMMANDS_OWN}
        if name not in choices:
            raise ValueError(unknown_name("setting", name, choices).removesuffix("."))
        flag = self._flags[name]
        is_users = users_flags().get(name) is flag
        values = [flag.parser.parse(_unbracketed(t) if is_users else t) for t in texts]
        if flag.value is None and name not in FIELDS:
            flag.value = values[0]  # So that a parameter with no default counts as given.
        return name, values


def _grid(invocation: Invocation, experiment: Experiment) -> dict[str, list[Any]]:
    grid: dict[str, list[Any]] = {}
    for flag, values in invocation.flags.grid:
        name = flag if flag in experiment.parameters else flag.removeprefix("model_")
        if flag in users_flags() and not flags.FLAGS[flag].present:
            flags.FLAGS[flag].unparse()  # `_Axis` may have lent it the first value.
        grid.setdefault(name, []).extend(values)
    if not grid:
        raise UsageError("Say what to try, as in --grid=learning_rate=0.001,0.01 --grid=seed=0,1.")
    return grid


def _data(experiment: Experiment, grid: Mapping[str, Any]) -> tuple[Config, Any, Any]:
    """Loaded once for all trials, unless the grid may change it."""
    function, spec = experiment.load_data, experiment.saved_flags.data
    parameters = tuple(parameters_of(function))
    is_users = spec is None or loading.names_code(spec)
    if not (grid.keys() & parameters or (is_users and grid.keys() & users_flags().keys())):
        train, test = experiment.data()
        return experiment.best.with_evaluations(experiment.config, train), train, test
    arguments = {k: v for k, v in experiment.arguments(function).items() if k not in grid}
    load = functools.partial(_load, function, arguments, experiment.best)
    return experiment.config, PerTrialData(parameters, load), None


def _load(
    function: Callable[..., Any],
    arguments: dict[str, Any],
    best: BestOptions,
    settings: Mapping[str, Any],
    config: Config,
) -> tuple[Config, Any, Any]:
    loaded = function(
        **arguments, **{k: settings[k] for k in settings.keys() & parameters_of(function)}
    )
    train, test = loaded if isinstance(loaded, tuple) and len(loaded) == 2 else (loaded, None)
    return best.with_evaluations(config, train), train, test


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
    own = dict(experiment.saved_flags.own)
    for name, value in trial.params.items():
        if name in FIELDS or name in experiment.parameters:
            (options if name in FIELDS else params)[name] = [as_text(value)]
        else:  # As `train` does, leave out free text, which may be a secret.
            is_choice = isinstance(flags.FLAGS[name].parser, flags.EnumParser)
            own[name] = (
                [as_text(value)] if is_choice or isinstance(value, int | float | enum.Enum) else []
            )
    saved = dataclasses.replace(experiment.saved_flags, options=options, params=params, own=own)
    saved.write(str(trial.run_dir))


def _conclude(trials: Sweep, shown: bool, resume: str) -> int:
    if not shown:
        display.show(trials)
    if not math.isnan(trials.ranked[0].score(trials.metric)):
        terminal.say(f"Best: {trials.ranked[0].run_dir}")
    if trials.failed:
        terminal.say(
            f"{len(trials.failed)} of {len(trials)} trials failed. Each has its "
            f"{directory.OUTPUT}, as in {trials.failed[0].run_dir}\nTo try them again: {resume}",
            sys.stderr,
        )
    return 1 if trials.failed else 0
