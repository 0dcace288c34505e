"""`monitrain train`."""

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

from monitrain.cli import startup, terminal
from monitrain.cli.experiment import Experiment, read_experiment
from monitrain.cli.invocation import Invocation
from monitrain.cluster import read_layout
from monitrain.errors import UsageError
from monitrain.report.text import listed

_RUNS = "runs"
_PATHS = {"xla": "compiled steps", "loop": "many steps in a row", "step": "one step at a time"}


def run(invocation: Invocation) -> None:
    experiment, layout = read_experiment(invocation), read_layout()
    if layout and not experiment.config.run_dir:
        raise UsageError("A cluster needs --run_dir: give every task the same shared directory.")
    is_chief = layout is None or layout.is_chief
    train, test = (None, None) if layout and layout.me in layout.servers else experiment.data()
    startup.load_tensorflow()
    best_hooks = experiment.best.hooks()
    with contextlib.ExitStack() as stack:
        resume = invocation.command()
        if not experiment.config.run_dir:
            run_dir = stack.enter_context(
                fresh_directory(getattr(experiment.build, "__name__", ""))
            )
            experiment.config = dataclasses.replace(experiment.config, run_dir=run_dir)
            resume = invocation.command(f"--run_dir={run_dir}")
        experiment.config = experiment.best.with_evaluations(experiment.config, train)
        where = f"Run directory: {experiment.config.run_dir}\nTo resume: {resume}"
        command_hooks = [_command_hook(experiment, where)] if is_chief else []
        result = experiment.trainer([*best_hooks, *command_hooks]).train(train, test)
    terminal.say(f"Stopped at step {result.step:,} ({result.stop_reason}).")
    terminal.say(f"Path: {result.path} ({_PATHS[result.path]})")
    if not is_chief:
        return
    if result.metrics:
        which = "Last batch" if test is None else "Test"
        terminal.say(f"{which}: {listed(result.metrics)}")
    if experiment.best.keep_best and (best := best_hooks[0]).best is not None:
        terminal.say(f"Best: {listed({best.metric: best.best})} at step {best.best_step:,}")
    terminal.say(where)
    if result.stop_reason in ("epochs", "last_step"):
        terminal.say(f"To train for longer, add a higher --{result.stop_reason}.")
    elif result.stop_reason == "early_stopping" and experiment.best.patience:
        terminal.say("To train for longer, add a higher --patience.")


@contextlib.contextmanager
def fresh_directory(name: str, suffix: str = "") -> Iterator[str]:
    """Claim a new directory under runs/, with this name. It goes again if left empty."""
    name = re.sub(r"\W", "", name) or "run"
    try:
        os.makedirs(_RUNS, exist_ok=True)
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                os.mkdir(path := os.path.join(_RUNS, f"{name}{suffix}-{number}"))
                break
    except OSError as error:
        raise UsageError(
            f"Cannot make a directory under {_RUNS}/: {error.strerror}. Choose one with --run_dir."
        ) from None
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):
            os.rmdir(path)


def _command_hook(experiment: Experiment, where: str) -> Any:
    from monitrain.hooks.base import BuiltinHook

    run_dir = str(experiment.config.run_dir)

    class CommandHook(BuiltinHook):
        """Records the flags and says how to resume, once this process holds the directory."""

        state_key = "CommandHook"
        first_step: int | None = None

        def after_create_session(self, session: Any, coord: Any) -> None:
            if self.first_step is None:
                self.first_step = self.run.step
                experiment.saved_flags.write(run_dir)
                self.runtime.resources.callback(self._restore_earlier_flags)
                terminal.say(where)

        def on_exception(self, error: BaseException) -> None:
            if self.first_step is not None and isinstance(error, KeyboardInterrupt | SystemExit):
                self.runtime.defer(lambda: terminal.say(where))  # After the bar has gone.

        def _restore_earlier_flags(self) -> None:
            """Put the earlier flags back if these trained no step: they may have been refused."""
            if self.first_step and self.run.step == self.first_step:
                experiment.earlier_flags.write(run_dir)

    return CommandHook()
