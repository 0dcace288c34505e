"""Evaluates a run's checkpoints as they appear, from a process of its own."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from monitrain import checkpoints, records
from monitrain.config import Config
from monitrain.errors import CheckpointError
from monitrain.hooks.summaries import mark_start, open_writer, write_scalars
from monitrain.result import Result
from monitrain.runtime.shared import Runtime
from monitrain.trainer import record
from monitrain.trainer.evaluations import KeptBatches

if TYPE_CHECKING:
    from monitrain.trainer import Trainer

logger = logging.getLogger("monitrain")

_LOOK_SECS = 0.5


def _log(step: int, metrics: Mapping[str, Any]) -> None:
    logger.info("step %d: %s", step, metrics)


def follow(
    trainer: "Trainer",
    data: Any,
    *,
    max_batches: int | None = None,
    averages: bool | None = None,
    report: Callable[[int, Mapping[str, Any]], None] = _log,
    check: Callable[[], None] = lambda: None,
) -> Result:
    """Evaluate the newest checkpoint whenever there is another, until training has finished.

    Args:
        report: Called with each step and its metrics, which also go to `<run_dir>/evaluator`.
        check: Raises if training can no longer be expected to go on.
    """
    directory, run = str(trainer.config.run_dir), Runtime()
    limit = max_batches or trainer.config.eval_max_batches
    data, evaluated, metrics = KeptBatches().rereadable(data, limit), None, {}
    with contextlib.closing(run.resources):
        while True:
            ended = _ending(trainer.config)  # First, so that no checkpoint can come after it.
            newest = _newest(directory)
            if newest is not None and newest != evaluated:
                step = newest[0]
                try:
                    metrics = trainer.evaluate(
                        data, checkpoint=step, max_batches=limit, averages=averages
                    )
                except CheckpointError:
                    if _newest(directory) == newest:
                        raise
                    continue  # It was rotated out meanwhile.
                evaluated = newest
                _record(run, os.path.join(directory, "evaluator"), step, metrics, data)
                report(step, metrics)
            elif ended:
                return Result(ended["step"], ended["stop_reason"], metrics, run.metrics.history)
            else:
                check()
                time.sleep(_LOOK_SECS)


def _record(run: Runtime, directory: str, step: int, metrics: Mapping[str, Any], data: Any) -> None:
    """Write to the history and to TensorBoard, where each of several sets is a run of its own."""
    curves: dict[str, dict[str, float]] = {}
    for name, value in metrics.items():
        part, _, rest = name.partition("/")
        is_of_set = rest and isinstance(data, Mapping) and part in data
        if not getattr(value, "ndim", 0):
            curves.setdefault(part if is_of_set else "", {})[rest if is_of_set else name] = value
    for part, scalars in curves.items():
        writer = open_writer(run, os.path.join(directory, part) if part else directory)
        mark_start(writer, step - 1)  # Drops the points that a rollback has undone.
        write_scalars(writer, step, scalars)
        writer.flush()
        run.metrics.write(step, {f"{part or 'eval'}/{k}": v for k, v in scalars.items()})


def _newest(directory: str) -> tuple[int, str] | None:
    """The latest checkpoint's step and identity, since a step may be saved again."""
    saved = checkpoints.list_checkpoints(directory)
    return (saved[-1].step, saved[-1].identity()) if saved else None


def _ending(config: Config) -> dict[str, Any] | None:
    """The run's result, unless it is of a shorter job that is about to be carried on."""
    path = os.path.join(str(config.run_dir), record.RESULT)
    if (result := records.require_own(path, "step", "stop_reason", "metrics")) is None:
        return None
    limit, trained = result["stop_reason"], record.read(config).get("config", {})
    longer = limit in ("last_step", "epochs") and (getattr(config, limit) or 0) > (
        trained.get(limit) or result["step"]
    )
    return None if longer else result
