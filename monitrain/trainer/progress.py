"""What a person sees while training runs: a bar on a terminal, plain lines anywhere else."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from monitrain.data import Source
from monitrain.diagnostics.summary import model_summary
from monitrain.hooks.base import BuiltinHook
from monitrain.report.progress import REDRAW_SECS, LiveDisplay, StepProgress
from monitrain.report.text import listed

_LINE_SECS = 10.0


class ProgressHook(BuiltinHook):
    """Writes to standard error."""

    state_key = "ProgressHook"

    def __init__(self, source: Source) -> None:
        self._source = source
        self._display = LiveDisplay()
        self._started = False
        super().__init__(every_secs=REDRAW_SECS if self._display.animated else _LINE_SECS)

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        self.runtime.defer(self._start)  # By then the stop hooks know the final step.

    def _start(self) -> None:
        self._progress = StepProgress(self.run.step, self.runtime.final_step())
        if self._started:  # The session was made again after a failure.
            return
        self._started = True
        self._display.say(model_summary(self.run.session.graph))
        if self.runtime.resumed and self.run.step:
            self._display.say(f"Resuming from step {self.run.step:,}.")
        self.runtime.resources.callback(self._display.close)
        self.runtime.metrics.subscribe(self._report_evaluation)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        display, step = self._display, self.run.step
        if display.animated:
            display.draw(self._progress.bar(step, self._details(), display.width))
        else:
            display.say(self._progress.line(step, self._details()))

    def end(self, session: tf.compat.v1.Session) -> None:
        self._display.close()
        line = self._progress.line(self.run.step, self._details(), stopped=True)
        self._display.say(f"{line}  stopped: {self.runtime.state.stop_reason}")

    def on_exception(self, error: BaseException) -> None:
        self._display.close()

    def _report_evaluation(self, step: int, values: Mapping[str, float]) -> None:
        held_out = {k: v for k, v in values.items() if "/" in k and not k.startswith("train/")}
        if held_out:
            self._display.say(f"step {step:,}  {listed(held_out)}")

    def _details(self) -> str:
        epoch = f"epoch {self._source.epoch:.1f}  " if self._source.epoch else ""
        return (epoch + listed(self.runtime.metrics.latest("train/"))).rstrip()
