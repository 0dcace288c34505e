"""`monitrain run`: becomes the Python that runs a TensorFlow 1 program."""

import dataclasses
import os
import re
import sys
from collections.abc import Sequence

from monitrain.cli import startup, terminal
from monitrain.compiler import kernels
from monitrain.errors import UsageError, unknown_name
from monitrain.tf1 import enabling

USAGE = """\
Usage: monitrain run [FLAGS] SCRIPT [ITS ARGUMENTS]
       monitrain run [FLAGS] -m MODULE [ITS ARGUMENTS]

Run a TensorFlow 1 program, unedited, as TensorFlow 1.15 would.

Flags, which come before the script:
  --check             Run nothing. List each TensorFlow or NumPy name that will not resolve.
  --check_feeds=MODE  error (the default) refuses a bad run, warn logs it, off does neither.
  --library=NAME,...  Installed packages that are TensorFlow 1 code too.
  --mixed_precision   Multiply in bfloat16 if the processor can.
  --nofast            Run every op as written, for stock's results to the last bit.
  --profile[=FILE]    Say where a step's time goes, and write a trace to FILE or trace.json."""

_SWITCHES = ("fast", "mixed_precision")
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


@dataclasses.dataclass
class Request:
    program: list[str]
    """What follows `python` in a command that runs it."""
    check: bool = False
    check_feeds: str | None = None
    trace: str | None = None
    libraries: list[str] = dataclasses.field(default_factory=list)
    switches: dict[str, bool] = dataclasses.field(default_factory=dict)


def main(arguments: Sequence[str]) -> int:
    """Takes what follows `monitrain run`. It returns only after `--help` or `--check`."""
    request = _parse(list(arguments))
    if not request:
        terminal.say(USAGE)
        return 0
    first = request.program[0]
    module = request.program[1] if first == "-m" else None
    if module:
        request.libraries.append(module.partition(".")[0])
    elif first != "-" and not os.path.exists(first):
        raise UsageError(f"There is no file {first!r}. To run a module, write -m before its name.")
    enabling.configure(request.libraries, request.check_feeds, **request.switches)
    if request.check:
        from monitrain.tf1 import check

        startup.configure()
        with startup.quietly():
            report = check.check_module(module) if module else check.check_script(first)
        terminal.say(str(report))
        return 1 if report.problems else 0
    if request.trace is not None:
        from monitrain.cli.profile import DEFAULT_TRACE, checked_trace_path

        os.environ["MONITRAIN_PROFILE"] = checked_trace_path(request.trace or DEFAULT_TRACE)
    kernels.ask_for_huge_pages()
    # A fresh interpreter makes argv, __main__, flags, tracebacks and exit status the script's own.
    sys.stdout.flush()
    return os.execv(sys.executable, [sys.executable, *_python_options(), *request.program])


def _parse(arguments: list[str]) -> Request | None:
    request = Request(arguments)
    while arguments and arguments[0].startswith("-") and arguments[0] not in ("-", "-m"):
        flag, has_value, value = arguments.pop(0).partition("=")
        name = flag.lstrip("-").replace("-", "_")
        if flag == "--":
            break
        if name in ("h", "help"):
            return None
        if name == "check" and not has_value:
            request.check = True
            continue
        if name == "profile":
            request.trace = value
            continue
        if name.removeprefix("no") in _SWITCHES and not has_value:
            request.switches[name.removeprefix("no")] = name in _SWITCHES
            continue
        if name in _SWITCHES:
            if value.lower() not in _TRUTH:
                raise UsageError(f"{flag} takes true or false, not {value!r}.")
            request.switches[name] = _TRUTH[value.lower()]
            continue
        if name not in ("check_feeds", "library"):
            choices = re.findall(r"^  (--\w+)", USAGE, re.MULTILINE)
            problem = unknown_name("flag", flag + has_value + value, choices)
            raise UsageError(f"{problem} The script's own flags come after its name.")
        if not has_value and arguments:
            value = arguments.pop(0)
        if name == "library":
            request.libraries += value.split(",")
        else:
            request.check_feeds = value
    if arguments in ([], ["-m"]):
        raise UsageError("Name the program, as in: monitrain run train.py, or: -m package.train")
    return request


def _python_options() -> list[str]:
    """The `-u` of `python -u -m monitrain`, but none that would ignore the environment."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if options[-1:] != ["-m"]:
        return []
    return [option for option in options[:-1] if option not in ("-E", "-I", "-S")]
