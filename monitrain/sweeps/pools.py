"""Where trials run: on this machine, or wherever an executor puts them."""

import concurrent.futures
import contextlib
import dataclasses
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, Protocol

from monitrain.errors import UsageError
from monitrain.sweeps.shipping import Pickled, ProcessState
from monitrain.sweeps.sources import Sources

Ended = list[tuple[int, str]]
"""The indexes of tasks that have ended, each with what to say if it left no record."""

_THREADS = ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_WORKER = "monitrain.sweeps.worker"
_START = """
import gc, sys
gc.disable()
sys.path[:] = sys.argv[5:]
numbers, preload = map(int, sys.argv[1:4]), sys.argv[4]
del sys.argv[1:]
if preload:
    keras = ["keras.src.optimizers", "tf_keras.src.optimizers"]
    sys.modules.update(dict.fromkeys(keras))  # TensorFlow does without, and loads in half the time.
    __import__(preload)
    for name in keras:
        del sys.modules[name]
from monitrain.sweeps.server import serve
serve(*numbers)
"""


class Work(Protocol):
    """What the fork server is given to do."""

    def prepare(self, spool: int) -> None:
        """Called once, in the server."""

    def run(self, task: Any, spool: int) -> None:
        """Called in each trial's process. It leaves the outcome in the trial's record."""


@dataclasses.dataclass(frozen=True)
class SharedInputs:
    """What all trials share: the build function, `params`, the hooks and the data."""

    state: ProcessState
    values: list[Pickled]
    sources: Sources
    sweeps_flags: bool

    def prepare(self, spool: int) -> None:
        if self.state.uses_keras:  # Otherwise each trial that needs it loads it.
            with contextlib.suppress(ImportError, AttributeError):
                dir(sys.modules["tensorflow"].keras.layers)
        if self.sweeps_flags:
            self.state.keep_only_assigned_variables(spool)

    def run(self, task: "Task", spool: int) -> None:
        sys.modules[_WORKER].run(self, task, spool)


@dataclasses.dataclass(frozen=True)
class Task:
    """One trial's `TrialSpec`, flags and directory, and a shorter trial to carry on from."""

    spec: Pickled
    flags: Pickled  # Apart, as they must be set before `spec` imports the user's modules.
    place: Path
    shorter: Path | None


class LocalPool:
    """A fork server. It starts at once, so that TensorFlow loads while the sweep is planned.

    On an executor's worker, `spool` and `origin` are those of the process that began the sweep.
    `preload` is the module that the server imports, if any.
    """

    def __init__(
        self,
        jobs: int,
        spool: IO[bytes] | None = None,
        origin: ProcessState | None = None,
        preload: str = _WORKER,
    ) -> None:
        if not hasattr(os, "fork"):
            raise UsageError("Sweeps need os.fork, which this system lacks. On Windows, use WSL.")
        paths, environment = (origin.paths, origin.environment) if origin else ([], {})
        environment = _share_of_machine(jobs) | dict(os.environ) | environment
        environment.pop("TF_CONFIG", None)  # Each trial trains alone.
        self._jobs, self.description = jobs, f"{jobs} at a time"
        self._left: set[int] = set()
        with contextlib.ExitStack() as stack:
            self.spool = spool or stack.enter_context(tempfile.TemporaryFile())
            self._output = stack.enter_context(tempfile.TemporaryFile())
            self._connection, theirs = multiprocessing.Pipe()
            with theirs:
                files = (theirs.fileno(), self.spool.fileno())
                arguments = map(str, [*files, os.getpid(), preload, *sys.path, *paths])
                self._server = subprocess.Popen(
                    [sys.executable, "-u", "-c", _START, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=self._output,
                    stderr=self._output,
                    pass_fds=files,
                    env=environment,
                    start_new_session=True,  # Ctrl-C reaches only us, and we stop it in order.
                )
            self._files = stack.pop_all()

    def start(self, shared: Work, tasks: Sequence[Any]) -> None:
        with contextlib.suppress(ConnectionError):  # `wait` tells why.
            self._connection.send((shared, tasks, self._jobs))
        self._left = set(range(len(tasks)))

    def wait(self, secs: float) -> Ended:
        try:
            if not self._connection.poll(secs):
                return []
            index, code = self._connection.recv()
        except (EOFError, ConnectionError):
            code = self._server.wait()
            self._output.seek(0)
            said = self._output.read().decode(errors="replace").strip().rpartition("\n")[2]
            problem = (
                f"The process that starts the trials {ending(code)}. {said * (code > 0)}".strip()
            )
            return [(index, problem) for index in sorted(self._left)]
        self._left.remove(index)
        return [(index, f"The trial's process {ending(code)}.")]

    def close(self) -> None:
        """Let running trials save and stop. Interrupted again, kill them."""
        try:
            self._connection.close()
            if self._left:
                self._server.terminate()
                self._server.wait()
        finally:
            self._server.kill()
            self._server.wait()
            self._files.close()


class ExecutorPool:
    """One call for each trial. The data goes by a file in the directory that the workers share."""

    def __init__(self, executor: concurrent.futures.Executor, jobs: int, directory: Path) -> None:
        self._executor, self._jobs, self.description = executor, jobs, "on the executor"
        self._futures: dict[concurrent.futures.Future[str], int] = {}
        for stale in directory.glob(".arrays-*"):
            stale.unlink()
        self.spool: IO[bytes] = tempfile.NamedTemporaryFile(prefix=".arrays-", dir=directory)  # noqa: SIM115

    def start(self, shared: Any, tasks: Sequence[Task]) -> None:
        for index, task in enumerate(tasks):
            arguments = (shared, task, self.spool.name, self._jobs)
            self._futures[self._executor.submit(_run_alone, *arguments)] = index

    def wait(self, secs: float) -> Ended:
        concurrent.futures.wait(self._futures, secs, concurrent.futures.FIRST_COMPLETED)
        ended = []
        for future in [future for future in self._futures if future.done()]:
            try:
                words = future.result()
            except Exception as error:
                words = f"The executor could not run the trial: {type(error).__name__}: {error}"
            ended.append((self._futures.pop(future), words))
        return ended

    def close(self) -> None:
        for future in self._futures:
            future.cancel()
        self.spool.close()


def _run_alone(shared: SharedInputs, task: Task, spool: str, jobs: int) -> str:
    """Run a trial from an executor's worker, which it can neither change nor bring down."""
    if not os.path.exists(spool):
        return f"The worker cannot see {os.path.dirname(spool)}. Put run_dir on a shared disk."
    with contextlib.ExitStack() as stack:
        pool = LocalPool(jobs, stack.enter_context(open(spool, "rb")), shared.state)
        stack.callback(pool.close)
        pool.start(shared, [task])
        while os.path.exists(spool):  # The sweep deletes it when it is stopped.
            if ended := pool.wait(0.2):
                return ended[0][1]
    return "The sweep was stopped."


def _share_of_machine(jobs: int) -> dict[str, str]:
    if jobs == 1:
        return {}
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    share = max(1, cores // jobs)
    return dict.fromkeys(_THREADS, str(share)) | {
        "TF_NUM_INTEROP_THREADS": str(max(2, share)),  # An op that blocks must not stall the rest.
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    }


def ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL), as happens when memory runs out"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
