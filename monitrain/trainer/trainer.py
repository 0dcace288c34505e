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

from monitrain._tf.determinism import deterministic_ops
from monitrain._tf.graph import editing
from monitrain.cluster import read_layout
from monitrain.cluster.roles import Role
from monitrain.config import Config
from monitrain.data import Source, kept, open_source
from monitrain.errors import UsageError
from monitrain.hooks import EvalHook
from monitrain.hooks.validator import rules_of
from monitrain.model import Model
from monitrain.result import Result
from monitrain.runtime.entry import is_known
from monitrain.session.upgrade import upgraded
from monitrain.trainer import preflight, record
from monitrain.trainer.assembly import step_hooks, writing_hooks
from monitrain.trainer.building import Builder, Facts
from monitrain.trainer.checking import Report, foresee_plan
from monitrain.trainer.inference import Inference
from monitrain.trainer.input import TrainingInput
from monitrain.trainer.program import Program
from monitrain.trainer.scaffolding import Scaffold
from monitrain.trainer.trained import Trained
from monitrain.trainer.training import Training

logger = logging.getLogger("monitrain")

_STOP = v1.train.StopAtStepHook


class Trainer:
    """Trains one model. Between calls the weights live in its checkpoints, in memory if need be.

    Data is a mapping of arrays, an iterable of batches, a function that returns one, a
    `tf.data.Dataset`, or None where the graph reads its own input. `checkpoint` is "latest",
    "best" or a step.

    Args:
        build: A function that builds a `Model` in the default graph, or a `Model` already built.
        config: How to train.
        params: Arguments for `build`.
        hooks: Run beside the model's own.
        feed_rules: Functions from a step's feeds to a complaint or None.
        session_config: For every session made.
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
        self._kept: tuple[list[Any], Trained] | None = None
        self._drawn_seed = secrets.randbits(31)
        self._peeked: tuple[Any, Source] | None = None
        self._listed: tuple[Any, list[Any]] = (None, [])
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
            with contextlib.closing(self._new_trained(program)) as trial:
                session = trial.weights("latest", or_initial=True).session
                for evaluation in driver.runtime.find(EvalHook):
                    evaluation.rehearse(session)
                plan = foresee_plan(planner, session, self._directory, batch_size)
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
            self._trained.program = None  # Its steps need the cluster.

    def evaluate(
        self, data: Any = None, *, checkpoint: str | int = "latest", max_batches: int | None = None
    ) -> dict[str, Any]:
        """The loss and metrics over all of `data`."""
        with deterministic_ops(self.config.deterministic):
            return self._weights(checkpoint, data).evaluate(data, max_batches)

    def predict(
        self, data: Any = None, *, checkpoint: str | int = "latest", max_batches: int | None = None
    ) -> dict[str, np.ndarray]:
        """The model's outputs for `data`, which needs only the inputs that they use."""
        with deterministic_ops(self.config.deterministic):
            return self._weights(checkpoint, data).predict(data, max_batches)

    def variables(self, *, checkpoint: str | int = "latest") -> dict[str, np.ndarray]:
        """Every saved variable's value, by name."""
        return self._weights(checkpoint).variables()

    def export(self, path: str | os.PathLike[str], *, checkpoint: str | int = "latest") -> str:
        """Write a SavedModel that computes the outputs in inference mode, and return its path."""
        from monitrain.trainer.export import export_model

        if not self.is_chief:
            return os.fspath(path)
        inference = self._trained.weights(checkpoint)
        program = inference.program
        feeds = {key: value for key, value in inference.feeds().items() if key is not program.key}
        return export_model(program.model, inference.session, path, feeds)

    def keras_model(self, *, checkpoint: str | int = "latest") -> Any:
        """An ordinary Keras model with the trained weights, for a model from `from_keras`."""
        from monitrain.model.keras import to_keras

        inference = self._weights(checkpoint)
        return to_keras(inference.program.model, inference.variables())

    def close(self) -> None:
        """Free the session that evaluation keeps open. The Trainer can still be used."""
        if self._kept:
            self._kept[1].close()

    @property
    def _trained(self) -> Trained:
        settings = [self.build, self.config, *self.params.values(), *self.hooks]
        if self._kept is None or list(map(id, self._kept[0])) != list(map(id, settings)):
            self.close()
            self._kept = settings, self._new_trained(None)
        return self._kept[1]

    def _new_trained(self, program: Program | None) -> Trained:
        make = Builder(self.build, self.params, self.config)
        seed = functools.partial(_seed, self.config, self._drawn_seed)
        hooks, session_config = list(self.hooks), self.session_config
        return Trained(self.config, self._directory, hooks, session_config, make, seed, program)

    def _weights(self, which: str | int, data: Any = None) -> Inference:
        """Without a `run_dir`, evaluating untrained weights cannot be a typo in a path."""
        or_initial = which == "latest" and not self.config.run_dir
        return self._trained.weights(which, data, or_initial=or_initial)

    @property
    def _directory(self) -> str:
        return os.fspath(self.config.run_dir or self._memory)

    def _train(self, data: Any, eval_data: Any, role: Role) -> Result:
        config, directory, trained = self.config, self._directory, self._trained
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
            state, trained.program, trained.in_training = runtime.state, program, True
            try:
                path = training.run(runtime, scaffold, directory)
            finally:
                trained.close()
                trained.in_training = False
                if config.run_dir and runtime.resumed and not state.has_stepped:
                    trained.program = None  # No step ran, so the weights are an earlier process's.
        if runtime.resumed and state.step and not state.has_stepped:
            logger.warning(
                "Training took no step, as the run had ended at step %d (%s). To go on, raise "
                "last_step or epochs.",
                *(state.step, state.stop_reason),
            )
        metrics = runtime.metrics.latest("eval/" if eval_data is not None else "train/")
        result = Result(state.step, str(state.stop_reason), metrics, runtime.metrics.history, path)
        if config.run_dir and role.is_chief:
            record.write_result(config.run_dir, result)
        return result

    @contextlib.contextmanager
    def _setting_up(
        self, data: Any, eval_data: Any, role: Role, *, keep_source: bool = False
    ) -> Iterator[Training]:
        """Open the data and build the model afresh, with the hooks that write nothing."""
        config, trained = self.config, self._trained
        trained.close()
        seed = role.agree_on_seed(trained.seed())
        if config.eval_every_steps and eval_data is None and role.is_chief:
            logger.warning("eval_every_steps has no effect, as there is no eval_data.")
        with contextlib.ExitStack() as stack:
            stack.enter_context(deterministic_ops(config.deterministic))
            source = self._open(data, seed, role)
            if keep_source and isinstance(data, Iterator):
                self._peeked = (data, source)  # Its first batch cannot be read a second time.
            else:
                stack.callback(source.close)
            facts = Facts(source)
            built = role.build(functools.partial(trained.make, facts, seed), source.fed)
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
            inputs, held_out = TrainingInput(program, source, config), self._rereadable(eval_data)
            hooks = step_hooks(program, inputs, config, given, held_out, stack)
            rules = [*self.feed_rules, *rules_of(listed)]
            yield Training(program, inputs, hooks, role, config, self.session_config, rules)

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

    def _rereadable(self, data: Any) -> Any:
        """An iterator's batches, kept so that `check` and then `train` can both have them."""
        if not isinstance(data, Iterator):
            return data
        if self._listed[0] is not data:
            self._listed = (data, kept(data))
        return self._listed[1]


def _seed(config: Config, drawn: int) -> int:
    return int(record.read(config).get("seed", drawn)) if config.seed is None else config.seed


def _forget(directory: str) -> None:
    if tf.io.gfile.isdir(directory):
        tf.io.gfile.rmtree(directory)
