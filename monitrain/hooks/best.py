"""Keeping the best checkpoint, and stopping when no better one comes."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from monitrain.checkpoints import list_checkpoints
from monitrain.checkpoints.reading import DamagedError
from monitrain.errors import UsageError
from monitrain.hooks.saver import CheckpointSaverHook, main_saver
from monitrain.hooks.watcher import MetricWatcher, watched_name

logger = logging.getLogger("monitrain")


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
        self._paused = False
        if self.runtime.find(CheckpointSaverHook):
            self._read_best(main_saver(self.runtime), session.graph)

    def _read_best(self, saver: CheckpointSaverHook, graph: tf.Graph) -> None:
        """Take the value to beat from the best checkpoint, which the latest may not know of."""
        self.best = self.best_step = None
        best = next((c for c in list_checkpoints(saver.directory) if "best" in c.pins), None)
        if best is None:
            self.seen = None
            return
        try:
            state = best.state()
        except DamagedError:
            state = {}
        key = next(key for key, hook in self.runtime.hooks.items() if hook is self)
        earlier, history = state.get("hooks", {}).get(key), state.get("history", {})
        name = earlier and watched_name(earlier, history)
        if earlier and (name, earlier["watching"][1]) == (self._name(), self.mode):
            self.best, self.best_step = (earlier["progress"][k] for k in ("best", "best_step"))
        elif earlier and earlier["watching"] == [self.metric, self.mode] and self._has_lost(name):
            self._paused = True
            logger.warning(
                "The best checkpoint stays at step %d, as this start does not measure its %s. To "
                "choose by another metric, name it in full: KeepBestHook(%r).",
                *(best.step, name, self._name()),
            )
        else:
            value = dict(history.get(self._name(), ())).get(best.step, math.nan)
            if not math.isnan(value):
                self.best, self.best_step = value, best.step
            logger.warning(
                "The best checkpoint is now chosen by %s %s. The earlier best is kept as %s.",
                *(self.mode, self._name(), saver.open(graph).keep_copy(best)),
            )

    def _has_lost(self, name: str) -> bool:
        """Whether the evaluation that logged `name` is gone, leaving only training's metric."""
        return name not in self._announced() and self._name().startswith("train/")

    def _observe(self, step: int, values: Mapping[str, float]) -> None:
        if not self._paused:
            super()._observe(step, values)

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
