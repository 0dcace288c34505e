"""The files that sum a sweep up: `results.csv` and `curves.png`."""

import csv
import logging
import math
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

from monitrain.errors import MissingExtraError, import_extra
from monitrain.sweeps.display import headline, label
from monitrain.sweeps.grid import text
from monitrain.sweeps.results import Sweep

logger = logging.getLogger("monitrain")

_NAMED, _DRAWN = 10, 100  # The best trials get a colour and a name; the next are grey.
_PANELS = 4


def write_table(trials: Sweep, path: Path) -> Path:
    settings, metrics = trials.settings, trials.metrics
    ending = ["step", "stop_reason", "error", "directory"]
    taken = {"rank", *metrics, *ending}
    rows: list[list[Any]] = [
        ["rank", *(f"params.{name}" if name in taken else name for name in settings)]
    ]
    rows[0] += [*metrics, *ending]
    for rank, trial in enumerate(trials.ranked, 1):
        result = trial.result
        rows.append(
            [
                rank if result else "",
                *(trial.params.get(name, "") for name in settings),
                *("" if math.isnan(score := trial.score(name)) else score for name in metrics),
                *((result.step, result.stop_reason) if result else ("", "")),
                headline(trial.error or ""),
                Path(trial.run_dir or "").name,
            ]
        )
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row) for row in rows)
    return path


def _cell(value: Any) -> Any:
    return value if isinstance(value, int | float) else never_a_formula(text(value))


def never_a_formula(words: str) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe first."""
    return f"'{words}" if words.lstrip().startswith(("=", "+", "-", "@")) else words


def plotting() -> ModuleType | None:
    """`matplotlib.figure`, which leaves the user's backend and figures alone."""
    try:
        return import_extra("matplotlib.figure", extra="plot", feature="The plot of the curves")
    except MissingExtraError as error:
        logger.info("%s", error)
        return None


def write_plot(trials: Sweep, path: Path, matplotlib_figure: ModuleType | None) -> Path | None:
    path.unlink(missing_ok=True)  # It shows an earlier sweep.
    drawn = [(t.params, t.result.history) for t in trials.ranked if t.result][:_DRAWN]
    logged = dict.fromkeys(name for _, history in drawn for name in history)
    wanted = [
        trials.metric,
        *(f"{split}/{m}" for m in trials.metrics for split in ("eval", "train")),
    ]
    names = [name for name in dict.fromkeys(wanted) if name in logged][:_PANELS]
    if not matplotlib_figure or not names:
        return None

    rows, columns = math.ceil(len(names) / 2), min(2, len(names))
    figure = matplotlib_figure.Figure(figsize=(11, 3.2 * rows + 1.5))
    height = figure.get_figheight()
    figure.subplots_adjust(0.07, 1.75 / height, 0.98, 1 - 0.35 / height, 0.18, 0.36)
    lines = {}
    for position, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, position)
        for rank, (_, history) in enumerate(drawn):
            if points := history.get(name):
                (lines[rank],) = axes.plot(
                    *zip(*points, strict=True),
                    color=f"C{rank}" if rank < _NAMED else "0.85",
                    linewidth=2.2 if rank == 0 else 1.2,
                    marker="o" if len(points) == 1 else "",
                    zorder=2 + _DRAWN - rank,
                )
        values = [v for _, history in drawn for _, v in history.get(name, ()) if math.isfinite(v)]
        if values and 0 < 100 * min(values) < max(values):
            axes.set_yscale("log")
        axes.set_title(text(name), parse_math=False)
        axes.set_xlabel("step")
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    named = sorted(rank for rank in lines if rank < _NAMED)
    entries = [f"{rank + 1}. {label(drawn[rank][0])}"[:75] for rank in named]
    legend = figure.legend(
        [lines[rank] for rank in named],
        entries,
        loc="lower center",
        ncols=2,
        frameon=False,
        fontsize=9,
    )
    for entry in legend.get_texts():
        entry.set_parse_math(False)
    with warnings.catch_warnings(action="ignore"):  # Such as for a letter that the font lacks.
        figure.savefig(path, dpi=110)
    return path
