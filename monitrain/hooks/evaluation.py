"""Evaluation during training, in the live session."""

import contextlib
import dataclasses
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain._tf.graph import config_of
from monitrain.data import kept
from monitrain.errors import UsageError
from monitrain.hooks.base import BuiltinHook
from monitrain.measures import measures
from monitrain.runtime.evaluation import (
    Batches,
    Evaluator,
    Feeds,
    Setup,
    open_batches,
)
from monitrain.runtime.metric_set import loggable
from monitrain.runtime.shared import Runtime
from monitrain.schedule import NEVER


class EvalHook(BuiltinHook):
    """Evaluates on schedule and at the end. Training goes on exactly as it would without it.

    Args:
        metrics: By name, each a batch mean or a `(value, update_op)` pair. Under a Trainer the
            default is the model's loss and metrics.
        data: As for the Trainer, keyed by tensor (or, under a Trainer, by input name). In a
            mapping of arrays, a single number is fed to every batch. Leave it out if the metrics
            read an iterator or a queue of their own.
        training: A boolean tensor to feed False.
        feed_dict: More values for every batch.
        name: Results are logged as "<name>/<metric>".
        max_batches: Use only this many batches, for data that never ends.
        averages: Use the variables' `ExponentialMovingAverage` shadows in their place.
        carry: `{initial_state: final_state}`: feed each batch the state that the last ended in.

    Attributes:
        history: `(step, {metric: value})` for each evaluation.
        notes: About the metrics whose values may depend on the batch size, once it has rehearsed.
        session_config: For the session that reads a `Dataset`; by default, the training session's.
    """

    state_key = "EvalHook"
    session_config: v1.ConfigProto | None = None

    def __init__(
        self,
        metrics: Mapping[str, Any] | None = None,
        data: Any = None,
        *,
        every_steps: int | None = None,
        every_secs: float | None = None,
        batch_size: int = 256,
        training: tf.Tensor | None = None,
        feed_dict: Feeds | None = None,
        name: str = "eval",
        max_batches: int | None = None,
        averages: bool = False,
        carry: Feeds | None = None,
    ) -> None:
        steps = NEVER if every_steps is None else every_steps
        super().__init__(every_steps=steps, every_secs=every_secs)
        self._constants = dict(feed_dict or {})
        if training is not None:
            self._constants[training] = False
        if isinstance(data, Mapping):
            self._constants |= {k: v for k, v in data.items() if _is_scalar(v)}
            data = {key: value for key, value in data.items() if not _is_scalar(value)}
        if isinstance(data, Iterator):  # It can be read only once, and each evaluation needs it.
            data = kept(itertools.islice(data, max_batches))
        self._metrics, self._data = metrics, data
        self._batch_size, self._max_batches = batch_size, max_batches
        self._averages, self._carry = averages, carry
        self.name = name
        self.notes: list[str] = []
        self._results: dict[int, dict[str, Any]] = {}

    @property
    def history(self) -> list[tuple[int, Any]]:
        return list(self._results.items())

    def begin(self) -> None:
        model = self.run.model
        metrics = self._metrics or (measures(model.loss, model.metrics) if model else {})
        self.logged_names = [f"{self.name}/{metric}" for metric in metrics]
        self._results = {}
        self._evaluated_step: int | None = None
        self._was_interrupted = False
        self._setup = Setup(
            self.runtime,
            v1.get_default_graph(),
            data_name="evaluation data" + ("" if self.name == "eval" else f" {self.name!r}"),
            owner="the evaluation" if self._metrics is None else type(self).__name__,
            batch_size=self._batch_size,
            constants=self._constants,
            carry=self._carry,
            averages=self._averages,
            during_training=True,
        )
        self._evaluator = Evaluator(metrics, self._setup)
        self._samples: Batches | None = None
        # Python code may ask the model for its batches, so it waits until the weights are ready.
        at_hand = isinstance(self._data, Mapping | list | tuple | None)
        if at_hand or (isinstance(self._data, tf.data.Dataset) and self.session_config):
            self._read_samples()

    def problems(self) -> Exception | None:
        """What would make an evaluation fail, as far as it shows before there is a session."""
        return self._evaluator.problems(self._samples) if self._samples else None

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
        if self.runtime.user_loop and not self._samples:
            self._read_samples()
        if problem := self.problems():
            raise problem
        if self._was_interrupted:  # A resume first repeats the evaluation that was cut short.
            self.runtime.defer(self._evaluate)
        elif not self.runtime.user_loop:  # The user's own loop may still have tables to fill.
            self.runtime.defer(lambda: self.rehearse(session))

    def rehearse(self, session: v1.Session) -> None:
        """Evaluate a batch or two, to fail now if it ever would."""
        samples = self._samples or self._read_samples()
        if problem := self.problems():
            raise problem
        graph_input = self._evaluator.runner(samples).input
        # What a trial took from input that cannot start again would be lost to the evaluation.
        if not graph_input.readers or graph_input.start(session, samples.limit):
            self._evaluator.evaluate(session, samples.trial(), warn=False)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._evaluate()

    def end(self, session: v1.Session) -> None:
        if self.has_work_left:
            self._evaluate()

    @property
    def has_work_left(self) -> bool:
        """Whether `end` would evaluate."""
        return self._evaluated_step != self.run.step

    def state_dict(self) -> dict[str, Any]:
        history = [list(entry) for entry in self._results.items()]
        return {"history": history, "owed": self._was_interrupted}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._results, self._evaluated_step = dict(state["history"]), None
        self._was_interrupted = state["owed"]

    def release_data(self) -> None:
        """For a hook that will not run again, and may wait long for the garbage collector."""
        self._data = self._samples = None

    def _open(self) -> contextlib.AbstractContextManager[Batches]:
        session = self.run.session
        config = self.session_config or (config_of(session) if session else None)
        fetches = self._evaluator.fetches
        return open_batches(self._data, fetches, self._setup, self._max_batches, config)

    def _read_samples(self) -> Batches:
        with self._open() as batches:
            self._samples = dataclasses.replace(batches, all=())
        if self._data is None and not self._evaluator.runner(batches).input.readers:
            raise UsageError(
                f"{type(self).__name__} needs data=, such as {{x: images, y: labels}}, as its "
                "metrics read no input inside the graph."
            )
        self.notes = self._evaluator.notes(batches)
        return self._samples

    def _evaluate(self) -> None:
        run = self.run
        try:
            with self._open() as batches:
                batches = dataclasses.replace(batches, all=_until_signal(batches.all, self.runtime))
                found = self._evaluator.evaluate(run.session, batches)
        except _Signalled:
            self._was_interrupted = True
            self.runtime.state.note_change()
            return
        self._results[run.step] = found
        self._evaluated_step, self._was_interrupted = run.step, False
        run.log(loggable(found, self.name, run.directory))


class EvalSetHook(EvalHook):
    """One of a Trainer's named evaluation sets. Adding one must not renumber the user's hooks."""

    state_key = "EvalSetHook"


class AccuracyHook(EvalHook):
    """An `EvalHook` for a classifier's accuracy. `history` holds `(step, accuracy)`.

    Args:
        labels: Class numbers, or one-hot rows.
        logits: A score for each class, or a single logit for two classes.
        **options: As for `EvalHook`.
    """

    state_key = "AccuracyHook"

    def __init__(
        self, labels: tf.Tensor, logits: tf.Tensor, data: Any = None, **options: Any
    ) -> None:
        super().__init__(None, data, **options)
        self._labels, self._logits = labels, logits

    @property
    def history(self) -> list[tuple[int, Any]]:
        return [(step, found["accuracy"]) for step, found in super().history]

    def begin(self) -> None:
        with tf.name_scope("accuracy_hook"):
            self._metrics = {"accuracy": _accuracy(self._labels, self._logits)}
        super().begin()


class _Signalled(Exception):
    pass


def _until_signal(batches: Iterable[Feeds], runtime: Runtime) -> Iterator[Feeds]:
    for batch in batches:
        if runtime.signalled():
            raise _Signalled
        yield batch


def _accuracy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    if logits.shape.rank == 1 or logits.shape[-1] == 1:
        if logits.op.type == "Sigmoid":
            logits = logits.op.inputs[0]
        guess, truth = logits > 0, tf.cast(labels, tf.float32) > 0.5
    else:
        guess = tf.argmax(logits, -1)
        one_hot = tf.size(labels) > tf.size(guess)
        rows = tf.reshape(tf.cast(labels, tf.float64), [tf.size(guess), -1])
        truth = tf.where(one_hot, tf.argmax(rows, -1), tf.cast(rows[:, 0], tf.int64))
    hits = tf.equal(tf.reshape(guess, [-1]), tf.reshape(truth, [-1]))
    return tf.reduce_mean(tf.cast(hits, tf.float64))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, numbers.Number | np.generic)
