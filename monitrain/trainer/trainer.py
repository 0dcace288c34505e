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

from monitrain import checkpoints
from monitrain._tf.determinism import deterministic_ops
from monitrain._tf.graph import editing
from monitrain.cluster import read_layout
from monitrain.config import Config
from monitrain.data import Source, open_source
from monitrain.data.batches import is_mapping
from monitrain.errors import CheckpointError, UsageError
from monitrain.feeds import FeedChecker
from monitrain.hooks import EvalHook
from monitrain.hooks.core.group import HookGroup
from monitrain.hooks.validator import rules_of
from monitrain.model import Model
from monitrain.model.building import Built, build_model
from monitrain.session.upgrade import upgraded
from monitrain.trainer import preflight, record
from monitrain.trainer.assembly import step_hooks, writers
from monitrain.trainer.inference import Inference
from monitrain.trainer.program import Program
from monitrain.trainer.record import Result
from monitrain.trainer.role import Job, Role
from monitrain.trainer.supply import Supply

logger = logging.getLogger("monitrain")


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
        self.build = build
        self.config = config or Config()
        self.params = dict(params or {})
        self.hooks = list(hooks)
        self.feed_rules = list(feed_rules)
        self.session_config = v1.ConfigProto(allow_soft_placement=session_config is None)
        if self.config.devices > 1:
            self.session_config.device_count["CPU"] = self.config.devices
        self.session_config.MergeFrom(session_config or v1.ConfigProto())
        self._program: Program | None = None
        self._inference: Inference | None = None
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

    def check(self, data: Any = None, eval_data: Any = None) -> preflight.Report:
        """Raise one error for every problem that can be found without training. Writes nothing."""
        layout = read_layout()
        role = Role(layout.shard if layout and layout.me in layout.trainers else (0, 1))
        with self._setting_up(data, eval_data, role, keep_source=True) as (program, supply, hooks):
            group = HookGroup(hooks, program.view(None))
            group.begin(plain=False)
            rules = self._rules(program)
            checker = FeedChecker(program.graph, rules=rules)
            doubts = preflight.inspect(program, supply, group, checker, self.config)
            plan = preflight.foresee_plan(
                program, supply, group.members, self.config, bool(rules), self.session_config
            )
            inference = self._weights("latest", required=False)
            for evaluation in group.run.find(EvalHook):
                evaluation.after_create_session(inference.session, None)
            inexact = [f"A resume will not be exact: {reason}" for reason in supply.inexact()]
            return preflight.Report(plan, [*program.notes, *doubts, *inexact])

    def train(self, data: Any = None, eval_data: Any = None) -> Result:
        """Train from the newest checkpoint, or from the start if there is none.

        With a cluster in `TF_CONFIG`, play this task's role, and return when the job is done.
        """
        if layout := read_layout():
            from monitrain.trainer.roles import play

            try:
                return play(
                    layout, self, functools.partial(self._train, data, eval_data), eval_data
                )
            finally:
                self._program = None  # Its steps need the cluster.
        return self._train(data, eval_data, Role())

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
        inference = self._weights(checkpoint)
        program = self._built()
        feeds = {key: value for key, value in inference.feeds().items() if key is not program.key}
        return export_model(program.model, inference.session, path, feeds)

    def keras_model(self, *, checkpoint: str | int = "latest") -> Any:
        """An ordinary Keras model with the trained weights, for a model from `from_keras`."""
        from monitrain.model.keras import to_keras

        variables = self.variables(checkpoint=checkpoint)
        return to_keras(self._built().model, variables)

    def close(self) -> None:
        """Free the session that evaluation keeps open. The Trainer can still be used."""
        if self._inference:
            self._inference.close()

    @property
    def _directory(self) -> str:
        return os.fspath(self.config.run_dir or self._memory)

    def _train(self, data: Any, eval_data: Any, role: Role) -> Result:
        config, directory = self.config, self._directory
        with self._setting_up(data, eval_data, role) as (program, supply, hooks):
            for note in program.notes:
                logger.warning("%s", note)
            scaffold, specs = program.scaffold(config), self._facts.get("specs", {})
            if role.is_chief:
                hooks += writers(program, supply, config, directory, scaffold, specs, hooks)
            run = program.view(directory if config.run_dir and role.is_chief else None)
            rules = self._rules(program)
            role.train(
                Job(program, supply, hooks, run, scaffold, config, rules, directory),
                self.session_config,
            )
        metrics = run.metrics.latest("eval/" if eval_data is not None else "train/")
        result = Result(run.step, str(run.stop_reason), metrics, run.metrics.history)
        if config.run_dir and role.is_chief:
            record.write_result(config.run_dir, result)
        return result

    @contextlib.contextmanager
    def _setting_up(
        self, data: Any, eval_data: Any, role: Role, *, keep_source: bool = False
    ) -> Iterator[tuple[Program, Supply, list[Any]]]:
        """Open the data and build the model afresh, with the hooks that write nothing."""
        config = self.config
        self.close()
        seed = role.seed(self._seed(record.read(config)))
        with contextlib.ExitStack() as stack:
            stack.enter_context(deterministic_ops(config.deterministic))
            source = None if data is None else self._open(data, seed, role.shard)
            if source and keep_source and isinstance(data, Iterator):
                self._peeked = (data, source)  # Its first batch cannot be read a second time.
            elif source:
                stack.callback(source.close)
            self._facts = source.facts() if source else {}
            build = functools.partial(self._make, self._facts, seed)
            program = self._program = role.program(build, seed, data is not None, config)
            stack.enter_context(editing(program.graph))
            supply = Supply(program, source, config)
            held_out = self._rereadable(eval_data)
            yield program, supply, step_hooks(program, supply, config, self.hooks, held_out)

    def _open(self, data: Any, seed: int, shard: tuple[int, int]) -> Source:
        peeked, self._peeked = self._peeked, None
        if peeked and peeked[0] is data:
            return peeked[1]
        config, epochs = self.config, self.config.epochs
        stops = any(isinstance(hook, v1.train.StopAtStepHook) for hook in self.hooks)
        repeats = is_mapping(data) and (config.last_step is not None or stops)
        if epochs is None and not repeats and not isinstance(data, Iterator):
            epochs = 1
        size, shuffle = config.batch_size, config.shuffle
        return open_source(
            data, batch_size=size, shuffle=shuffle, seed=seed, epochs=epochs, shard=shard
        )

    def _rereadable(self, data: Any) -> Any:
        """An iterator's batches, kept so that `check` and then `train` can both have them."""
        if not isinstance(data, Iterator):
            return data
        if self._listed[0] is not data:
            self._listed = (data, list(data))
        return self._listed[1]

    def _seed(self, recorded: Mapping[str, Any]) -> int:
        seed = self.config.seed
        return int(recorded.get("seed", self._drawn_seed)) if seed is None else seed

    def _rules(self, program: Program) -> list[Callable[..., str | None]]:
        return [*self.feed_rules, *rules_of([*program.model.hooks, *self.hooks])]

    def _make(self, facts: Mapping[str, Any], seed: int) -> Built:
        build, freeze = self.build, tuple(self.config.freeze)
        if isinstance(build, Model):
            if self.params or freeze:
                raise UsageError("params and freeze need a build function, not a built Model.")
            return Built(build, {})
        if not callable(build):
            raise UsageError(f"Trainer takes a build function or an mt.Model, not {build!r}.")
        return build_model(build, self.params, seed=seed, facts=facts, freeze=freeze)

    def _built(self, data: Any = None) -> Program:
        """The model as it was trained, even by another process."""
        if self._program is None:
            recorded = record.read(self.config)
            facts = record.recorded_facts(recorded)
            if not recorded and data is not None and not isinstance(data, Iterator):
                with contextlib.closing(open_source(data, batch_size=1, role="data")) as source:
                    facts = {k: v() if callable(v) else v for k, v in source.facts().items()}
            built = self._make(facts, seed := self._seed(recorded))
            self._program = Program(built.model, built.params, seed, fed=True)
        return self._program

    def _weights(self, which: str | int, data: Any = None, required: bool = True) -> Inference:
        directory = self._directory
        saved = tf.io.gfile.isdir(directory) and checkpoints.list_checkpoints(directory)
        if not saved and required and (self.config.run_dir or which != "latest"):
            place = self.config.run_dir or "this Trainer"
            raise CheckpointError(
                f"There is no checkpoint in {place}. Train first, or check run_dir."
            )
        program = self._built(data)
        if self._inference is None or self._inference.closed:
            hooks = list(upgraded([*program.model.hooks, *self.hooks]))
            self._inference = Inference(program, hooks, self.config, self.session_config)
        if saved:
            self._inference.load(directory, which)
        else:
            self._inference.initialise()
        return self._inference


def _forget(directory: str) -> None:
    if tf.io.gfile.isdir(directory):
        tf.io.gfile.rmtree(directory)
