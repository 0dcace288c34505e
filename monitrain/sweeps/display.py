"""What a person sees of a sweep: bars on a terminal, plain lines anywhere else, then a table."""

import datetime
import math
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from monitrain.report.progress import REDRAW_SECS, LiveDisplay
from monitrain.sweeps import directory
from monitrain.sweeps.grid import text
from monitrain.sweeps.results import Sweep, Trial

_ROWS = 30
_METRICS = 8  # A script may log hundreds. results.csv has them all.
_WIDE = 70  # Columns; a narrower terminal gets no metrics beside the bars.


def label(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{text(k)}={_short(v)}" for k, v in settings.items()) or "the base settings"


def headline(error: str) -> str:
    return text(error.partition("\n")[0])


class Display:
    """Writes progress to standard error, and the ranking to standard output."""

    def __init__(self, metric: str, *, shown: bool) -> None:
        self._metric = metric
        self.shown, self._live = shown, LiveDisplay(shown=shown)
        self._began, self._drawn = time.monotonic(), 0.0
        self._total = self._done = self._failed = 0

    def start(self, total: int, reused: int, jobs: str) -> None:
        self._total, self._done = total, reused
        earlier = f"; {reused} finished earlier" if reused else ""
        self._live.say(f"{total} trial{'s' * (total != 1)}, {jobs}{earlier}.")
        if self._live.animated and reused < total:
            self.refresh([])

    def refresh(self, unfinished: Iterable[tuple[Mapping[str, Any], Path]]) -> None:
        now = time.monotonic()
        if not self._live.animated or now - self._drawn < REDRAW_SECS:
            return
        self._drawn = now
        rows = Table.grid(padding=(0, 2), expand=True)
        rows.width = self._live.width - 2  # Room for a ^C, which would add a line.
        wide = self._live.width >= _WIDE
        for ratio in (4, 2, None, 3) if wide else (3, 2, None):
            rows.add_column(ratio=ratio, no_wrap=True, overflow="ellipsis")
        elapsed = datetime.timedelta(seconds=int(now - self._began))
        count = f"{self._done}/{self._total} trials" + f", {self._failed} failed" * bool(
            self._failed
        )
        rows.add_row(count, ProgressBar(self._total, self._done), str(elapsed), style="bold")
        for settings, place in unfinished:
            if progress := directory.read(place / directory.PROGRESS):
                name = label(settings)
                if len(name) > self._live.width // 3:
                    name = ", ".join(map(_short, settings.values()))
                rows.add_row(Text(name), *_progress_cells(progress)[: 3 if wide else 2])
        self._live.draw(rows)

    def ended(self, trial: Trial) -> None:
        self._done += 1
        self._failed += bool(trial.error)
        score = f"{text(self._metric)} {trial.score(self._metric):.4g}"
        outcome = f"failed: {headline(trial.error)}" if trial.error else score
        if trial.error or not self._live.animated:
            self._live.say(f"[{self._done}/{self._total}] {label(trial.params)}  {outcome}")

    def close(self) -> None:
        self._live.close()

    def conclude(self, trials: Sweep, files: Iterable[Path]) -> None:
        if self.shown:
            show(trials)
        for file in files:
            self._live.say(f"Wrote {text(file)}")


def _progress_cells(progress: Mapping[str, Any]) -> list[Any]:
    if "step" not in progress:
        return ["", "running" if "running" in progress else "starting"]
    step, last, metrics = progress["step"], progress["last"], progress["metrics"]
    listed = "  ".join(f"{text(name)} {value}" for name, value in metrics.items())
    return [ProgressBar(last, step), f"{step:,}/{last:,}" if last else f"{step:,}", Text(listed)]


def show(trials: Sweep) -> None:
    """Print the ranking. Where it is too wide the lesser columns go, and no value is cut."""
    console, ranked = Console(highlight=False), trials.ranked[:_ROWS]
    columns = [("#", [str(n) if t.result else "" for n, t in enumerate(ranked, 1)])]
    for name in trials.settings:
        columns.append((name, [_short(t.params[name]) if name in t.params else "" for t in ranked]))
    needed = len(columns) + 1
    for name in trials.metrics[:_METRICS]:
        blank = "failed" if name == trials.metric else ""
        columns.append((name, [_number(t.score(name)) if t.result else blank for t in ranked]))
    columns.append(("step", [f"{t.result.step:,}" if t.result else "" for t in ranked]))

    def width() -> int:
        return sum(max(map(len, [name, *cells])) + 2 for name, cells in columns) - 2

    while console.is_terminal and len(columns) > needed and width() > console.width:
        columns.pop()
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name, _ in columns:
        table.add_column(Text(text(name)), justify="right", overflow="fold")
    for trial, *cells in zip(ranked, *(cells for _, cells in columns), strict=True):
        style = "red" if trial.error else "bold" if trial is ranked[0] else None
        table.add_row(*map(Text, cells), style=style)
    if not console.is_terminal:
        table.width = width()
    console.print(table, crop=False)
    if len(trials) > _ROWS:
        console.print(f"and {len(trials) - _ROWS:,} more")


def _number(value: float) -> str:
    return "" if math.isnan(value) else f"{value:#.4g}".rstrip(".")


def _short(value: Any) -> str:
    words = f"{value:.6g}" if isinstance(value, float) else text(value)
    return words if len(words) <= 40 else words[:37] + "..."
