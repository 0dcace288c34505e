"""The hooks that record how training goes."""

from typing import Any

import numpy as np
from tensorflow.compat import v1

from monitrain.compiler.runner import Runner
from monitrain.hooks import Hook
from monitrain.hooks.evaluation import required_inputs
from monitrain.hooks.summaries import open_writer
from monitrain.measures import measures
from monitrain.runtime.metric_set import MetricSet
from monitrain.schedule import NEVER
from monitrain.trainer.program import Program
from monitrain.trainer.supply import Supply


class TrainMetricsHook(Hook):
    """Logs the loss and metrics of the batch, on schedule and at the last step."""

    name_in_errors = "the training metrics"

    def __init__(self, program: Program, supply: Supply, every_steps: int | None) -> None:
        super().__init__(every_steps=every_steps or NEVER)
        self._program, self._supply = program, supply

    def begin(self) -> None:
        model, checker, source = self._program.model, self._program.checker, self._supply.source
        columns = {name for batch in (source.peek(1) if source else ()) for name in batch}

        def has_its_inputs(metric: Any) -> bool:  # Some may come only with the evaluation data.
            return columns >= {*required_inputs(model.inputs, checker.flatten(metric), (), checker)}

        metrics = {name: m for name, m in model.step_metrics.items() if has_its_inputs(m)}
        self._metrics = MetricSet(measures(model.step_loss, metrics), checker)
        self.fetches = self._metrics.fetches
        self.logged_names = [f"train/{name}" for name in self.fetches]

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
        self._runner = Runner(session)
        self.run.defer(lambda: self.also_run_at(self._supply.final_step or 0))

    def after_run(self, run_context: Any, run_values: Any) -> None:
        streamed = self._metrics.read(self._runner)
        self._metrics.reset(self._runner)
        means = {k: np.mean(v) for k, v in run_values.results.items() if k not in streamed}
        self.run.log({f"train/{name}": value for name, value in (means | streamed).items()})


class GraphSummariesHook(Hook):
    """Writes the summaries that the graph itself defines."""

    name_in_errors = "the graph's summaries (written because run_dir is set)"

    def __init__(self, directory: str, every_steps: int) -> None:
        super().__init__(every_steps=every_steps)
        self._directory = directory

    def begin(self) -> None:
        self.fetches = v1.get_collection(v1.GraphKeys.SUMMARIES)

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
        self._writer = open_writer(self.run, self._directory)
        # Keeping to the metrics' steps also spares TensorFlow optimising one more kind of run.
        (supply,) = self.run.find(Supply)
        self.run.defer(lambda: self.also_run_at(supply.final_step or 0))

    def after_run(self, run_context: Any, run_values: Any) -> None:
        logged = self.run.metrics.history
        for serialized in run_values.results:
            values = v1.Summary.FromString(serialized).value
            # A summary named like a metric would put two points on its curve for each step.
            fresh = [value for value in values if f"train/{value.tag}" not in logged]
            self._writer.add_summary(v1.Summary(value=fresh), self.run.step)
