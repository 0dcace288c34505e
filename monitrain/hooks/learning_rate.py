"""Hooks that set the learning rate by feeding its tensor."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from monitrain.errors import UsageError
from monitrain.hooks.base import BuiltinHook
from monitrain.hooks.watcher import MetricWatcher


class LearningRateHook(BuiltinHook):
    """Feeds `tensor` with `schedule(steps completed)`, and logs it as "learning_rate"."""

    state_key = "LearningRateHook"

    logged_names = ("learning_rate",)

    def __init__(self, tensor: Any, schedule: Callable[[int], float]) -> None:
        super().__init__(feeds={tensor: schedule})
        self._rate = schedule

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        self.runtime.metrics.subscribe(self._log)

    def _log(self, step: int, values: Mapping[str, float]) -> None:
        # Going along with other metrics needs no step of its own.
        if step != self.runtime.first_step and "learning_rate" not in values:
            self.run.log({"learning_rate": self._rate(step - 1)})


class ReduceOnPlateauHook(MetricWatcher):
    """Feeds `tensor` a rate that shrinks by `factor` after `patience` values with no improvement.

    A resume with another `initial` starts again from that rate.

    Attributes:
        rate: The current rate, also logged as "learning_rate".
    """

    state_key = "ReduceOnPlateauHook"

    logged_names = ("learning_rate",)

    def __init__(
        self,
        tensor: Any,
        initial: float,
        metric: str = "loss",
        *,
        factor: float = 0.1,
        patience: int = 3,
        min_rate: float = 0.0,
        mode: str | None = None,
        min_delta: float = 0.0,
    ) -> None:
        if not 0 < factor < 1:
            raise UsageError(f"factor={factor!r} must be between 0 and 1.")
        super().__init__(metric, mode=mode, min_delta=min_delta)
        self.rate = self.initial = initial
        self.feeds = {tensor: lambda step: self.rate}
        self.factor, self.patience, self.min_rate = factor, patience, min_rate

    def begin(self) -> None:
        super().begin()
        self.rate = self.initial

    def judged(self, improved: bool) -> None:
        if not improved and self.stale >= self.patience:
            self.rate, self.stale = max(self.rate * self.factor, self.min_rate), 0
        self.run.log({"learning_rate": self.rate})

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "rate": self.rate, "initial": float(self.initial)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        # An older state lacks `initial`, which is the first rate that was logged.
        logged = [rate for _, rate in self.run.metrics.history.get("learning_rate", [])[:1]]
        if state.get("initial", [*logged, state["rate"]][0]) == float(self.initial):
            self.rate = max(state["rate"], min(self.min_rate, self.initial))
        else:
            self.rate, self.stale = self.initial, 0
