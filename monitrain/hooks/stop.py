"""Stopping at a step."""

from typing import Any

from tensorflow.compat import v1

from monitrain.errors import UsageError
from monitrain.hooks.base import BuiltinHook
from monitrain.runtime.global_step import find_global_step
from monitrain.schedule import NEVER


class StopAtStepHook(BuiltinHook, v1.train.StopAtStepHook):
    """Stops at `last_step`, or `num_steps` after the start. A finished job takes no step."""

    state_key = "StopAtStepHook"

    every_steps = NEVER

    def __init__(self, num_steps: int | None = None, last_step: int | None = None) -> None:
        if (num_steps is None) == (last_step is None):
            raise UsageError("StopAtStepHook takes either num_steps or last_step, and not both.")
        self.num_steps = num_steps
        self.last_step = last_step

    def begin(self) -> None:
        if find_global_step(v1.get_default_graph()) is None:
            raise RuntimeError("StopAtStepHook needs a step: call get_or_create_global_step().")
        if self.num_steps is not None:
            self.last_step = None

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
        self.runtime.defer(self._aim)  # A later hook may yet restore or reset the step.

    def aim(self, step: int) -> int:
        """Where it stops a run that is at `step`."""
        return step + (self.num_steps or 0) if self.last_step is None else self.last_step

    def _aim(self) -> None:
        self.last_step = self.aim(self.run.step)
        self.also_run_at(self.last_step)
        if self.run.step >= self.last_step:
            self.run.request_stop("last_step")

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.run.request_stop("last_step")
