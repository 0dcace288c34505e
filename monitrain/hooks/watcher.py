"""The base of hooks that act on whether a metric improves."""

import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from monitrain.errors import UsageError, unknown_name
from monitrain.hooks.base import BuiltinHook
from monitrain.hooks.evaluation import EvalHook
from monitrain.measures import direction
from monitrain.runtime.entry import is_known


class MetricWatcher(BuiltinHook):
    """Follows one metric in the run's log.

    Args:
        metric: A full name such as "train/loss", or a bare one, which means the evaluation's
            where the run evaluates.
        mode: "min" or "max". Left out, it follows from a well-known name.
        min_delta: How much better a value must be to count as an improvement.

    Attributes:
        best: The best value so far, or None.
        best_step: Its step.
        stale: The values seen since.
    """

    def __init__(self, metric: str = "loss", *, mode: str | None = None, min_delta: float = 0.0):
        self.metric = metric
        self.mode = mode or direction(metric)
        self.min_delta = min_delta
        if self.mode not in ("min", "max"):
            raise UsageError(unknown_name("mode", mode, ["min", "max"]))
        self._reset()

    def judged(self, improved: bool) -> None:
        """Called with the verdict on each new value."""

    def begin(self) -> None:
        self._reset()

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        self.runtime.metrics.subscribe(self._observe)

    def end(self, session: tf.compat.v1.Session) -> None:
        if self.run.metrics.history:
            self.runtime.defer(lambda: self._require(self.run.metrics.history))

    def state_dict(self) -> dict[str, Any]:
        progress = {name: getattr(self, name) for name in ("best", "best_step", "stale", "seen")}
        return {"watching": [self.metric, self.mode], "name": self._name(), "progress": progress}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # A bare metric means another series once the run gains or loses its evaluation.
        name = watched_name(state, self.run.metrics.history)
        if (name, state["watching"][1]) == (self._name(), self.mode):
            self.__dict__.update(state["progress"])

    def _reset(self) -> None:
        self.best: float | None = None
        self.best_step: int | None = None
        self.stale = 0
        self.seen: int | None = None  # The last step judged.

    def _name(self) -> str:
        """The metric's full name in this run."""
        for evaluation in self.runtime.find(EvalHook):
            if (name := f"{evaluation.name}/{self.metric}") in evaluation.logged_names:
                return name
        training = f"train/{self.metric}"
        return training if training in self._announced() else self.metric

    def _announced(self) -> list[str]:
        """The names that the run's hooks say they will log."""
        return [
            name
            for hook in self.runtime.hooks.values()
            for name in getattr(hook, "logged_names", ())
        ]

    def check_name(self) -> None:
        """Catch a misspelt name at the start, where no hook of the user's might log it later."""
        hooks = self.runtime.hooks.values()
        if all(map(is_known, hooks)):
            self._require(self._announced())

    def _require(self, names: Any) -> None:
        if self._name() not in names:
            choices = {*names, *(name.rpartition("/")[2] for name in names)}
            problem = unknown_name("metric", self.metric, choices)
            raise UsageError(f"{type(self).__name__} has nothing to watch. {problem}")

    def _observe(self, step: int, values: Mapping[str, float]) -> None:
        value = values.get(self._name())
        if value is None or (self.seen is not None and step <= self.seen):
            return
        sign = 1 if self.mode == "max" else -1
        improved = not math.isnan(value) and (
            self.best is None or sign * (value - self.best) > self.min_delta
        )
        self.seen, self.stale = step, 0 if improved else self.stale + 1
        if improved:
            self.best, self.best_step = value, step
        self.judged(improved)


def watched_name(state: Mapping[str, Any], history: Mapping[str, Any]) -> str:
    """The full name of the metric that a watcher's `state` is about. Older states lack it."""
    if "name" in state:
        return state["name"]
    metric, best = state["watching"][0], (state["progress"]["best_step"], state["progress"]["best"])
    names = (name for name in history if f"/{name}".endswith(f"/{metric}"))
    return next((name for name in names if best in map(tuple, history[name])), metric)
