"""`sweep_script`: from a script and a grid to trials, each a new Python that runs the script."""

import contextlib
import dataclasses
import functools
import itertools
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from monitrain.config import Config
from monitrain.errors import UsageError, unknown_name
from monitrain.sweeps import directory, running, server
from monitrain.sweeps.display import Display
from monitrain.sweeps.fingerprint import Fingerprint
from monitrain.sweeps.grid import Grid, TrialSpec, expand
from monitrain.sweeps.pools import LocalPool, ending
from monitrain.sweeps.results import Sweep
from monitrain.sweeps.scripts import events
from monitrain.sweeps.scripts.workspace import Workspace
from monitrain.sweeps.sources import Sources

_PLACEHOLDER = re.compile(r"\{([A-Za-z_][\w.-]*)\}")
_SETTINGS_FILES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".config", ".gin")
_UPWARDS = re.compile(r"""(?<![.\w])(?:\.\.(?:/|["'](?:, *["'])?|$))+""", re.M)
_LAST_WORDS = 2000  # Bytes of a failed trial's output.


@dataclasses.dataclass(frozen=True)
class ScriptTask:
    """One trial.

    Attributes:
        place: Its directory.
        program: What would follow `python`.
        added: Those of its arguments that are flags of the grid, by name.
    """

    place: Path
    program: list[str]
    added: dict[str, str]
    workspace: Workspace


def sweep_script(
    program: Sequence[str],
    grid: Grid,
    *,
    runner: str,
    run_dir: str,
    metric: str,
    mode: str,
    jobs: int,
    progress: bool,
) -> Sweep:
    """Run `program` once for each setting, through the module `runner`, and rank by `metric`."""
    points = expand(grid)
    _require_placeholders(program, points[0])
    common = [list(program), [file.read_bytes() for file in _settings_files(program)]]
    digest = Fingerprint(common).digest
    specs: dict[str, TrialSpec] = {}
    for settings in points:
        identity = Fingerprint([digest, sorted(settings.items())]).digest
        specs.setdefault(identity, TrialSpec(settings, {}, Config(), identity, identity))
    folder = Path("." if program[0] == "-m" else os.path.dirname(program[0]))
    depth = _depth(folder, [*program, *(str(v) for each in points for v in each.values())])

    with contextlib.ExitStack() as stack:
        home = stack.enter_context(directory.opened(run_dir, [folder]))
        before = {*home.path.iterdir()}
        stack.push(lambda kind, *_: _remove_unstarted(home, before) if kind else None)
        pool = stack.enter_context(contextlib.closing(LocalPool(min(jobs, len(specs)), preload="")))
        display = stack.enter_context(contextlib.closing(Display(metric, shown=progress)))
        trials = running.run_trials(
            list(specs.values()),
            home,
            pool,
            display,
            plan=lambda todo: (
                _Launcher(runner, home.sources),
                [_task(program, spec.settings, home.place(spec), depth) for spec in todo],
            ),
            with_metric=functools.partial(events.with_metric, metric),
        )
        return running.report(Sweep(trials, metric, mode, seed=None), home, display)


def _require_placeholders(program: Sequence[str], settings: Mapping[str, Any]) -> None:
    """Other braces are the script's own, as in a template for a file's name."""
    for name in (name for word in program for name in _PLACEHOLDER.findall(word)):
        if name != "run_dir" and re.sub(r"[\W_]", "", name.lower()) == "rundir":
            raise UsageError(unknown_name("placeholder", name, ["run_dir", *settings]))


def _settings_files(program: Sequence[str]) -> Iterator[Path]:
    for before, word in itertools.pairwise(program):
        path = word.partition("=")[2] if word.startswith("-") else word
        is_flagfile = "-flagfile" in (word if word.startswith("-") else before)
        if (is_flagfile or path.lower().endswith(_SETTINGS_FILES)) and os.path.isfile(path):
            yield Path(path)


def _depth(folder: Path, arguments: Sequence[str]) -> int:
    """How far the arguments, and the files beside the script, climb with `..`."""
    texts = [*arguments, *(f.read_text("latin-1") for f in folder.glob("*.py") if f.is_file())]
    return max((up.count("..") for text in texts for up in _UPWARDS.findall(text)), default=0)


def _task(
    program: Sequence[str], settings: Mapping[str, Any], place: Path, depth: int
) -> ScriptTask:
    values = {**settings, "run_dir": place / "run"}
    placed = {name for word in program for name in _PLACEHOLDER.findall(word)}
    words = [_PLACEHOLDER.sub(lambda m: str(values.get(m[1], m[0])), word) for word in program]
    added = {name: f"--{name}={value}" for name, value in settings.items() if name not in placed}
    end = words.index("--") if "--" in words else len(words)
    words[end:end] = added.values()
    return ScriptTask(place, words, added, Workspace(place, depth))


def _remove_unstarted(home: directory.Directory, before: set[Path]) -> None:
    """A sweep that was refused or stopped leaves no new directory that has no work in it."""
    places = {file.parent for file in home.path.glob(f"*/{directory.TRIAL}")} - before
    records = {place: directory.read(place / directory.TRIAL) for place in places}
    unfit = any(record.get("unfit") for record in records.values())  # The grid, for the script.
    for place, record in records.items():
        if "result" not in record and (unfit or not (place / directory.OUTPUT).exists()):
            shutil.rmtree(place)


@dataclasses.dataclass(frozen=True)
class _Launcher:
    """Starts a new Python for each trial: a script may set what TensorFlow reads as it loads."""

    runner: str
    sources: Sources

    def prepare(self, spool: int) -> None:
        """There is nothing to share."""

    def run(self, task: ScriptTask, spool: int) -> None:
        stopped: list[int] = []
        script: subprocess.Popen[bytes] | None = None

        def stop(number: int, frame: Any) -> None:
            stopped.append(number)
            if script:
                script.terminate()

        for number in server.stop_signals():
            signal.signal(number, stop)
        directory.note_progress(task.place, {"running": True})
        if any(str(task.place / "run") in word for word in task.program):
            (task.place / "run").mkdir(exist_ok=True)
        with contextlib.ExitStack() as stack:
            output = stack.enter_context(open(task.place / directory.OUTPUT, "a+b"))
            orders = stack.enter_context(tempfile.TemporaryFile())
            stack.callback(task.workspace.close)
            task.workspace.open()
            pickle.dump((task, self.sources), orders)
            orders.seek(0)
            start = output.tell()
            command = [sys.executable, "-u", "-P", "-m", self.runner, str(orders.fileno())]
            script = subprocess.Popen(
                command, stdout=output, stderr=output, pass_fds=[orders.fileno()]
            )
            if stopped:
                script.terminate()
            code = script.wait()
            output.seek(max(start, output.seek(0, os.SEEK_END) - _LAST_WORDS))
            said = output.read().decode(errors="replace").strip()
        if stopped:  # Even with status 0, which a script may give once it has saved.
            directory.amend(task.place, error="The trial was stopped by a signal.")
        elif code:
            last = said.rpartition("\n")[2].strip()
            directory.amend(task.place, error=f"The script {ending(code)}: {last}\n\n{said}")
        elif "refusal" not in directory.read(task.place / directory.TRIAL):
            directory.amend(task.place, result=directory.stored(events.read_result(task.place)))
