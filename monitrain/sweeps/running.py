"""Runs the trials that are not finished, and reports on all of them."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from monitrain.errors import UsageError
from monitrain.report.progress import REDRAW_SECS
from monitrain.result import Result
from monitrain.sweeps import directory, reports
from monitrain.sweeps.display import Display, headline, label
from monitrain.sweeps.grid import TrialSpec, text
from monitrain.sweeps.pools import ExecutorPool, LocalPool, Work
from monitrain.sweeps.results import Sweep, Trial

logger = logging.getLogger("monitrain")


class MissingMetricError(UsageError):
    """A result lacks the metric. That ends the sweep only while no other trial has it."""


def run_trials(
    specs: list[TrialSpec],
    home: directory.Directory,
    pool: LocalPool | ExecutorPool,
    display: Display,
    *,
    plan: Callable[[list[TrialSpec]], tuple[Work, Sequence[Any]]],
    with_metric: Callable[[Result], Result],
    kept: bool = True,
) -> list[Trial]:
    """Each spec's trial.

    Args:
        specs: The distinct trials.
        home: The sweep's directory.
        pool: Where they run.
        display: Shows them as they do.
        plan: Makes the work for the pool from the trials that are left to do.
        with_metric: Returns a result ready for ranking, or raises `MissingMetricError`.
        kept: Whether `home` outlives the sweep.
    """
    trials: dict[str, Trial] = {}
    unranked: list[UsageError] = []
    can_rank = False

    def keep(spec: TrialSpec, result: Any, error: str | None = None, reused: bool = False) -> Trial:
        nonlocal can_rank
        try:
            result, can_rank = result and with_metric(result), can_rank or bool(result)
        except MissingMetricError as problem:
            unranked.append(problem)
        run_dir = str(home.place(spec)) if kept else None
        trial = trials[spec.identity] = Trial(spec.settings, result, error, run_dir, reused)
        return trial

    def require_ranking() -> None:
        if unranked and not can_rank:
            raise UsageError(f"The trials cannot be ranked. {unranked[0]}")

    for spec in specs:
        if result := home.result(spec):
            keep(spec, result, reused=True)
    require_ranking()
    todo = [spec for spec in specs if spec.identity not in trials]
    display.start(len(specs), len(trials), pool.description)
    work = plan(todo) if todo else None
    for spec in todo:
        home.prepare(spec)
    if kept:
        reports.load_matplotlib()  # While TensorFlow loads.
    if work:
        pool.start(*work)
    warned: set[str] = set()
    for spec, ending in _endings(pool, todo, home, display):
        trial = keep(spec, *_outcome(spec, ending, home, warned))
        require_ranking()
        display.ended(trial)
        if trial.error and not display.shown:
            logger.warning("Trial %s failed: %s", label(trial.params), headline(trial.error))
    display.close()
    return [trials[spec.identity] for spec in specs]


def report(trials: Sweep, home: directory.Directory | None, display: Display) -> Sweep:
    """Show the ranking, and write it and the curves in `home`."""
    files = []
    if home:
        files.append(reports.write_table(trials, home.path / directory.TABLE))
        if plot := reports.write_plot(trials, home.path / directory.PLOT):
            files.append(plot)
    display.conclude(trials, files)
    return trials


def _endings(
    pool: LocalPool | ExecutorPool,
    specs: list[TrialSpec],
    home: directory.Directory,
    display: Display,
) -> Iterator[tuple[TrialSpec, str]]:
    left = dict(enumerate(specs))
    while left:
        for index, ending in pool.wait(REDRAW_SECS):
            yield left.pop(index), ending
        foremost = itertools.islice(left.values(), 200)  # Trials start in order.
        display.refresh((spec.settings, home.place(spec)) for spec in foremost)


def _outcome(
    spec: TrialSpec, ending: str, home: directory.Directory, warned: set[str]
) -> tuple[Any, str | None]:
    """An ended trial's result and error. Passes on its warnings, each once for the sweep."""
    place = home.place(spec)
    (place / directory.PROGRESS).unlink(missing_ok=True)
    record = directory.read(place / directory.TRIAL)
    for warning in record.get("warnings", ()):
        if warning not in warned:
            warned.add(warning)
            logger.warning(
                "%s: %s", label(spec.settings), "\n".join(map(text, warning.split("\n")))
            )
    if "refusal" in record:
        raise UsageError(record["refusal"])
    if result := directory.result_in(record):
        return result, None
    if "error" not in record and place.is_dir():
        directory.amend(place, error=ending)
    return None, record.get("error", ending)
