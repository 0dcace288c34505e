"""Which model and data a command works on."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from absl import flags

from monitrain.cli import loading
from monitrain.cli.invocation import Invocation, users_flags
from monitrain.cli.saved_flags import SavedFlags, read_saved_flags, used_tf1
from monitrain.errors import UsageError
from monitrain.report.text import plain

_FIND: dict[str, Callable[[str], Any]] = {"model": loading.find_model, "data": loading.find_data}


@dataclasses.dataclass(frozen=True)
class ModelAndData:
    """What `find_model_and_data` returns.

    Attributes:
        specs: The text of `--model` and `--data`.
        earlier: The flags of the run in `--run_dir`.
        tf1: Whether their files were loaded as TensorFlow 1 code.
    """

    build: Any
    load_data: Callable[..., Any]
    specs: dict[str, str]
    earlier: SavedFlags
    tf1: bool


def find_model_and_data(invocation: Invocation, *, trained: bool, needs_data: bool) -> ModelAndData:
    """Define `--model` and `--data`, and load what they name."""
    script, defaults = invocation.script, _define(invocation)
    tf1 = not script and _enable_tf1_if_asked(invocation)
    # The user's files come before the run's record, as reading that may load TensorFlow.
    found = {name: _FIND[name](text) for name in defaults if (text := invocation.peek(name))}
    earlier = None if invocation.wants_help else _earlier(invocation, required=trained)
    if not needs_data and "data" not in found:
        defaults.pop("data", None)
    specs = _chosen(invocation, defaults, earlier)
    found |= {name: _FIND[name](spec) for name, spec in specs.items() if name not in found}
    build = script.build if script else found["model"]
    load_data = found.get("data") or (script and script.load_data) or (lambda: None)
    return ModelAndData(build, load_data, specs, earlier or SavedFlags(), tf1)


def _define(invocation: Invocation) -> dict[str, str]:
    """Define `--model` and `--data` unless a script has settled them, and return the defaults."""
    script = invocation.script
    if not script:
        text = "mlp, cnn, file.py:function or package.module:function."
        flags.DEFINE_string("model", "mlp", text, invocation.flags)
        text = "The --model and --data files are TensorFlow 1 code."
        flags.DEFINE_bool("tf1", False, text, invocation.flags)
    if not (script and script.load_data):
        text = (
            "digits, a directory of IDX files, an .npz file, file.py:function, or none if the "
            "graph reads its own input."
        )
        flags.DEFINE_string("data", loading.NO_DATA if script else "digits", text, invocation.flags)
    return {name: str(invocation.flags[name].default) for name in _FIND if name in invocation.flags}


def _enable_tf1_if_asked(invocation: Invocation) -> bool:
    """It has to happen before TensorFlow loads, and so before the other flags are read."""
    text, run_dir = invocation.peek("tf1", boolean=True), invocation.peek("run_dir")
    if text is not None:
        invocation.assign({"tf1": [text]})
        asked = bool(invocation.flags["tf1"].value)
    else:
        asked = bool(run_dir and used_tf1(loading.expanded(run_dir)))
    if asked:
        from monitrain import tf1

        tf1.enable()
    return asked


def _earlier(invocation: Invocation, *, required: bool) -> SavedFlags | None:
    run_dir = invocation.peek("run_dir")
    if run_dir is None and "run_dir" in users_flags():
        run_dir = flags.FLAGS["run_dir"].value
    if run_dir is None and invocation.script:
        run_dir = invocation.script.defaults.get("run_dir")
    earlier = read_saved_flags(loading.expanded(run_dir)) if run_dir else None
    if required and not earlier:
        raise UsageError(
            f"There is no run in {str(run_dir)!r}. Train first, or check --run_dir."
            if run_dir
            else f"{invocation.name} needs --run_dir, the directory of a trained run."
        )
    return earlier


def _chosen(
    invocation: Invocation, defaults: Mapping[str, str], earlier: SavedFlags | None
) -> dict[str, str]:
    """The model and data: as given, else the run's if they name no code, else the defaults."""
    specs, needed = {}, []
    for name, default in defaults.items():
        recorded = getattr(earlier, name, None)
        if given := invocation.peek(name):
            specs[name] = given
        elif not earlier or (invocation.script and not recorded):
            specs[name] = default
        elif recorded and not loading.names_code(recorded):
            specs[name] = recorded
        else:
            needed.append((name, recorded))
    if needed:
        names = " and ".join(f"--{name}" for name, _ in needed)
        why = (
            "monitrain runs no code just because a run directory names it. If you trust this, run"
            if any(recorded for _, recorded in needed)
            else "a script trained this run, so its directory does not tell. For example"
        )
        command = invocation.command(
            *(f"--{name}={spec or 'FILE.py:FUNCTION'}" for name, spec in needed)
        )
        raise UsageError(f"Give {names}: {why}:\n  {plain(command)}")
    return specs
