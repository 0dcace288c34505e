"""What a person sees while training runs: a bar on a terminal, plain lines anywhere else."""

import collections
import datetime
import sys
import time
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from monitrain.data import Source
from monitrain.diagnostics.summary import model_summary
from monitrain.hooks.base import BuiltinHook

_BAR_SECS, _LINE_SECS = 0.25, 10.0
_RATE_SAMPLES = 40


class ProgressHook(BuiltinHook):
    """Writes to standard error."""

    state_key = "ProgressHook"

    def __init__(self, source: Source) -> None:
        self._source = source
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._animated = self._console.is_interactive or self._console.is_jupyter
        self._live: Live | None = None
        super().__init__(every_secs=_BAR_SECS if self._animated else _LINE_SECS)

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        self.runtime.defer(self._start)  # When the stop hooks know their step.

    def _start(self) -> None:
        self._marks = collections.deque([(self.run.step, time.monotonic())], _RATE_SAMPLES)
        self._final = self.runtime.final_step()
        if self._live is not None:
            return
        self._console.print(model_summary(self.run.session.graph))
        if self.runtime.resumed and self.run.step:
            self._say(f"Resuming from step {self.run.step:,}.")
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        )
        if self._animated:
            self._live.start()
            self.runtime.resources.callback(self._live.stop)
        self.runtime.metrics.subscribe(self._report_evaluation)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._live and self._live.is_started:
            self._live.update(self._bar(), refresh=True)
        else:
            self._say(self._line())

    def end(self, session: tf.compat.v1.Session) -> None:
        self._hide()
        self._say(f"{self._line()}  stopped: {self.runtime.state.stop_reason}")

    def on_exception(self, error: BaseException) -> None:
        self._hide()

    def _hide(self) -> None:
        if self._live:
            self._live.stop()

    def _report_evaluation(self, step: int, values: Mapping[str, float]) -> None:
        held_out = {k: v for k, v in values.items() if "/" in k and not k.startswith("train/")}
        if held_out:
            self._say(f"step {step:,}  {_listed(held_out)}")

    def _line(self) -> str:
        return "  ".join(filter(None, [self._position(), self._metrics(), self._pace()]))

    def _bar(self) -> Group:
        row = Table.grid(padding=(0, 2), expand=True)
        for ratio in (None, 1, None):
            row.add_column(ratio=ratio, no_wrap=True)
        bar = ProgressBar(total=self._final, completed=self.run.step)
        position, pace = self._position(), self._pace()
        if len(position + pace) + 8 > self._console.width:
            pace = pace.rpartition("  ")[2]  # The time left matters more than the rate.
        row.add_row(Text(position), bar, Text(pace))
        return Group(row, Text(self._metrics(), no_wrap=True, overflow="ellipsis"))

    def _position(self) -> str:
        return f"step {self.run.step:,}" + ("" if self._final is None else f"/{self._final:,}")

    def _metrics(self) -> str:
        epoch = f"epoch {self._source.epoch:.1f}  " if self._source.epoch else ""
        return (epoch + _listed(self.runtime.metrics.latest("train/"))).rstrip()

    def _pace(self) -> str:
        step, now = self.run.step, time.monotonic()
        first, then = self._marks[0]
        self._marks.append((step, now))
        if step <= first:
            return ""
        rate = (step - first) / (now - then)
        pace = f"{rate:,.0f} steps/s" if rate >= 100 else f"{rate:.3g} steps/s"
        if self._final is None or step >= self._final or self.runtime.state.stop_reason:
            return pace
        return f"{pace}  {datetime.timedelta(seconds=round((self._final - step) / rate))} left"

    def _say(self, line: str) -> None:
        self._console.print(Text(line), soft_wrap=True)


def _listed(values: Mapping[str, float]) -> str:
    names = (name if name.isprintable() else repr(name) for name in values)
    return "  ".join(
        f"{name} {value:.4g}" for name, value in zip(names, values.values(), strict=True)
    )
