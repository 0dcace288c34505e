"""Evaluates a run's checkpoints as they appear, from a process of its own."""

import contextlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from monitrain import checkpoints, files
from monitrain.config import Config
from monitrain.data import kept
from monitrain.errors import CheckpointError
from monitrain.hooks.summaries import mark_start, open_writer, write_scalars
from monitrain.result import Result
from monitrain.runtime.shared import Runtime
from monitrain.trainer import record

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
    report: Callable[[int, Mapping[str, Any]], None] = _log,
    check: Callable[[], None] = lambda: None,
) -> Result:
    """Evaluate the newest checkpoint whenever there is another, until training has finished.

    Args:
        report: Called with each step and its metrics, which also go to `<run_dir>/evaluator`.
        check: Raises if training can no longer be expected to go on.
    """
    directory, run = str(trainer.config.run_dir), Runtime()
    data = kept(data) if isinstance(data, Iterator) else data
    evaluated, metrics = None, {}
    with contextlib.closing(run.resources):
        while True:
            ended = _ending(trainer.config)  # First, so that no checkpoint can come after it.
            step = _newest(directory)
            if step is not None and step != evaluated:
                try:
                    metrics = trainer.evaluate(data, checkpoint=step, max_batches=max_batches)
                except CheckpointError:
                    if _newest(directory) == step:
                        raise
                    continue  # It was rotated out meanwhile.
                writer = open_writer(run, os.path.join(directory, "evaluator"))
                mark_start(writer, step - 1)  # Drops the points that a rollback has undone.
                scalars = {k: float(v) for k, v in metrics.items() if not getattr(v, "ndim", 0)}
                write_scalars(writer, step, scalars)
                writer.flush()
                run.metrics.write(step, {f"eval/{k}": v for k, v in scalars.items()})
                report(evaluated := step, metrics)
            elif ended:
                return Result(ended["step"], ended["stop_reason"], metrics, run.metrics.history)
            else:
                check()
                time.sleep(_LOOK_SECS)


def _newest(directory: str) -> int | None:
    saved = checkpoints.list_checkpoints(directory) if tf.io.gfile.isdir(directory) else []
    return saved[-1].step if saved else None


def _ending(config: Config) -> dict[str, Any] | None:
    """The run's result, unless it is of a shorter job that is about to be carried on."""
    if (content := files.read(os.path.join(str(config.run_dir), record.RESULT))) is None:
        return None
    result = json.loads(content)
    limit, trained = result["stop_reason"], record.read(config).get("config", {})
    longer = limit in ("last_step", "epochs") and (getattr(config, limit) or 0) > (
        trained.get(limit) or result["step"]
    )
    return None if longer else result
