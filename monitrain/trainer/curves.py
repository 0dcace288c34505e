"""The hooks that record how training goes."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tensorflow.compat import v1

from monitrain.compiler.runner import Runner
from monitrain.graph import PYTHON_OPS, state_read, state_written, upstream, variable_ops
from monitrain.hooks.base import BuiltinHook
from monitrain.hooks.summaries import open_writer
from monitrain.measures import measures
from monitrain.runtime.evaluation import required_inputs
from monitrain.runtime.metric_set import MetricSet, loggable
from monitrain.schedule import NEVER
from monitrain.trainer.input import TrainingInput
from monitrain.trainer.program import Program

logger = logging.getLogger("monitrain")


class TrainMetricsHook(BuiltinHook):
    """Logs the loss and metrics of the batch, on schedule and at the last step."""

    state_key = "TrainMetricsHook"

    name_in_errors = "the training metrics"

    def __init__(self, program: Program, data: TrainingInput, every_steps: int | None) -> None:
        super().__init__(every_steps=every_steps or NEVER)
        self._program, self._source = program, data.source

    def begin(self) -> None:
        program = self._program
        changed = {
            name: _changed_by(metric, program, totals=isinstance(metric, tuple | list))
            for name, metric in program.model.step_metrics.items()
        }
        self._loggable = [name for name, state in changed.items() if not state]
        self._notes = [
            f"The metric {name!r} is not logged in training, as each fetch of it would change "
            f"{state}. If every step should do that, add it to train_op."
            for name, state in changed.items()
            if state and self.every_steps != NEVER
        ]
        program.notes += self._notes
        # A generator's first batch must wait until the weights are ready.
        self._choose(self._source.peek(1) if self._source.reads_ahead else None)

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
        self._runner = Runner(session)
        _warn_once(self._notes)
        self.runtime.defer(self._start)

    def _start(self) -> None:
        if not (self._source.reads_ahead or self.runtime.state.stop_reason):
            self._choose(self._source.peek(1))
        if (final := self.runtime.final_step()) is not None:
            self.also_run_at(final)

    def _choose(self, batches: Sequence[Mapping[str, Any]] | None) -> None:
        """Leave out the metrics that need inputs which only the evaluation's data has."""
        program, model, checker = self._program, self._program.model, self._program.checker
        columns = set(model.inputs if batches is None else batches[0] if batches else ())

        def is_fed(metric: Any) -> bool:
            return columns >= set(
                required_inputs(model.inputs, checker.flatten(metric), (), checker)
            )

        metrics = {k: v for k in self._loggable if is_fed(v := model.step_metrics[k])}
        keep = state_read(program.ops)
        self._metrics = MetricSet(measures(model.step_loss, metrics), checker, keep)
        self.fetches = self._metrics.fetches
        self.logged_names = [f"train/{name}" for name in self.fetches]

    def after_run(self, run_context: Any, run_values: Any) -> None:
        streamed = self._metrics.read(self._runner)
        self._metrics.reset(self._runner)
        means = {k: np.mean(v) for k, v in run_values.results.items() if k not in streamed}
        self.run.log(loggable(means | streamed, "train", self.run.directory))


class GraphSummariesHook(BuiltinHook):
    """Writes the summaries that the graph itself defines."""

    state_key = "GraphSummariesHook"
    chief_only = True

    name_in_errors = "the graph's summaries (written because run_dir is set)"

    def __init__(self, program: Program, directory: str, every_steps: int) -> None:
        super().__init__(every_steps=every_steps)
        self._program, self._directory = program, directory

    def begin(self) -> None:
        program, self._notes = self._program, []
        self.fetches = summaries = v1.get_collection(v1.GraphKeys.SUMMARIES)
        if _changed_by(summaries, program):  # Rare, so one walk usually settles it.
            changed = {each: _changed_by(each, program) for each in summaries}
            self.fetches = [each for each in summaries if not changed[each]]
            self._notes = [
                f"The summary {each.op.name} is not written, as each fetch of it would change "
                f"{state}. If every step should do that, add it to train_op."
                for each, state in changed.items()
                if state
            ]
            program.notes += self._notes

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
        _warn_once(self._notes)
        self._writer = open_writer(self.runtime, self._directory)
        # Keeping to the metrics' steps also spares TensorFlow optimising one more kind of run.
        self.runtime.defer(lambda: self.also_run_at(self.runtime.final_step() or 0))

    def after_run(self, run_context: Any, run_values: Any) -> None:
        logged = self.run.metrics.history
        for serialized in run_values.results:
            values = v1.Summary.FromString(serialized).value
            # A summary named like a metric would put two points on its curve for each step.
            fresh = [value for value in values if f"train/{value.tag}" not in logged]
            self._writer.add_summary(v1.Summary(value=fresh), self.run.step)


def _changed_by(fetches: Any, program: Program, *, totals: bool = False) -> str | None:
    """Name some state that would make the run depend on how often `fetches` are logged.

    That is all that training reads, and every saved variable.

    Args:
        totals: Whether they are a `(value, update_op)` pair, whose totals are reset after a fetch.
    """
    flatten, feeds = program.checker.flatten, program.feeds
    own = upstream(flatten(program.runs[program.observed]), feeds)
    extra = [op for op in upstream(flatten(fetches), feeds) if op not in own]
    # A Python function that takes no input gives the next of something, perhaps training's.
    sources = [op.name for op in extra if op.type in PYTHON_OPS and not op.inputs]
    if sources and any(op.type in PYTHON_OPS for op in program.ops):
        return f"the Python state behind {sources[0]}"
    written = state_written(extra)
    if not written:
        return None
    variables = program.graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
    saved = {op for variable in variables for op in variable_ops(variable)}
    reset = state_read(upstream(flatten(fetches[0]))) if totals else set()
    changed = written & (state_read(program.ops) | (saved - reset))
    return min((op.name for op in changed), default=None)


def _warn_once(notes: list[str]) -> None:
    while notes:
        logger.warning("%s", notes.pop(0))
