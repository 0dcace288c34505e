"""Which model and data a command works on."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from absl import flags

from monitrain.cli import loading, terminal
from monitrain.cli.call import Call, users_flags
from monitrain.cli.memory import Memory, recall
from monitrain.errors import UsageError

_FIND: dict[str, Callable[[str], Any]] = {"model": loading.find_model, "data": loading.find_data}


@dataclasses.dataclass(frozen=True)
class Sources:
    """`specs` has the text of `--model` and `--data`; `earlier` is the run in `--run_dir`."""

    build: Any
    load_data: Callable[..., Any]
    specs: dict[str, str]
    earlier: Memory


def find_sources(call: Call, *, trained: bool, needs_data: bool) -> Sources:
    """Define `--model` and `--data`, and load what they name."""
    script, defaults = call.script, _define(call)
    # The user's files come before the run's record, as reading that may load TensorFlow.
    found = {name: _FIND[name](text) for name in defaults if (text := call.peek(name))}
    earlier = None if call.wants_help else _earlier(call, required=trained)
    if not needs_data and "data" not in found:
        defaults.pop("data", None)
    specs = _chosen(call, defaults, earlier)
    found |= {name: _FIND[name](spec) for name, spec in specs.items() if name not in found}
    build = script.build if script else found["model"]
    load_data = found.get("data") or (script and script.load_data) or (lambda: None)
    return Sources(build, load_data, specs, earlier or Memory())


def _define(call: Call) -> dict[str, str]:
    """Define `--model` and `--data` unless a script has settled them, and return the defaults."""
    script = call.script
    if not script:
        text = "mlp, cnn, file.py:function or package.module:function."
        flags.DEFINE_string("model", "mlp", text, call.flags)
    if not (script and script.load_data):
        text = (
            "digits, a directory of IDX files, an .npz file, file.py:function, or none if the "
            "graph reads its own input."
        )
        flags.DEFINE_string("data", loading.NO_DATA if script else "digits", text, call.flags)
    return {name: str(call.flags[name].default) for name in _FIND if name in call.flags}


def _earlier(call: Call, *, required: bool) -> Memory | None:
    run_dir = call.peek("run_dir")
    if run_dir is None and "run_dir" in users_flags():
        run_dir = flags.FLAGS["run_dir"].value
    if run_dir is None and call.script:
        run_dir = call.script.defaults.get("run_dir")
    earlier = recall(loading.expanded(run_dir)) if run_dir else None
    if required and not earlier:
        raise UsageError(
            f"There is no run in {str(run_dir)!r}. Train first, or check --run_dir."
            if run_dir
            else f"{call.name} needs --run_dir, the directory of a trained run."
        )
    return earlier


def _chosen(call: Call, defaults: Mapping[str, str], earlier: Memory | None) -> dict[str, str]:
    """The model and data: as given, else the run's if they name no code, else the defaults."""
    specs, needed = {}, []
    for name, default in defaults.items():
        recorded = getattr(earlier, name, None)
        if given := call.peek(name):
            specs[name] = given
        elif not earlier or (call.script and not recorded):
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
        command = call.command(*(f"--{name}={spec or 'FILE.py:FUNCTION'}" for name, spec in needed))
        raise UsageError(f"Give {names}: {why}:\n  {terminal.plain(command)}")
    return specs
