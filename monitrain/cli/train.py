"""`monitrain train`."""

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

from monitrain.cli import startup, terminal
from monitrain.cli.call import Call
from monitrain.cli.job import Job, open_job
from monitrain.cluster import read_layout
from monitrain.errors import UsageError

_RUNS = "runs"


def run(call: Call) -> None:
    job, layout = open_job(call), read_layout()
    if layout and not job.config.run_dir:
        raise UsageError("A cluster needs --run_dir: give every task the same shared directory.")
    is_chief = layout is None or layout.is_chief
    train, test = (None, None) if layout and layout.me in layout.servers else job.data()
    startup.load_tensorflow()
    watchers = job.watch.hooks()
    with contextlib.ExitStack() as stack:
        resume = call.command()
        if not job.config.run_dir:
            run_dir = stack.enter_context(fresh_directory(job))
            job.config = dataclasses.replace(job.config, run_dir=run_dir)
            resume = call.command(f"--run_dir={run_dir}")
        job.config = job.watch.scheduled(job.config, train)
        where = f"Run directory: {job.config.run_dir}\nTo resume: {resume}"
        announcers = [_announcer(job, where)] if is_chief else []
        result = job.trainer([*watchers, *announcers]).train(train, test)
    terminal.say(f"Stopped at step {result.step:,} ({result.stop_reason}).")
    if not is_chief:
        return
    if result.metrics:
        which = "Last batch" if test is None else "Test"
        terminal.say(f"{which}: {terminal.listed(result.metrics)}")
    if job.watch.keep_best and (best := watchers[0]).best is not None:
        terminal.say(
            f"Best: {terminal.listed({best.metric: best.best})} at step {best.best_step:,}"
        )
    terminal.say(where)
    if result.stop_reason in ("epochs", "last_step"):
        terminal.say(f"To train for longer, add a higher --{result.stop_reason}.")
    elif result.stop_reason == "early_stopping" and job.watch.patience:
        terminal.say("To train for longer, add a higher --patience.")


@contextlib.contextmanager
def fresh_directory(job: Job, suffix: str = "") -> Iterator[str]:
    """Claim a new directory under runs/, named after the model. It goes again if left empty."""
    name = re.sub(r"\W", "", getattr(job.build, "__name__", "")) or "run"
    try:
        os.makedirs(_RUNS, exist_ok=True)
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                os.mkdir(path := os.path.join(_RUNS, f"{name}{suffix}-{number}"))
                break
    except OSError as error:
        raise UsageError(
            f"Cannot make a directory under {_RUNS}/: {error.strerror}. Choose one with --run_dir."
        ) from None
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):
            os.rmdir(path)


def _announcer(job: Job, where: str) -> Any:
    from monitrain.hooks import Hook

    run_dir = str(job.config.run_dir)

    class CommandHook(Hook):
        """Records the flags and says how to resume, once the directory is ours."""

        first_step: int | None = None

        def after_create_session(self, session: Any, coord: Any) -> None:
            if self.first_step is None:
                self.first_step = self.run.step
                job.memory.write(run_dir)
                self.run.resources.callback(self._forget_if_unused)
                terminal.say(where)

        def on_exception(self, error: BaseException) -> None:
            if self.first_step is not None and isinstance(error, KeyboardInterrupt | SystemExit):
                self.run.defer(lambda: terminal.say(where))  # Once the progress bar has gone.

        def _forget_if_unused(self) -> None:
            """Flags that trained no step, perhaps as they were refused, are not the run's."""
            if self.first_step and self.run.step == self.first_step:
                job.earlier.write(run_dir)

    return CommandHook()
