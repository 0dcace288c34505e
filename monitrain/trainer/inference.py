"""A plain session on saved weights, for evaluation, prediction and export."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from tensorflow.compat import v1

from monitrain import checkpoints
from monitrain._tf.graph import editing
from monitrain.config import Config
from monitrain.graph import VARIABLES, upstream, variable_ops, variable_parts
from monitrain.graph.averages import averages_of, has_unused_averages
from monitrain.measures import measures
from monitrain.runtime.entry import HookEntry, is_known
from monitrain.runtime.evaluation import (
    Evaluator,
    Noise,
    Predictor,
    Setup,
    eval_feeds,
    open_batches,
)
from monitrain.runtime.evaluation.snapshots import Snapshots
from monitrain.trainer.export import export_model
from monitrain.trainer.program import Program
from monitrain.trainer.scaffolding import Scaffold

logger = logging.getLogger("monitrain")

_FIRST_PREDICTION_DRAW = -(1 << 48)  # Far from the draws of training and of evaluation.


class Inference:
    """Kept between calls, so that only the first pays for the session and the restore.

    `averages` is True for the weights' moving averages, False for the weights, and None for the
    weights with a reminder if the graph has averages.

    Attributes:
        loaded: The identity of the checkpoint in the session, "initial", or None.
    """

    def __init__(
        self, program: Program, hooks: Sequence[Any], config: Config, session_config: Any
    ) -> None:
        self.program, self._config, self._session_config = program, config, session_config
        self._runtime = program.new_runtime(None)
        for hook in hooks:
            self._runtime.add_hook(hook)
        self._loaders = _loaders(program, hooks)
        with editing(program.graph):
            for loader in () if program.begun else self._loaders:
                loader.begin(self._runtime)
            self._scaffold = Scaffold(program, config).finalize()
        self.session = v1.Session(graph=program.graph, config=session_config)
        self.loaded: str | None = None
        self.closed = False
        self._evaluators: dict[bool | None, Evaluator] = {}
        self._predictors: dict[bool | None, Predictor] = {}

    def close(self) -> None:
        self.closed = True
        self._evaluators.clear()
        self._predictors.clear()
        self.session.close()

    def initialise(self) -> None:
        """Take the weights that a new run would start with."""
        if self.loaded is None:
            self.session.run(self._scaffold.init_op, self._scaffold.init_feed_dict)
            self._scaffold.init_fn(self.session)
            self._set_up_unsaved_state()
            self.loaded = "initial"

    def load(self, checkpoint: checkpoints.Checkpoint, identity: str, *, hook_state: bool) -> None:
        """Restore the weights and, with `hook_state`, the hooks that feed an evaluation."""
        is_first, self.loaded = self.loaded is None, None
        self._restore(checkpoint)
        if is_first:
            self._set_up_unsaved_state()
            if self._loaders:  # Whatever else they set, the checkpoint's values stand.
                self._restore(checkpoint)
        runtime = self._runtime
        runtime.state.set_step(checkpoint.step)
        feeders = [key for key, hook in runtime.hooks.items() if getattr(hook, "eval_feeds", None)]
        if feeders and hook_state:
            runtime.restored = checkpoint.state().get("hooks", {})
            for key in feeders:
                runtime.restore_hook(key)
        self.loaded = identity

    def evaluate(self, data: Any, limit: int | None, averages: bool | None) -> dict[str, Any]:
        if averages not in self._evaluators:
            metrics = measures(self.program.model.loss, self.program.model.metrics)
            self._evaluators[averages] = Evaluator(metrics, self._setup("evaluation", averages))
            self._remind_of_averages(metrics, averages)
        evaluator = self._evaluators[averages]
        return self._run(evaluator, evaluator.evaluate, data, limit)

    def predict(
        self, data: Any, limit: int | None, averages: bool | None, noise: Noise
    ) -> dict[str, np.ndarray]:
        program = self.program
        if averages not in self._predictors:
            self._predictors[averages] = Predictor(
                program.model.outputs,
                self._setup("prediction", averages),
                lambda number: program.draw(_FIRST_PREDICTION_DRAW - number),
            )
            self._remind_of_averages(dict(program.model.outputs), averages)
        predictor = self._predictors[averages]
        return self._run(predictor, functools.partial(predictor.predict, noise=noise), data, limit)

    def export(self, path: Any, averages: bool | None) -> str:
        program, session = self.program, self.session
        feeds = {k: v for k, v in eval_feeds(self._runtime, 0).items() if k is not program.key}
        self._remind_of_averages(dict(program.model.outputs), averages)
        shadows = averages_of(program.graph) if averages else {}
        with editing(program.graph):
            weights, averaged = Snapshots(shadows), Snapshots(shadows.values())
        with weights.restoring(session):
            weights.put(session, averaged.take(session))
            return export_model(program.model, session, path, feeds)

    def variables(self) -> dict[str, np.ndarray]:
        saved = self.program.graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
        variables = [variable_parts(variable)[0] for variable in saved]
        values = self.session.run(variables)
        return {v.op.name: np.array(value) for v, value in zip(variables, values, strict=True)}

    def _run(self, job: Evaluator | Predictor, run: Any, data: Any, limit: int | None) -> Any:
        with open_batches(data, job.fetches, job.setup, limit, self._session_config) as batches:
            graph_input = job.runner(batches).input
            graph_input.require_an_end(limit)
            try:
                return run(self.session, batches)
            finally:
                if graph_input.uses_queues:  # They are closed now, and cannot be opened again.
                    self.close()

    def _setup(self, role: str, averages: bool | None) -> Setup:
        graph, size = self.program.graph, self._config.batch_size
        return Setup(
            self._runtime, graph, f"{role} data", f"the {role}", size, averages=bool(averages)
        )

    def _remind_of_averages(self, fetches: Any, averages: bool | None) -> None:
        if averages is None and has_unused_averages(self.program.checker.flatten(fetches)):
            logger.warning(
                "This uses the weights, and not the moving averages that the graph keeps of them. "
                "Choose with averages=True or False (--averages or --noaverages)."
            )

    def _restore(self, checkpoint: checkpoints.Checkpoint) -> None:
        with editing(self.program.graph):
            checkpoints.load(self.session, checkpoint.prefix, "latest", self._scaffold.saver)

    def _set_up_unsaved_state(self) -> None:
        self.session.run(self._scaffold.local_init_op)
        self._runtime.session = self.session
        for loader in self._loaders:
            loader.call("after_create_session", self.session, v1.train.Coordinator())


def _loaders(program: Program, hooks: Sequence[Any]) -> list[HookEntry]:
    """The hooks that may have to set up variables which are read but are in no checkpoint."""
    model, graph = program.model, program.graph
    wanted = program.checker.flatten([measures(model.loss, model.metrics), dict(model.outputs)])
    kinds = (v1.GraphKeys.GLOBAL_VARIABLES, v1.GraphKeys.METRIC_VARIABLES)
    known = {op for kind in kinds for v in graph.get_collection(kind) for op in variable_ops(v)}
    if all(op in known for op in upstream(wanted) if op.type in VARIABLES):
        return []
    entries = (HookEntry(hook, "") for hook in hooks if not is_known(hook))
    return [entry for entry in entries if entry.overrides("after_create_session")]
