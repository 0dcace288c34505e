"""`sweep`: from a build function and a grid to trials, and what each of them is sent."""

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any

from monitrain.config import Config
from monitrain.errors import UsageError, unknown_name
from monitrain.measures import direction
from monitrain.result import Result
from monitrain.sweeps import directory, format1, running, shipping, user_flags
from monitrain.sweeps.display import Display, label
from monitrain.sweeps.fingerprint import Fingerprint
from monitrain.sweeps.grid import (
    Grid,
    PerTrialData,
    TrialSpec,
    expand,
    identify,
    require_known,
    split,
)
from monitrain.sweeps.pools import ExecutorPool, LocalPool, SharedInputs, Task
from monitrain.sweeps.results import Sweep, result_name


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
            parameter of `build`, a field of `Config` or one of your absl flags.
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
    flag_names = user_flags.names()
    data_names = {*data.parameters} if isinstance(data, PerTrialData) else set()
    drafts = []
    for settings in points:
        own_params, own_config = split(settings, build, config, flag_names | data_names)
        flags = user_flags.parsed(settings, flag_names)
        drafts.append(TrialSpec(settings, own_params, own_config, "", "", flags))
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
        common = [build, shared["hooks"], data, eval_data, shipping.v1_modes()]
        specs, reached = _identified(drafts, seed, common, params, data_names)
        taken = data_names | {field.name for field in dataclasses.fields(Config)}
        only_flags = {name for s in specs for name in s.flags if name not in s.params} - taken
        sent = {name for each in reached for name in each.globals}
        user_flags.require_unread_by_script(only_flags, sent, [data, eval_data])
        if home.old_places:
            specs = list(format1.with_old_identities(specs, common, params))
        trials = running.run_trials(
            specs,
            home,
            pool,
            display,
            plan=lambda todo: _pack(shared, todo, reached, home, pool.spool),
            with_metric=lambda result: _with_metric(metric, result),
            kept=bool(config.run_dir),
        )
        _require_flags_read(only_flags, specs, home)
        outcome = Sweep(trials, ranking, mode, seed)
        return running.report(outcome, home if config.run_dir else None, display)


def _check(build: Any, params: Mapping[str, Any], mode: str, jobs: int) -> None:
    if not callable(build):
        raise UsageError(f"A sweep takes a build function, not a {type(build).__name__}.")
    if mode not in ("min", "max"):
        raise UsageError(unknown_name("mode", mode, ["min", "max"]))
    if not isinstance(jobs, int) or jobs < 1:
        raise UsageError(f"jobs={jobs!r} is not valid: it must be a whole number, 1 or more.")
    require_known(params, build)


def _with_metric(metric: str | None, result: Result) -> Result:
    if metric and result.history and result_name(result, metric) is None:
        names = [*result.metrics, *result.history]
        raise running.MissingMetricError(unknown_name("metric", metric, names))
    return result


def _identified(
    drafts: list[TrialSpec],
    seed: int,
    common: list[Any],
    params: dict[str, Any],
    data_names: set[str],
) -> tuple[list[TrialSpec], list[Fingerprint]]:
    """The distinct trials, and the fingerprints that tell which of the user's code they reach."""
    shared = Fingerprint(common)
    specs: dict[str, TrialSpec] = {}
    reached = [shared]
    for draft in drafts:
        config = draft.config
        if config.seed is None:
            config = dataclasses.replace(config, seed=seed)
        for_data = {name: draft.settings[name] for name in sorted(data_names & {*draft.settings})}
        identity, family, own = identify(
            params | draft.params, config, shared, draft.flags, for_data
        )
        spec = dataclasses.replace(draft, config=config, identity=identity, family=family)
        specs.setdefault(identity, spec)
        if own.modules or own.variables or any(map(callable, draft.params.values())):
            reached.append(own)
    return list(specs.values()), reached


def _require_flags_read(names: set[str], specs: list[TrialSpec], home: directory.Directory) -> None:
    """Trials that differ in a flag that none of them has read would be ranked by chance."""
    unread = set(names)
    for spec in specs if unread else ():
        unread -= {*directory.read(home.place(spec) / directory.TRIAL).get("flags_read", unread)}
    if unread:
        raise UsageError(
            f"No trial read --{min(unread)}, so its values made no difference. "
            + user_flags.TOO_EARLY
        )


def _pack(
    shared: Mapping[str, Any],
    specs: list[TrialSpec],
    reached: list[Fingerprint],
    home: directory.Directory,
    spool: IO[bytes],
) -> tuple[SharedInputs, list[Task]]:
    with shipping.by_value({module for each in reached for module in each.modules.values()}):
        values = [shipping.pack(value, spool, what) for what, value in shared.items()]
        tasks = [
            Task(
                shipping.pack(spec, spool, label(spec.settings)),
                shipping.pack(spec.flags, spool, label(spec.settings)),
                home.place(spec),
                home.shorter(spec),
            )
            for spec in specs
        ]
        state = shipping.ProcessState(reached, spool)
    return SharedInputs(state, values, home.sources, any(spec.flags for spec in specs)), tasks
