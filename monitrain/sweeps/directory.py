"""A sweep's directory: its seed, and each trial's record. All of it is JSON."""

import collections
import contextlib
import itertools
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from monitrain import files
from monitrain.errors import CheckpointError, UsageError
from monitrain.lock import WriterLock
from monitrain.records import RUN, read_versioned, require_own, write_versioned
from monitrain.result import Result
from monitrain.sweeps import sources
from monitrain.sweeps.fingerprint import Fingerprint
from monitrain.sweeps.grid import TrialSpec, text
from monitrain.sweeps.shipping import flag_values
from monitrain.sweeps.sources import Sources

SWEEP = "sweep.json"
TABLE = "results.csv"
PLOT = "curves.png"
TRIAL = "trial.json"
PROGRESS = ".progress.json"
OUTPUT = "output.log"
_LISTS_SOURCES = "lists_sources"  # In every trial's record but those of format 1.


def read(path: Path) -> dict[str, Any]:
    """A record. One that is missing or damaged is empty, so its trial is simply run again."""
    try:
        return read_versioned(str(path)) or {}
    except ValueError:
        return {}


def amend(trial: Path, **fields: Any) -> None:
    write_versioned(trial / TRIAL, read(trial / TRIAL) | fields)


def note_progress(trial: Path, progress: Mapping[str, Any]) -> None:
    """Only the live display reads it, so training does not wait for the disk."""
    write_versioned(trial / PROGRESS, progress, synced=False)


def run_settings(trial: Path) -> list[Any]:
    """What the trial's directory was last trained with."""
    record = read(trial / RUN)
    return [record.get("config"), record.get("params")]


def trained_elsewhere(trial: Path) -> bool:
    """Whether something other than the sweep has since trained in the trial's directory."""
    return (trial / RUN).exists() and read(trial / TRIAL).get("run") not in (
        None,
        run_settings(trial),
    )


def stored(result: Result) -> dict[str, Any]:
    """A result as strict JSON, in which NaN and infinity are strings."""

    def plain(value: float) -> float | str:
        return value if abs(value) < float("inf") else str(value)

    return {
        "step": result.step,
        "stop_reason": result.stop_reason,
        "metrics": {name: plain(value) for name, value in result.metrics.items()},
        "history": {k: [(s, plain(v)) for s, v in points] for k, points in result.history.items()},
    }


def result_in(record: Mapping[str, Any]) -> Result | None:
    try:
        kept = record["result"]
        metrics = {name: float(value) for name, value in kept["metrics"].items()}
        history = {k: [(s, float(v)) for s, v in points] for k, points in kept["history"].items()}
        return Result(int(kept["step"]), str(kept["stop_reason"]), metrics, history)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None


@contextlib.contextmanager
def opened(
    run_dir: str | os.PathLike[str] | None, roots: Sequence[Path] = ()
) -> Iterator["Directory"]:
    """The sweep's directory, locked; a temporary one where there is no `run_dir`.

    The trials look for modules in `roots` first.
    """
    if "://" in str(run_dir):
        raise UsageError(f"A sweep's run_dir must be a local or mounted path, not {run_dir!r}.")
    with contextlib.ExitStack() as stack:
        path = Path(os.path.abspath(run_dir or stack.enter_context(tempfile.TemporaryDirectory())))
        if (path / RUN).exists():
            raise UsageError(f"{path} holds a single run. Give the sweep a directory of its own.")
        with files.explained(f"write to {path}"):
            path.mkdir(parents=True, exist_ok=True)
            stack.callback(WriterLock(path).release)
            _require_own_reports(path)
        yield Directory(path, roots)


def _require_own_reports(path: Path) -> None:
    """The table and the plot are replaced at the end, so they must be an earlier sweep's."""
    if (files.read(str(path / TABLE)) or b"").startswith(b'"rank",'):
        return
    for file in (path / TABLE, path / PLOT):
        if file.exists():
            raise CheckpointError(
                f"A sweep would overwrite {file}, which is not as a sweep wrote it. Move it away, "
                "or use another directory."
            )


class Directory:
    """Finds each trial's directory: an earlier one only if nothing that it ran has changed.

    Attributes:
        old_places: The directories of trials in format 1.
    """

    def __init__(self, path: Path, roots: Sequence[Path]) -> None:
        self.path = path
        flags = {name: Fingerprint(value).digest for name, value in flag_values().items()}
        self.sources = Sources(
            [os.path.abspath(root) for root in (*map(str, roots), *sys.path, ".")], flags
        )
        self.old_places: set[Path] = set()
        self._places: dict[str, Path] = {}
        self._earlier: dict[str, list[Path]] = collections.defaultdict(list)
        self._families: dict[str, list[tuple[list[Any], Path]]] = collections.defaultdict(list)
        for file in sorted(path.glob(f"*/{TRIAL}")):
            record, place = read(file), file.parent
            self._earlier[record.get("identity", "")].append(place)
            if record and _LISTS_SOURCES not in record:
                self.old_places.add(place)
            if record.get("extendable") and "family" in record and not trained_elsewhere(place):
                self._families[record["family"]].append((record["limits"], place))

    def seed(self) -> int:
        """The seed for trials that have none, drawn once for the directory."""
        require_own(self.path / SWEEP, "format_version")
        if not isinstance(seed := read(self.path / SWEEP).get("seed"), int):
            write_versioned(self.path / SWEEP, {"seed": (seed := secrets.randbits(31))})
        return seed

    def place(self, spec: TrialSpec) -> Path:
        """The trial's directory, which keeps its name if the grid comes to be written otherwise."""
        if spec.identity not in self._places:
            numbered = (self.path / f"{spec.name}-{n}" for n in itertools.count(2))
            old = self._earlier[spec.old[0]] if spec.old else []
            earlier = filter(self._is_current, [*self._earlier[spec.identity], *old])
            named = itertools.chain([self.path / spec.name], numbered)
            unused = (p for p in named if p not in self.old_places and self._is_current(p))
            self._places[spec.identity] = next(itertools.chain(earlier, unused))
        return self._places[spec.identity]

    def _is_current(self, place: Path) -> bool:
        if (place / sources.RECORD).exists():
            return self.sources.unchanged(read(place / sources.RECORD))
        has_run = (place / RUN).exists() or "result" in read(place / TRIAL)
        return place in self.old_places or not has_run

    def result(self, spec: TrialSpec) -> Result | None:
        return result_in(read(self.place(spec) / TRIAL))

    def prepare(self, spec: TrialSpec) -> None:
        place = self.place(spec)
        place.mkdir(exist_ok=True)
        (place / PROGRESS).unlink(missing_ok=True)
        is_old = spec.old and place in self.old_places
        identity, family = spec.old if spec.old and is_old else (spec.identity, spec.family)
        record = {
            "identity": identity,
            "family": family,
            "limits": spec.limits,
            "settings": {name: text(value) for name, value in spec.settings.items()},
            "run": read(place / TRIAL).get("run"),
        }
        write_versioned(place / TRIAL, record if is_old else record | {_LISTS_SOURCES: True})

    def shorter(self, spec: TrialSpec) -> Path | None:
        """The longest earlier trial that is just the beginning of this one."""

        def within(limits: list[int | None]) -> bool:
            pairs = zip(limits, spec.limits, strict=True)
            return limits != spec.limits and all(
                old == new if old is None or new is None else old <= new for old, new in pairs
            )

        family = self._families[spec.family] + (self._families[spec.old[1]] if spec.old else [])
        members = [each for each in family if within(each[0]) and self._is_current(each[1])]
        return max(members)[1] if members else None
