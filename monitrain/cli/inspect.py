"""`monitrain inspect`."""

import functools
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from absl import flags

from monitrain.cli import compare, loading, plot, startup, terminal, trained_run
from monitrain.cli.invocation import Invocation
from monitrain.errors import CheckpointError, UsageError
from monitrain.report.text import number, plain

logger = logging.getLogger("monitrain")

_CHUNK = 1 << 20


def run(invocation: Invocation) -> None:
    flags.DEFINE_string(
        "run_dir", None, "The same as PATH: a run or a checkpoint.", invocation.flags
    )
    trained_run.define_checkpoint(invocation)
    plot.define(invocation)
    flags.DEFINE_bool("json", False, "Print JSON, with the whole metric history.", invocation.flags)
    paths = [*invocation.parse(operand="PATH..."), *filter(None, [invocation.flags.run_dir])]
    if not paths:
        raise UsageError(f"Name a run directory or a checkpoint: {invocation.command('PATH')}")
    picture = plot.chosen_file(invocation)
    startup.load_tensorflow()
    from monitrain.checkpoints import find_checkpoint

    which = invocation.flags.checkpoint.lower()
    chosen = {path: find_checkpoint(loading.expanded(path), which) for path in paths}
    if len(chosen) == 1:
        report = _report(*chosen.values())
        histories, show = {"": report["history"]}, functools.partial(_show, report)
    else:
        runs = {path: compare.read_run(checkpoint) for path, checkpoint in chosen.items()}
        report = {"differing": compare.differing(runs), "runs": runs}
        histories = {path: run["history"] for path, run in runs.items()}
        show = functools.partial(compare.show, runs)
    if invocation.flags.json:
        terminal.say_json(report)
    else:
        show()
    if picture:
        plot.draw(histories, picture)


def _report(chosen: Any) -> dict[str, Any]:
    from monitrain import checkpoints
    from monitrain.trainer import record

    try:
        history, params = chosen.state().get("history", {}), record.of(chosen).get("params", {})
    except CheckpointError as error:  # The variables may still be whole.
        logger.warning("%s", error)
        history, params = {}, {}
    return {
        "checkpoint": chosen.prefix,
        "step": chosen.step,
        "params": params,
        "variables": [_variable(*pair) for pair in checkpoints.read_variables(chosen.prefix)],
        "checkpoints": [
            {"step": saved.step, "name": os.path.basename(saved.prefix), "pins": saved.pins}
            for saved in checkpoints.list_checkpoints(os.path.dirname(chosen.prefix))
        ],
        "history": history,
    }


def _variable(name: str, array: np.ndarray) -> dict[str, Any]:
    """The range is that of the finite values; for complex numbers, of their magnitudes."""
    ends: list[Any] = []
    nans = infinities = 0
    numeric = not (array.dtype.hasobject or array.dtype.names)
    flat = array.reshape(-1)
    for start in range(0, flat.size if numeric else 0, _CHUNK):
        part = flat[start : start + _CHUNK]
        if part.dtype.kind not in "iu":
            part = np.abs(part) if part.dtype.kind == "c" else part.astype(np.float64)
        nans += int(np.isnan(part).sum())
        infinities += int(np.isinf(part).sum())
        if (finite := part[np.isfinite(part)]).size:
            ends += [finite.min().item(), finite.max().item()]
    return {
        "name": name,
        "dtype": "string" if array.dtype.hasobject else array.dtype.name,
        "shape": list(array.shape),
        "count": array.size,
        "min": min(ends, default=None),
        "max": max(ends, default=None),
        "nan": nans,
        "inf": infinities,
    }


def _show(report: Mapping[str, Any]) -> None:
    variables = report["variables"]
    terminal.say(f"Checkpoint: {plain(report['checkpoint'])}\n")
    if params := "  ".join(f"{name}={value}" for name, value in report["params"].items()):
        terminal.say(f"Parameters: {plain(params)}\n")
    rows = [
        (v["name"], v["dtype"], v["shape"], f"{v['count']:,}", *_range(v), _faults(v))
        for v in variables
    ]
    numbers = ("Values", "Min", "Max")
    terminal.say_table(["Variable", "Type", "Shape", *numbers, "Not finite"], rows, right=numbers)
    total = sum(variable["count"] for variable in variables)
    faulty = ", ".join(plain(v["name"]) for v in variables if _faults(v))
    verdict = f"NaN or Inf in: {faulty}" if faulty else "No NaN or Inf."
    terminal.say(f"\n{len(variables):,} variables, {total:,} values. {verdict}\n")
    saved = [(c["name"], c["step"], ", ".join(c["pins"])) for c in report["checkpoints"]]
    terminal.say_table(["Checkpoint", "Step", "Kept as"], saved, right=["Step"])
    if curves := [(name, *_curve(points)) for name, points in report["history"].items() if points]:
        terminal.say("")
        columns = ("Points", "First", "Last", "Min", "Max")
        terminal.say_table(["Metric", *columns], curves, right=columns)


def _range(variable: Mapping[str, Any]) -> list[str]:
    return ["" if variable[end] is None else number(variable[end]) for end in ("min", "max")]


def _faults(variable: Mapping[str, Any]) -> str:
    return ", ".join(f"{n:,} {kind}" for kind in ("NaN", "Inf") if (n := variable[kind.lower()]))


def _curve(points: Sequence[Sequence[Any]]) -> list[str]:
    comparable = [point for point in points if not np.isnan(point[1])] or points
    extremes = [pick(comparable, key=lambda point: point[1]) for pick in (min, max)]
    shown = (points[0], points[-1], *extremes)
    return [f"{len(points):,}", *(f"{number(value)} at {step}" for step, value in shown)]
