"""The hooks of a Trainer's run, in the order in which they see a step."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from tensorflow.compat import v1

from monitrain.config import Config
from monitrain.errors import UsageError
from monitrain.hooks import CheckpointSaverHook, EvalHook, StopAtStepHook
from monitrain.hooks.evaluation import EvalSetHook
from monitrain.hooks.summaries import BoardHook
from monitrain.runtime.entry import is_known
from monitrain.session.savers import saver_for
from monitrain.trainer.counting import HookCountsHook
from monitrain.trainer.curves import GraphSummariesHook, TrainMetricsHook
from monitrain.trainer.initial_values import InitialValuesHook
from monitrain.trainer.input import TrainingInput
from monitrain.trainer.program import Program
from monitrain.trainer.progress import ProgressHook
from monitrain.trainer.record import RecordHook


def step_hooks(
    program: Program,
    data: TrainingInput,
    config: Config,
    given: Sequence[Any],
    evaluations: Sequence[EvalHook],
) -> list[Any]:
    """Those that shape or watch the steps, which `check` needs too."""
    hooks: list[Any] = [InitialValuesHook(program, config), data]
    if config.last_step is not None:
        hooks.append(StopAtStepHook(last_step=config.last_step))
    stops = [hook for hook in given if isinstance(hook, StopAtStepHook)]
    hooks += [*stops, TrainMetricsHook(program, data, config.log_every_steps)]
    summaries = config.graph_summaries and v1.get_collection("summaries")
    if config.run_dir and config.log_every_steps and summaries:
        train_events = os.path.join(config.run_dir, "train")
        hooks.append(GraphSummariesHook(program, train_events, config.log_every_steps))
    hooks += evaluations
    hooks += [hook for hook in given if not isinstance(hook, StopAtStepHook)]
    if program.counter.increment is not None and not all(map(is_known, given)):
        counts = HookCountsHook(program.counter.increment)
        hooks.insert(hooks.index(data) + 1, counts)
        hooks.append(counts)
    return hooks


def writing_hooks(
    program: Program,
    data: TrainingInput,
    config: Config,
    directory: str,
    scaffold: v1.train.Scaffold,
    specs: Mapping[Any, Any],
    others: Sequence[Any],
) -> list[Any]:
    """Those that write to `directory` and to the terminal."""
    hooks: list[Any] = [RecordHook(program, config, specs)]
    if config.run_dir:
        sets = [hook.name for hook in others if isinstance(hook, EvalSetHook)]
        curves = {name: os.path.join(directory, name) for name in ("train", *(sets or ["eval"]))}
        hooks.append(BoardHook(curves["train"], curves, config.log_every_steps))
    own = saver_for(directory, others)
    if own is not None and not isinstance(own, CheckpointSaverHook):
        raise UsageError(
            f"{type(own).__name__} saves to run_dir as stock does, without the data position or "
            "hooks' state. Derive it from mt.hooks.CheckpointSaverHook, or give it another "
            "directory."
        )
    if own is None:
        secs, steps = config.save_every_secs, config.save_every_steps
        hooks.append(CheckpointSaverHook(directory, secs, steps, scaffold=scaffold))
    return [*hooks, *([ProgressHook(data.source)] if config.progress else [])]
