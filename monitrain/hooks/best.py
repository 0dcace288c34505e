"""Keeping the best checkpoint, and stopping when no better one comes."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from monitrain.errors import UsageError
from monitrain.hooks.saver import CheckpointSaverHook, main_saver
from monitrain.hooks.watcher import MetricWatcher


class KeepBestHook(MetricWatcher):
    """Saves whenever the metric improves, and keeps that checkpoint out of the rotation.

    `evaluate`, `predict` and `export` choose it with `checkpoint="best"`.
    """

    state_key = "KeepBestHook"
    chief_only = True

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        super().after_create_session(session, coord)
        if self.runtime.find(KeepBestHook)[0] is not self:
            raise UsageError("A run has one best checkpoint, so it takes one KeepBestHook.")

    def judged(self, improved: bool) -> None:
        if not self.runtime.find(CheckpointSaverHook):
            raise UsageError(
                "KeepBestHook has nowhere to save. Give mt.MonitoredTrainingSession a "
                "checkpoint_dir, or add an mt.hooks.CheckpointSaverHook."
            )
        if improved:
            main_saver(self.runtime).request(pin="best")


class EarlyStoppingHook(MetricWatcher):
    """Stops once `patience` values in a row have not improved on the best."""

    state_key = "EarlyStoppingHook"

    def __init__(
        self,
        metric: str = "loss",
        *,
        patience: int = 5,
        mode: str | None = None,
        min_delta: float = 0.0,
    ) -> None:
        super().__init__(metric, mode=mode, min_delta=min_delta)
        self.patience = patience

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.judged(improved=not self.stale)  # A run that stopped early stays stopped.

    def judged(self, improved: bool) -> None:
        if not improved and self.stale >= self.patience:
            self.run.request_stop("early_stopping")
