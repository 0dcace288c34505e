"""From a grid to each trial's settings, `Config` and identity."""

import dataclasses
import glob
import inspect
import itertools
import math
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from monitrain.config import Config, WarmStart
from monitrain.errors import UsageError, unknown_name
from monitrain.sweeps.fingerprint import Fingerprint

Grid = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]

MAX_TRIALS = 100_000
LIMITS = ("last_step", "epochs")
_OPTIONS = {field.name: field.default for field in dataclasses.fields(Config)}
_NO_EFFECT = ("run_dir", "progress", "save_every_steps", "save_every_secs", "keep_checkpoints")


@dataclasses.dataclass(frozen=True)
class TrialSpec:
    """One trial, before it runs.

    Attributes:
        settings: Its point of the grid.
        params: Those of the settings that are for the build function.
        flags: Those that are the user's absl flags.
        identity: A digest of its settings, its data and all else that is sent to it.
        family: The same, but for how long it trains.
        old: The identity and the family that format 1 gave it, if such a trial may be reused.
    """

    settings: dict[str, Any]
    params: dict[str, Any]
    config: Config
    identity: str
    family: str
    flags: dict[str, Any] = dataclasses.field(default_factory=dict)
    old: tuple[str, str] | None = None

    @property
    def name(self) -> str:
        """Its directory's name, which is safe in a path, a shell and a pattern."""
        words = ",".join(f"{name}={text(value)}" for name, value in self.settings.items())
        slug = re.sub(r"[^A-Za-z0-9.,=_-]+", "_", words.replace("e+", "e"))[:80].strip("._-")
        return f"{slug or 'trial'}-{self.identity[:12]}"

    @property
    def limits(self) -> list[int | None]:
        return [getattr(self.config, name) for name in LIMITS]


@dataclasses.dataclass(frozen=True)
class PerTrialData:
    """Stands for data that depends on the settings, so that each trial has to load its own.

    Attributes:
        parameters: The settings that it takes.
        load: From a trial's settings and `Config` to its final `Config`, `data` and `eval_data`.
    """

    parameters: tuple[str, ...]
    load: Callable[[Mapping[str, Any], Config], tuple[Config, Any, Any]]


def expand(grid: Grid) -> list[dict[str, Any]]:
    """Every combination of a mapping's values, or a list's settings as they are."""
    points: Iterable[Any] = grid if isinstance(grid, Iterable) else [grid]
    if isinstance(grid, Mapping):
        axes = [_axis(name, values) for name, values in grid.items()]
        _require_few(math.prod(map(len, axes)))
        points = (dict(zip(grid, values, strict=True)) for values in itertools.product(*axes))
    points = list(itertools.islice(points, MAX_TRIALS + 1))
    _require_few(len(points))
    if not points or not all(isinstance(point, Mapping) for point in points):
        raise UsageError(
            f'grid={reprlib.repr(grid)} is not valid: give values by name, as in {{"hidden": '
            '[32, 64]}, or a list of settings, as in [{"hidden": 32}, {"hidden": 64}].'
        )
    return [{k: v.item() if isinstance(v, np.generic) else v for k, v in p.items()} for p in points]


def _axis(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise UsageError(f"The grid's {name!r} must be a list of values, such as [{values!r}].")
    if not (axis := list(itertools.islice(values, MAX_TRIALS + 1))):
        raise UsageError(f"The grid's {name!r} has no values, so there would be no trials.")
    return axis


def _require_few(trials: int) -> None:
    if trials > MAX_TRIALS:
        raise UsageError(f"The grid has more than {MAX_TRIALS:,} trials. Pass a sample of them.")


def split(
    settings: Mapping[str, Any], build: Callable[..., Any], config: Config, others: Iterable[str]
) -> tuple[dict[str, Any], Config]:
    """The build function's parameters and the `Config`. A name that both have goes to both.

    `others` are the names that something else takes: a flag, or the data function.
    """
    known = {*_OPTIONS, *others} - {"run_dir", "progress"}
    named = require_known(settings, build, also=known)
    options = {name: value for name, value in settings.items() if name in _OPTIONS}
    takes_any = inspect.Parameter.VAR_KEYWORD in (
        parameter.kind for parameter in inspect.signature(build).parameters.values()
    )
    params = {k: v for k, v in settings.items() if k in named or (takes_any and k not in options)}
    return params, dataclasses.replace(config, **options)


def require_known(
    names: Iterable[str], build: Callable[..., Any], also: Iterable[str] = ()
) -> set[str]:
    """Refuse names that neither `build` nor `also` has, and return those that `build` has."""
    parameters = inspect.signature(build).parameters.values()
    named = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    for name in names:
        if name not in {*named, *also} and not (takes_any and name not in _OPTIONS):
            raise UsageError(unknown_name("setting", name, {*named, *also}))
    return named


def identify(
    params: Mapping[str, Any], config: Config, shared: Fingerprint, *rest: Any
) -> tuple[str, str, Fingerprint]:
    """A trial's identity and family, and the fingerprint of its own values."""
    options = {
        name: value
        for name, default in _OPTIONS.items()
        if name not in (*_NO_EFFECT, *LIMITS) and (value := getattr(config, name)) != default
    }
    own = type(shared)([sorted(params.items()), options, _first_weights(config), *rest], shared)
    family = Fingerprint([shared.digest, own.digest]).digest
    return Fingerprint([family, *(getattr(config, name) for name in LIMITS)]).digest, family, own


def _first_weights(config: Config) -> list[bytes]:
    """The indexes of a warm start's checkpoints, which hold a checksum of every variable."""
    if not isinstance(config.warm_start, WarmStart):
        return []
    source = glob.escape(os.fspath(config.warm_start.source))
    indexes = glob.glob(f"{source}.index") + glob.glob(f"{source}/*.index")
    return [Path(index).read_bytes() for index in sorted(indexes)]


def text(value: Any) -> str:
    """A value as one line that is the same in every process and has no control characters."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(text, value))}]"
    name = getattr(value, "__name__", None)
    words = name if isinstance(name, str) else str(value)
    words = words if isinstance(value, str) else re.sub(r" at 0x[0-9a-f]+", "", words)
    return words if words.isprintable() else repr(words)[1:-1]
