"""`Trainer`: check, train, evaluate, predict and export one model."""

import contextlib
import functools
import logging
import os
import secrets
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain import files
from monitrain._tf.determinism import deterministic_ops
from monitrain._tf.graph import editing
from monitrain.cluster import read_layout
from monitrain.cluster.roles import Role
from monitrain.compiler.precision import with_mixed_precision
from monitrain.config import Config
from monitrain.data import Source, open_source
from monitrain.data.eval_sets import named_sets
from monitrain.errors import UsageError
from monitrain.hooks import EvalHook
from monitrain.hooks.validator import rules_of
from monitrain.model import Model
from monitrain.result import Result
from monitrain.runtime.entry import is_known
from monitrain.session.upgrade import upgraded
from monitrain.trainer import preflight, record
from monitrain.trainer.assembly import step_hooks, writing_hooks
from monitrain.trainer.building import Facts
from monitrain.trainer.checking import Report, foresee_plan
from monitrain.trainer.evaluations import KeptBatches, evaluation_hooks, final_metrics
from monitrain.trainer.inference import Inference
from monitrain.trainer.initial_values import InitialValuesHook
from monitrain.trainer.input import TrainingInput
from monitrain.trainer.program import Program
from monitrain.trainer.saved_weights import SavedWeights
from monitrain.trainer.scaffolding import Scaffold
from monitrain.trainer.training import Training

logger = logging.getLogger("monitrain")

_STOP = v1.train.StopAtStepHook


class Trainer:
    """Trains one model. Between calls the weights live in its checkpoints, in memory if need be.

    Data is a mapping of arrays, an iterable of batches, a function that returns one, a
    `tf.data.Dataset`, or None where the graph reads its own input. `checkpoint` is "latest",
    "best" or a step. `averages` uses the weights' moving averages, and defaults to the config's
    `eval_averages`. Evaluation takes several sets as `{"val": data, "test": data}`.

    Args:
        build: A function that builds a `Model` in the default graph, or a `Model` already built.
        config: How to train.
        params: Arguments for `build`.
        hooks: Run beside the model's own.
        feed_rules: Functions from a step's feeds to a complaint or None.
        session_config: For every session made. Soft placement is always on.
    """

    def __init__(
        self,
        build: Callable[..., Any] | Model,
        config: Config | None = None,
        *,
        params: Mapping[str, Any] | None = None,
        hooks: Iterable[Any] = (),
        feed_rules: Iterable[Callable[..., str | None]] = (),
        session_config: v1.ConfigProto | None = None,
    ) -> None:
        if not isinstance(config, Config | None):
            raise UsageError(f"config must be an mt.Config(...), not {config!r}.")
        if not isinstance(hooks, Iterable):
            raise UsageError(f"hooks must be a list, as in hooks=[{type(hooks).__name__}(...)].")
        self.build = build
        self.config = config or Config()
        self.params = dict(params or {})
        self.hooks = list(hooks)
        self.feed_rules = list(feed_rules)
        self.session_config = v1.ConfigProto(allow_soft_placement=True)
        if self.config.devices > 1:
            self.session_config.device_count["CPU"] = self.config.devices
        self.session_config.MergeFrom(session_config or v1.ConfigProto())
        if self.config.mixed_precision:
            self.session_config = with_mixed_precision(self.session_config)
        self._saved: tuple[list[Any], SavedWeights] | None = None
        self._drawn_seed = secrets.randbits(31)
        self._peeked: tuple[Any, Source] | None = None
        self._kept_batches = KeptBatches()
        self._memory = f"ram://monitrain-{secrets.token_hex(8)}"
        weakref.finalize(self, _forget, self._memory).atexit = False

    @property
    def is_chief(self) -> bool:
        """False on the tasks of a cluster that write nothing, where `export` does nothing too."""
        layout = read_layout()
        return layout is None or layout.is_chief

    def check(self, data: Any = None, eval_data: Any = None) -> Report:
        """Raise one error for every problem that can be found without training. Writes nothing."""
        layout, batch_size = read_layout(), self.config.batch_size
        shard = layout.shard if layout and layout.me in layout.trainers else (0, 1)
        role = Role(self.config.devices, shard, is_alone=layout is None)
        with self._setting_up(data, eval_data, role, keep_source=True) as training:
            program = training.program
            driver, planner = training.begin(program.new_runtime(None), plain_hooks=False)
            doubts = preflight.inspect(planner, batch_size, peek=True)
            evaluations = driver.runtime.find(EvalHook)
            with contextlib.closing(self._new_weights()) as trial:
                trial.use(program)
                trial.in_training = True
                session = trial.open("latest", or_initial=True).session
                driver.runtime.find(InitialValuesHook)[0].rehearse(session, self._directory)
                for evaluation in evaluations:
                    evaluation.rehearse(session)
                plan = foresee_plan(planner, session, self._directory, batch_size)
            doubts += dict.fromkeys(note for hook in evaluations for note in hook.notes)
            inexact = [f"A resume will not be exact: {text}" for text in training.input.inexact()]
            return Report(plan, [*program.notes, *doubts, *inexact])

    def train(self, data: Any = None, eval_data: Any = None) -> Result:
        """Train from the newest checkpoint, or from the start if there is none.

        With a cluster in `TF_CONFIG`, do this task's part, and return when the job is done.
        """
        train = functools.partial(self._train, data, eval_data)
        if not (layout := read_layout()):
            return train(Role(self.config.devices))
        from monitrain.trainer.tasks import run_task

        try:
            return run_task(layout, self, train, eval_data)
        finally:
            self._weights.use(None)  # Its steps need the cluster.

    def evaluate(
        self,
        data: Any = None,
        *,
        checkpoint: str | int = "latest",
        max_batches: int | None = None,
        averages: bool | None = None,
    ) -> dict[str, Any]:
        """The loss and metrics over all of `data`; for several sets, as "val/loss" and so on."""
        averages = self._averages(averages)
        with deterministic_ops(self.config.deterministic):
            inference = self._open_checkpoint(checkpoint, data)
            if not (sets := named_sets(data, inference.program.model.inputs)):
                return inference.evaluate(data, max_batches, averages)
            return {
                f"{name}/{metric}": value
                for name, each in sets.items()
                for metric, value in inference.evaluate(each, max_batches, averages).items()
            }

    def predict(
        self,
        data: Any = None,
        *,
        checkpoint: str | int = "latest",
        max_batches: int | None = None,
        averages: bool | None = None,
    ) -> dict[str, np.ndarray]:
        """The model's outputs for `data`, which needs only the inputs that they use."""
        with deterministic_ops(self.config.deterministic):
            inference, noise = self._open_checkpoint(checkpoint, data), self._weights.noise
            return inference.predict(data, max_batches, self._averages(averages), noise)

    def variables(self, *, checkpoint: str | int = "latest") -> dict[str, np.ndarray]:
        """Every saved variable's value, by name."""
        return self._open_checkpoint(checkpoint).variables()

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        checkpoint: str | int = "latest",
        averages: bool | None = None,
    ) -> str:
        """Write a SavedModel that computes the outputs in inference mode, and return its path."""
        if not self.is_chief:
            return os.fspath(path)
        return self._weights.open(checkpoint).export(path, self._averages(averages))

    def keras_model(self, *, checkpoint: str | int = "latest") -> Any:
        """An ordinary Keras model with the trained weights, for a model from `from_keras`."""
        from monitrain.model.keras import to_keras

        inference = self._open_checkpoint(checkpoint)
        return to_keras(inference.program.model, inference.variables())

    def close(self) -> None:
        """Free the session that evaluation keeps open. The Trainer can still be used."""
        if self._saved:
            self._saved[1].close()

    @property
    def _weights(self) -> SavedWeights:
        settings = [self.build, self.config, *self.params.values(), *self.hooks]
        if self._saved is None or list(map(id, self._saved[0])) != list(map(id, settings)):
            self.close()
            self._saved = settings, self._new_weights()
        return self._saved[1]

    def _new_weights(self) -> SavedWeights:
        return SavedWeights(
            *(self.build, dict(self.params), self.config, self._directory),
            *(list(self.hooks), self.session_config, self._drawn_seed),
        )

    def _open_checkpoint(self, which: str | int, data: Any = None) -> Inference:
        """Without a `run_dir`, evaluating untrained weights cannot be a typo in a path."""
        or_initial = which == "latest" and not self.config.run_dir
        return self._weights.open(which, data, or_initial=or_initial)

    def _averages(self, asked: bool | None) -> bool | None:
        return self.config.eval_averages if asked is None else asked

    @property
    def _directory(self) -> str:
        return os.fspath(self.config.run_dir or self._memory)

    def _train(self, data: Any, eval_data: Any, role: Role) -> Result:
        config, directory, weights = self.config, self._directory, self._weights
        home = files.absolute(directory)  # A hook may change the working directory.
        with self._setting_up(data, eval_data, role) as training:
            program, scaffold = training.program, Scaffold(training.program, config)
            for note in program.notes:
                logger.warning("%s", note)
            if role.is_chief:
                training.hooks += writing_hooks(
                    program,
                    training.input,
                    config,
                    directory,
                    scaffold,
                    self._specs,
                    training.hooks,
                )
            runtime = program.new_runtime(directory if config.run_dir and role.is_chief else None)
            state = runtime.state
            weights.use(program)
            weights.in_training = True
            try:
                path = training.run(runtime, scaffold, directory)
            finally:
                weights.close()
                weights.in_training = False
                weights.has_trained |= state.has_stepped
                if config.run_dir and runtime.resumed and not state.has_stepped:
                    weights.use(None)  # No step ran, so the weights came from an earlier process.
        if runtime.resumed and state.step and not state.has_stepped:
            logger.warning(
                "Training took no step, as the run had ended at step %d (%s). To go on, raise "
                "last_step or epochs.",
                *(state.step, state.stop_reason),
            )
        metrics = final_metrics(runtime.metrics, self._evaluations)
        result = Result(state.step, str(state.stop_reason), metrics, runtime.metrics.history, path)
        if config.run_dir and role.is_chief:
            record.write_result(home, result)
        return result

    @contextlib.contextmanager
    def _setting_up(
        self, data: Any, eval_data: Any, role: Role, *, keep_source: bool = False
    ) -> Iterator[Training]:
        """Open the data and build the model afresh, with the hooks that write nothing."""
        config, weights = self.config, self._weights
        weights.close()
        seed = role.agree_on_seed(weights.seed())
        with contextlib.ExitStack() as stack:
            stack.enter_context(deterministic_ops(config.deterministic))
            source = self._open(data, seed, role)
            if keep_source and isinstance(data, Iterator):
                self._peeked = (data, source)  # Its first batch cannot be read a second time.
            else:
                stack.callback(source.close)
            facts = Facts(source)
            built = role.build(functools.partial(weights.builder, facts, seed), source.fed)
            self._specs = facts.known("specs") or {}
            listed = [*built.model.hooks, *self.hooks]
            given = list(upgraded(listed))
            stops = config.last_step is not None or any(isinstance(h, _STOP) for h in given)
            if config.epochs is None and stops and source.can_repeat:
                source.set_epochs(None)
            program = Program(
                built.model, built.params, seed, source.fed, not all(map(is_known, given))
            )
            role.extend(program)
            stack.enter_context(editing(program.graph))
            inputs = TrainingInput(program, source, config)
            self._evaluations = self._evaluation_hooks(program, eval_data, role)
            for hook in self._evaluations:
                stack.callback(hook.release_data)
            hooks = step_hooks(program, inputs, config, given, self._evaluations)
            for hook in hooks:
                if isinstance(hook, EvalHook):
                    hook.session_config = self.session_config
            rules = [*self.feed_rules, *rules_of(listed)]
            yield Training(program, inputs, hooks, role, config, self.session_config, rules)

    def _evaluation_hooks(self, program: Program, data: Any, role: Role) -> list[EvalHook]:
        config = self.config
        data = self._kept_batches.rereadable(data, config.eval_max_batches, program.model.inputs)
        hooks = evaluation_hooks(program, config, data)
        if config.eval_every_steps and not hooks and role.is_chief:
            logger.warning("eval_every_steps has no effect, as there is no eval_data.")
        return hooks

    def _open(self, data: Any, seed: int, role: Role) -> Source:
        peeked, self._peeked = self._peeked, None
        if peeked and peeked[0] is data:
            return peeked[1]
        config = self.config
        return open_source(
            data,
            batch_size=config.batch_size,
            shuffle=config.shuffle,
            seed=seed,
            epochs=1 if config.epochs is None and not isinstance(data, Iterator) else config.epochs,
            shard=role.shard,
            session_config=self.session_config,
        )


def _forget(directory: str) -> None:
    if tf.io.gfile.isdir(directory):
        tf.io.gfile.rmtree(directory)
