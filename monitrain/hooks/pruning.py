"""Lets Optuna end a trial that is not promising."""

from typing import Any

from monitrain.errors import import_extra
from monitrain.hooks.watcher import MetricWatcher


class OptunaPruningHook(MetricWatcher):
    """Reports each value of a metric to an Optuna trial, and raises `TrialPruned` if told to.

    A run that has reached its end is never pruned, as there is no work left to save.

    Args:
        trial: What Optuna passed to the objective. Its study says which way is better.
        metric: As for `EarlyStoppingHook`.
    """

    state_key = "OptunaPruningHook"

    def __init__(self, trial: Any, metric: str = "loss") -> None:
        optuna = import_extra("optuna", extra="optuna", feature="OptunaPruningHook")
        super().__init__(metric, mode="min")  # Only Optuna's verdict is used.
        self.trial = trial
        self._pruned = optuna.TrialPruned

    def judged(self, improved: bool) -> None:
        step, value = self.run.metrics.history[self._name()][-1]
        self.trial.report(value, step)
        if not self.runtime.state.stop_reason and self.trial.should_prune():
            raise self._pruned(f"Pruned at step {step}, where {self.metric} was {value:.4g}.")
