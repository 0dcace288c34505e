"""The files that sum a sweep up: `results.csv` and `curves.png`."""

import csv
import logging
import math
from pathlib import Path
from typing import Any

from monitrain.errors import MissingExtraError, import_extra
from monitrain.report.plots import draw_curves
from monitrain.sweeps.display import headline, label
from monitrain.sweeps.grid import text
from monitrain.sweeps.results import Sweep

logger = logging.getLogger("monitrain")

_DRAWN = 100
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


def load_matplotlib() -> bool:
    """Import it ahead of the plot, and return whether it is installed."""
    try:
        import_extra("matplotlib.figure", extra="plot", feature="The plot of the curves")
    except MissingExtraError as error:
        logger.info("%s", error)
        return False
    return True


def write_plot(trials: Sweep, path: Path) -> Path | None:
    path.unlink(missing_ok=True)  # It shows an earlier sweep.
    drawn = [(t.params, t.result.history) for t in trials.ranked if t.result][:_DRAWN]
    logged = dict.fromkeys(name for _, history in drawn for name in history)
    wanted = [
        trials.metric,
        *(f"{split}/{m}" for m in trials.metrics for split in ("eval", "train")),
        *(name for m in trials.metrics for name in (m, "train/" + m.partition("/")[2])),
    ]
    names = [name for name in dict.fromkeys(wanted) if name in logged][:_PANELS]
    if not names or not load_matplotlib():
        return None

    labels = [f"{rank}. {label(params)}" for rank, (params, _) in enumerate(drawn, 1)]
    histories = dict(zip(labels, (history for _, history in drawn), strict=True))
    panels = {name: {key: each.get(name, ()) for key, each in histories.items()} for name in names}
    draw_curves(panels, labels, path)
    return path
