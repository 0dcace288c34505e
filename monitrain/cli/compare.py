"""`monitrain inspect A B C`: several runs side by side."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from monitrain.cli import terminal
from monitrain.cli.saved_flags import read_saved_flags
from monitrain.errors import UsageError
from monitrain.flags.values import as_text
from monitrain.measures import direction
from monitrain.report.text import number

_ABSENT = "-"


def read_run(checkpoint: Any) -> dict[str, Any]:
    """The settings and metrics of a run, as of this checkpoint. It runs none of the run's code."""
    from monitrain.trainer import record

    recorded, history = record.of(checkpoint), checkpoint.state().get("history", {})
    history = {name: points for name, points in history.items() if points}
    return {
        "step": checkpoint.step,
        "settings": _settings(recorded, checkpoint),
        "final": {name: points[-1] for name, points in history.items()},
        "best": {name: best for name, points in history.items() if (best := _best(name, points))},
        "history": history,
    }


def differing(runs: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The names of the settings that are not the same in all runs."""
    first, *others = (run["settings"] for run in runs.values())
    names = dict.fromkeys(name for settings in (first, *others) for name in settings)
    return [name for name in names if any(each.get(name) != first.get(name) for each in others)]


def show(runs: Mapping[str, Mapping[str, Any]]) -> None:
    """A table each for settings, final metrics and best metrics, with a column for each run."""
    labels, each = list(runs), list(runs.values())
    rows = [(n, *(run["settings"].get(n, _ABSENT) for run in each)) for n in differing(runs)]
    if rows:
        terminal.say_table(["Settings that differ", *labels], rows, right=labels)
    else:
        terminal.say("The recorded settings are the same.")
    for part in ("final", "best"):
        names = sorted({name for run in each for name in run[part]})
        rows = [(n, *(_cell(run[part].get(n), part == "best") for run in each)) for n in names]
        if part == "final":
            rows.insert(0, ("step", *(f"{run['step']:,}" for run in each)))
        if rows:
            terminal.say("")
            terminal.say_table([part.title(), *labels], rows, right=labels)


def _settings(recorded: Mapping[str, Any], checkpoint: Any) -> dict[str, str]:
    settings = {**recorded.get("config", {}), **recorded.get("params", {})}
    if saved := read_saved_flags(checkpoint.prefix.rpartition("/")[0] or "."):
        # The flags add what the Trainer never sees, such as the data function's parameters.
        typed = {name: texts[-1:] or "(not stored)" for name, texts in saved.own.items()}
        typed |= {name: texts[-1:] for name, texts in (saved.params | saved.options).items()}
        named = {"model": saved.model, "data": saved.data}
        settings = {name: spec for name, spec in named.items() if spec} | typed | settings
    settings |= {f"{name} version": v for name, v in recorded.get("versions", {}).items()}
    return {
        name: as_text(value) or "none" for name, value in settings.items() if name != "progress"
    }


def _best(name: str, points: Sequence[Sequence[Any]]) -> Sequence[Any] | None:
    """None if the name does not tell whether higher is better."""
    try:
        pick = min if direction(name) == "min" else max
    except UsageError:
        return None
    return pick((p for p in points if not math.isnan(p[1])), key=lambda p: p[1], default=None)


def _cell(point: Sequence[Any] | None, with_step: bool) -> str:
    if point is None:
        return _ABSENT
    return number(point[1]) + (f" at {point[0]:,}" if with_step else "")
