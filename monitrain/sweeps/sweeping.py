"""`sweep`: list the trials, run those that are not finished, and report."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

from monitrain.config import Config
from monitrain.errors import UsageError, unknown_name
from monitrain.measures import direction
from monitrain.report.progress import REDRAW_SECS
from monitrain.sweeps import directory, reports, shipping
from monitrain.sweeps.display import Display, headline, label
from monitrain.sweeps.fingerprint import Fingerprint
from monitrain.sweeps.grid import Grid, TrialSpec, expand, identify, require_known, split, text
from monitrain.sweeps.pools import ExecutorPool, LocalPool, SharedInputs, Task
from monitrain.sweeps.results import Sweep, Trial

logger = logging.getLogger("monitrain")


def sweep(
    build: Callable[..., Any],
    config: Config | None = None,
    grid: Grid = (),
    *,
    data: Any = None,
    eval_data: Any = None,
    params: Mapping[str, Any] | None = None,
    hooks: Iterable[Any] = (),
    metric: str | None = None,
    mode: str | None = None,
    jobs: int = 1,
    executor: concurrent.futures.Executor | None = None,
) -> Sweep:
    """Train once for each setting, each time in a new process. A trial that fails is recorded.

    Args:
        build: A build function, as for `Trainer`.
        config: What the trials have in common. `run_dir` gets a directory for each trial; run
            again, the sweep skips the finished ones and resumes the others.
        grid: Values by name, to try in every combination, or a list of settings. A name is a
            parameter of `build` or a field of `Config`.
        data: As for `Trainer.train`. Arrays are shared between the trials.
        eval_data: Likewise.
        params: Arguments for `build` that the grid does not set.
        hooks: Each trial gets its own copy.
        metric: The final metric to rank by; the loss if left out.
        mode: "min" or "max". Left out, it follows from a well-known name.
        jobs: How many trials share a machine at a time.
        executor: Runs the trials, on machines that all see `run_dir`.
    """
    config, params, points = config or Config(), dict(params or {}), expand(grid)
    ranking = metric or "loss"
    mode = mode or direction(ranking)
    _check(build, params, mode, jobs)
    for settings in points:
        split(settings, build, config)
    shared = {
        "The build function": build,
        "params": params,
        "hooks": list(hooks),
        "data": data,
        "eval_data": eval_data,
    }

    with contextlib.ExitStack() as stack:
        home = stack.enter_context(directory.opened(config.run_dir))
        pool = (
            ExecutorPool(executor, jobs, home.path)
            if executor
            else LocalPool(min(jobs, len(points)))
        )
        stack.callback(pool.close)
        display = stack.enter_context(contextlib.closing(Display(ranking, shown=config.progress)))
        seed = home.seed() if config.seed is None else config.seed
        specs, reached = _specify(points, dataclasses.replace(config, seed=seed), *shared.values())

        trials: dict[str, Trial] = {}

        def keep(
            spec: TrialSpec, result: Any, error: str | None = None, reused: bool = False
        ) -> Trial:
            run_dir = str(home.place(spec)) if config.run_dir else None
            trial = trials[spec.identity] = Trial(spec.settings, result, error, run_dir, reused)
            if metric and result and result.history:
                _require_metric(metric, [*result.metrics, *result.history])
            return trial

        for spec in specs:
            if result := home.result(spec):
                keep(spec, result, reused=True)
        todo = [spec for spec in specs if spec.identity not in trials]
        display.start(
            len(specs), len(trials), "on the executor" if executor else f"{jobs} at a time"
        )
        work = _pack(shared, todo, reached, home, pool.spool) if todo else None
        can_plot = bool(config.run_dir) and reports.load_matplotlib()  # While TensorFlow loads.
        if work:
            pool.start(*work)
        warned: set[str] = set()
        for spec, ending in _endings(pool, todo, home, display):
            trial = keep(spec, *_outcome(spec, ending, home, warned))
            display.ended(trial)
            if trial.error and not config.progress:
                logger.warning("Trial %s failed: %s", label(trial.params), headline(trial.error))

        display.close()
        outcome = Sweep((trials[spec.identity] for spec in specs), ranking, mode, seed)
        files = []
        if config.run_dir:
            files.append(reports.write_table(outcome, home.path / directory.TABLE))
            if plot := reports.write_plot(outcome, home.path / directory.PLOT, can_plot):
                files.append(plot)
        display.conclude(outcome, files)
        return outcome


def _check(build: Any, params: Mapping[str, Any], mode: str, jobs: int) -> None:
    if not callable(build):
        raise UsageError(f"A sweep takes a build function, not a {type(build).__name__}.")
    if mode not in ("min", "max"):
        raise UsageError(unknown_name("mode", mode, ["min", "max"]))
    if not isinstance(jobs, int) or jobs < 1:
        raise UsageError(f"jobs={jobs!r} is not valid: it must be a whole number, 1 or more.")
    require_known(params, build)


def _require_metric(metric: str, names: list[str]) -> None:
    if metric not in names:
        raise UsageError(f"The trials cannot be ranked. {unknown_name('metric', metric, names)}")


def _specify(
    points: list[dict[str, Any]], config: Config, build: Any, params: dict[str, Any], *rest: Any
) -> tuple[list[TrialSpec], list[Fingerprint]]:
    """The distinct trials, and the fingerprints that tell which of the user's code they reach."""
    shared = Fingerprint([build, *rest, shipping.v1_modes()])
    specs: dict[str, TrialSpec] = {}
    reached = [shared]
    for settings in points:
        own_params, own_config = split(settings, build, config)
        if own_config.seed is None:
            own_config = dataclasses.replace(own_config, seed=config.seed)
        identity, family, own = identify(params | own_params, own_config, shared)
        spec = TrialSpec(settings, own_params, own_config, identity, family, own.loads_code_by_name)
        specs.setdefault(identity, spec)
        if own.modules or own.variables or any(map(callable, own_params.values())):
            reached.append(own)
    return list(specs.values()), reached


def _pack(
    shared: Mapping[str, Any],
    specs: list[TrialSpec],
    reached: list[Fingerprint],
    home: directory.Directory,
    spool: IO[bytes],
) -> tuple[SharedInputs, list[Task]]:
    with shipping.by_value({module for each in reached for module in each.modules.values()}):
        values = [shipping.pack(value, spool, what) for what, value in shared.items()]
        own = [shipping.pack(spec, spool, label(spec.settings)) for spec in specs]
        inputs = SharedInputs(shipping.ProcessState(reached, spool), values, home.sources)
    for spec in specs:
        home.prepare(spec)
    pairs = zip(own, specs, strict=True)
    return inputs, [Task(packed, home.place(spec), home.shorter(spec)) for packed, spec in pairs]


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
    if result := directory.result_in(record):
        return result, None
    if "error" not in record and place.is_dir():
        directory.amend(place, error=ending)
    return None, record.get("error", ending)
