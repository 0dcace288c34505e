"""Chooses the command, runs it, and ends the process properly whatever happens."""

import contextlib
import importlib
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from absl import flags

import monitrain
from monitrain.cli import startup, terminal
from monitrain.cli.invocation import HELP, HelpShown, Invocation, Script
from monitrain.errors import MonitrainError, UsageError, unknown_name

COMMANDS = {
    "run": "Run a TensorFlow 1 program, unedited.",
    "train": "Train a model, or resume a run.",
    "check": "Find every problem that shows without training, and say how steps will run.",
    "profile": "Say where a step's time goes, and write a trace.",
    "evaluate": "Print a trained model's loss and metrics.",
    "predict": "Write a trained model's outputs to an .npz or CSV file.",
    "export": "Write a trained model as a SavedModel.",
    "inspect": "Show the variables, checkpoints and metrics of a run, or compare runs.",
    "sweep": "Train with many settings and rank the results.",
    "info": "Show versions and devices.",
}
"""Each is the module of that name in this package. Its `run` returns the exit status, or None."""


def run(argv: Sequence[str] | None = None) -> int:
    """Run `monitrain` with these arguments, or the process's, and return the exit status."""
    return _run_and_report(argv, None)


def main(
    build: Any,
    load_data: Callable[..., Any] | None = None,
    *,
    hooks: Iterable[Any] = (),
    argv: Sequence[str] | None = None,
    **defaults: Any,
) -> NoReturn:
    """Give a script monitrain's command line, with `train` as the default command, then exit.

    Args:
        build: What `Trainer` takes. Its parameters become flags.
        load_data: Returns the training data, or `(train, test)`. Its parameters become flags too.
            Without it, the data is what `--data` names, or else the graph reads its own.
        hooks: Run beside the model's own.
        argv: The arguments, without the program's name; by default the process's.
        **defaults: `Config` fields whose default should differ, as in `epochs=10`.
    """
    sys.exit(_run_and_report(argv, Script(build, load_data, tuple(hooks), defaults)))


def _run_and_report(argv: Sequence[str] | None, script: Script | None) -> int:
    try:
        with terminal.notices():
            status = _dispatch(list(sys.argv[1:] if argv is None else argv), script)
        sys.stdout.flush()
        return status
    except (MonitrainError, flags.IllegalFlagValueError) as error:
        notes = getattr(error, "__notes__", ())
        terminal.say("\n".join([f"Error: {error}", *notes]), sys.stderr)
        return 1
    except KeyboardInterrupt:
        _exit_by_signal(signal.SIGINT)
    except BrokenPipeError:
        if not terminal.reader_left():
            raise
        _exit_by_signal(signal.SIGPIPE)


def _dispatch(arguments: list[str], script: Script | None) -> int:
    program = _program(script)
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    if arguments[:1] == ["run"]:  # The arguments after the script's name are the script's.
        return importlib.import_module("monitrain.cli.run").main(arguments[1:])
    if arguments == ["--version"]:
        terminal.say(f"monitrain {monitrain.__version__}")
        return 0
    named = bool(arguments) and not arguments[0].startswith("-")
    if not named and (not (script or arguments) or HELP & {*arguments}):
        _show_commands(program)
        if not script:
            return 0
        terminal.say("")
    elif not named and not script:
        raise UsageError(f"The command comes first, as in: {shlex.join([*program, 'train'])} ...")
    name = arguments.pop(0) if named else "train"
    if name not in COMMANDS:
        raise UsageError(unknown_name("command", name, COMMANDS))
    startup.configure()
    command = importlib.import_module(f"monitrain.cli.{name}")
    try:
        return command.run(Invocation(program, name, COMMANDS[name], arguments, script)) or 0
    except HelpShown:
        return 0


def _show_commands(program: list[str]) -> None:
    listed = "\n".join(f"  {name:10}{summary}" for name, summary in COMMANDS.items())
    typed = shlex.join(program)
    terminal.say(
        f"Usage: {typed} COMMAND [FLAGS]\n\nCommands:\n{listed}\n\n"
        f"For a command's flags: {typed} COMMAND --help"
    )


def _program(script: Script | None) -> list[str]:
    """The words that start this program again."""
    started = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    if not script and started[-2:] != ["-m", "monitrain"]:
        path = sys.argv[0]
        off_path = os.path.basename(path) == "monitrain" and shutil.which("monitrain") != path
        return [path if off_path else "monitrain"]
    return started


def _exit_by_signal(number: signal.Signals) -> NoReturn:
    """End by the signal itself, so that a shell loop around this program stops too."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    sys.exit(128 + number)
