"""`monitrain profile`, and the part of `monitrain run --profile` that runs in the script."""

import atexit
import dataclasses
import json
import os
import signal
import sys
import tempfile
import threading
import time
from typing import TYPE_CHECKING, Any

from absl import flags

from monitrain import files
from monitrain.cli import loading, startup, terminal
from monitrain.cli.experiment import read_experiment
from monitrain.cli.invocation import Invocation
from monitrain.cli.profile_tables import show
from monitrain.cluster import read_layout
from monitrain.errors import MonitrainError, UsageError
from monitrain.report.text import plain

if TYPE_CHECKING:
    from monitrain.profiling import Profiler

DEFAULT_TRACE = "trace.json"
_SECONDS = 10.0
_TOO_FEW = "Too few training steps ran to make a profile. It needs three or more."


def run(invocation: Invocation) -> None:
    text = "The trace's file, for chrome://tracing or Perfetto."
    flags.DEFINE_string("trace", DEFAULT_TRACE, text, invocation.flags)
    text = "How long to measure, after start-up."
    flags.DEFINE_float("profile_secs", _SECONDS, text, lower_bound=0, flag_values=invocation.flags)
    experiment = read_experiment(invocation)
    if read_layout():
        raise UsageError("profile measures one process. Unset TF_CONFIG.")
    path = checked_trace_path(invocation.flags.trace)
    train, test = experiment.data()
    startup.load_tensorflow()
    from monitrain.profiling import Profiler

    config = experiment.best.with_evaluations(experiment.config, train)
    profiler = Profiler(invocation.flags.profile_secs, stops_training=True)
    # Checkpoints and summaries are part of a step's cost, but must not touch the run's own.
    with tempfile.TemporaryDirectory(prefix="monitrain-profile-") as scratch, profiler:
        experiment.config = dataclasses.replace(config, run_dir=scratch, progress=False)
        trainer = experiment.trainer(experiment.best.hooks())
        try:
            result = trainer.train(train, test if config.eval_every_steps else None)
        except KeyboardInterrupt:
            _report(profiler, path, sys.stdout)
            raise
    if not _report(profiler, path, sys.stdout):
        raise UsageError(f"{_TOO_FEW} Raise --last_step or --epochs.")
    if result.path == "xla":
        terminal.say(
            "Steps were compiled. The op times are from steps on TensorFlow's own kernels."
        )


def follow_script(path: str) -> None:
    """Profile this process, and report as soon as enough is measured, or else when it ends."""
    from monitrain.profiling import Profiler

    process, unreported = os.getpid(), threading.Lock()

    def report() -> None:
        if os.getpid() != process or not unreported.acquire(blocking=False):
            return
        try:
            if not _report(profiler, path, sys.stderr):
                terminal.say(_TOO_FEW, sys.stderr)
        except MonitrainError as error:  # The script must go on.
            terminal.say(f"Error: {error}", sys.stderr)

    def report_and_end(number: int, frame: Any) -> None:
        report()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    def report_if_stalled() -> None:
        """A script may stop training and never end, as when it waits for a thread."""
        while not unreported.locked():
            time.sleep(1)
            if profiler.idle_seconds >= _SECONDS and profiler.summary():
                report()

    profiler = Profiler(_SECONDS, report, stops_training=False).__enter__()
    atexit.register(report)
    threading.Thread(target=report_if_stalled, daemon=True).start()
    on_main = threading.current_thread() is threading.main_thread()
    if on_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, report_and_end)


def checked_trace_path(given: str) -> str:
    """An absolute path, since a script may change directory. It holds no file but a trace."""
    path = files.absolute(loading.expanded(given))
    with files.explained(f"read {path}"):
        content = files.read(path)
    if content and not content.startswith(b'{"traceEvents"'):
        raise UsageError(f"{given} exists and is not a trace. Choose another file for the trace.")
    return path


def _report(profiler: "Profiler", path: str, stream: Any) -> bool:
    if not (summary := profiler.summary()):
        return False
    show(summary, stream)
    with files.explained(f"write {path}"):
        files.make_directory(os.path.dirname(path))
        files.replace(path, json.dumps(summary.trace).encode())
    terminal.say(f"\nTrace, for chrome://tracing or Perfetto: {plain(path)}", stream)
    return True
