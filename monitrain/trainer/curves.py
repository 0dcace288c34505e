"""The hooks that record how training goes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tensorflow.compat import v1

from monitrain.compiler.runner import Runner
from monitrain.hooks.base import BuiltinHook
from monitrain.hooks.evaluation import required_inputs
from monitrain.hooks.summaries import open_writer
from monitrain.measures import measures
from monitrain.runtime.metric_set import MetricSet
from monitrain.schedule import NEVER
from monitrain.trainer.input import TrainingInput
from monitrain.trainer.program import Program


class TrainMetricsHook(BuiltinHook):
    """Logs the loss and metrics of the batch, on schedule and at the last step."""

    state_key = "TrainMetricsHook"

    name_in_errors = "the training metrics"

    def __init__(self, program: Program, data: TrainingInput, every_steps: int | None) -> None:
        super().__init__(every_steps=every_steps or NEVER)
        self._program, self._source = program, data.source

    def begin(self) -> None:
        # A generator's first batch must wait until the weights are ready.
        self._choose(self._source.peek(1) if self._source.reads_ahead else None)

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
        self._runner = Runner(session)
        self.runtime.defer(self._start)

    def _start(self) -> None:
        if not (self._source.reads_ahead or self.runtime.state.stop_reason):
            self._choose(self._source.peek(1))
        if (final := self.runtime.final_step()) is not None:
            self.also_run_at(final)

    def _choose(self, batches: Sequence[Mapping[str, Any]] | None) -> None:
        """Leave out the metrics that need the evaluation's data, or would change training."""
        program, model, checker = self._program, self._program.model, self._program.checker
        columns = set(model.inputs if batches is None else batches[0] if batches else ())

        def can_log(metric: Any) -> bool:
            required = required_inputs(model.inputs, checker.flatten(metric), (), checker)
            return columns >= set(required) and not program.disturbs_training(metric)

        metrics = {name: metric for name, metric in model.step_metrics.items() if can_log(metric)}
        self._metrics = MetricSet(measures(model.step_loss, metrics), checker)
        self.fetches = self._metrics.fetches
        self.logged_names = [f"train/{name}" for name in self.fetches]

    def after_run(self, run_context: Any, run_values: Any) -> None:
        streamed = self._metrics.read(self._runner)
        self._metrics.reset(self._runner)
        means = {k: np.mean(v) for k, v in run_values.results.items() if k not in streamed}
        self.run.log({f"train/{name}": value for name, value in (means | streamed).items()})


class GraphSummariesHook(BuiltinHook):
    """Writes the summaries that the graph itself defines."""

    state_key = "GraphSummariesHook"
    chief_only = True

    name_in_errors = "the graph's summaries (written because run_dir is set)"

    def __init__(self, program: Program, directory: str, every_steps: int) -> None:
        super().__init__(every_steps=every_steps)
        self._program, self._directory = program, directory

    def begin(self) -> None:
        summaries = v1.get_collection(v1.GraphKeys.SUMMARIES)
        if self._program.disturbs_training(summaries):  # Rare, so one walk usually settles it.
            summaries = [each for each in summaries if not self._program.disturbs_training(each)]
        self.fetches = summaries

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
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
