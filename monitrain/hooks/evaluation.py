"""Evaluation during training, in the live session."""

import contextlib
import itertools
import numbers
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain.compiler.runner import Runner
from monitrain.data import Source, kept, open_source
from monitrain.errors import UsageError
from monitrain.feeds import FeedChecker
from monitrain.graph import upstream
from monitrain.hooks.base import BuiltinHook, Hook
from monitrain.measures import measures
from monitrain.runtime.entry import feeds_at
from monitrain.runtime.evaluator import Evaluator, Feeds, batches_of, require_an_end
from monitrain.runtime.shared import Runtime
from monitrain.schedule import NEVER


class EvalHook(BuiltinHook):
    """Evaluates on schedule and at the end. Training goes on exactly as it would without it.

    Args:
        metrics: By name, each a batch mean or a `(value, update_op)` pair. Under a Trainer the
            default is the model's loss and metrics.
        data: As for the Trainer, keyed by tensor (or, under a Trainer, by input name). In a
            mapping of arrays, a single number is fed to every batch.
        training: A boolean tensor to feed False.
        feed_dict: More values for every batch.
        name: Results are logged as "<name>/<metric>".
        max_batches: Use only this many batches, for data that never ends.

    Attributes:
        history: `(step, {metric: value})` for each evaluation.
    """

    state_key = "EvalHook"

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
    ) -> None:
        steps = NEVER if every_steps is None else every_steps
        super().__init__(every_steps=steps, every_secs=every_secs)
        if data is None:
            raise UsageError(
                f"{type(self).__name__} needs data=, such as {{x: images, y: labels}}."
            )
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
        self.name = name
        self._results: dict[int, dict[str, Any]] = {}

    @property
    def history(self) -> list[tuple[int, Any]]:
        return list(self._results.items())

    def begin(self) -> None:
        model = self.run.model
        metrics = self._metrics or (measures(model.loss, model.metrics) if model else {})
        self.logged_names = [f"{self.name}/{metric}" for metric in metrics]
        self._results = {}
        self._evaluated: int | None = None
        self._owed = False  # A signal cut this step's evaluation short; a resume starts with it.
        self._checker = FeedChecker(v1.get_default_graph(), can_skip_hooks=False)
        self._inputs = model.inputs if model else None
        self._needed = self._checker.flatten(list(metrics.values()))
        with self._open() as source:
            require_an_end(source, self._max_batches)
            self._samples = samples(source, self._inputs, self._batch_size)
        if not self._samples:
            raise UsageError("The evaluation data is empty.")
        owner = "the evaluation" if self._metrics is None else type(self).__name__
        fed = [*self._samples[0], *self._extra(0)]
        self._evaluator = Evaluator(metrics, fed, self._checker, owner)
        if self._evaluator.readers:
            raise UsageError(
                f"{owner.capitalize()} would use up training batches through "
                f"{self._evaluator.readers[0].name}. Feed that op's outputs from the data."
            )

    def problems(self) -> Exception | None:
        """What would make an evaluation fail."""
        found = (self._evaluator.problems(batch, self._extra(0)) for batch in self._samples)
        return next(filter(None, found), None)

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
        self._runner = Runner(session)
        if problem := self.problems():
            raise problem
        if self._owed:
            self.runtime.defer(self._evaluate)
        elif not self.runtime.user_loop:  # The user's own loop may still have tables to fill.
            self.runtime.defer(lambda: self.rehearse(session))

    def rehearse(self, session: v1.Session) -> None:
        """Evaluate a batch or two, to fail now if it ever would."""
        self._evaluator.evaluate(session, Runner(session), self._samples, self._extra)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._evaluate()

    def end(self, session: v1.Session) -> None:
        if self.has_work_left:
            self._evaluate()

    @property
    def has_work_left(self) -> bool:
        """Whether `end` would evaluate."""
        return self._evaluated != self.run.step

    def state_dict(self) -> dict[str, Any]:
        return {"history": [list(entry) for entry in self._results.items()], "owed": self._owed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._results, self._evaluated = dict(state["history"]), None
        self._owed = state["owed"]

    def release_data(self) -> None:
        """For a hook that will not run again, and may wait long for the garbage collector."""
        self._data = None

    def _evaluate(self) -> None:
        run = self.run
        try:
            with self._open() as source:
                batches = batches_of(source, self._inputs, self._max_batches)
                batches = _until_signal(batches, self.runtime)
                found = self._evaluator.evaluate(run.session, self._runner, batches, self._extra)
        except _Signalled:
            self._owed = True
            self.runtime.state.note_change()
            return
        self._results[run.step], self._evaluated, self._owed = found, run.step, False
        run.log({f"{self.name}/{metric}": value for metric, value in found.items()})

    @contextlib.contextmanager
    def _open(self) -> Iterator[Source]:
        source = open_source(self._data, batch_size=self._batch_size, role="evaluation data")
        with contextlib.closing(source):
            if self._inputs is not None and self._keyed_by_name(source):
                source.bind(list(self._inputs), required=self._required())
            else:
                self._inputs = None
            yield source

    def _keyed_by_name(self, source: Source) -> bool:
        keys = source.arrays or ()
        return all(isinstance(key, str) and ":" not in key for key in keys)

    def _required(self) -> list[str]:
        return required_inputs(self._inputs or {}, self._needed, self._extra(0), self._checker)

    def _extra(self, batch: int) -> Feeds:
        named = self.run.model.inputs if self.run.model else {}
        constants = {named.get(key, key): value for key, value in self._constants.items()}
        return eval_feeds(self.runtime, batch) | constants


class AccuracyHook(EvalHook):
    """An `EvalHook` for a classifier's accuracy. `history` holds `(step, accuracy)`.

    Args:
        labels: Class numbers, or one-hot rows.
        logits: A score for each class, or a single logit for two classes.
        **options: As for `EvalHook`.
    """

    state_key = "AccuracyHook"

    def __init__(self, labels: tf.Tensor, logits: tf.Tensor, data: Any, **options: Any) -> None:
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


def eval_feeds(runtime: Runtime, batch: int) -> dict[Any, Any]:
    """What the run feeds any evaluation or prediction, besides its data."""
    feeds = dict(runtime.eval_noise(batch))
    if runtime.model and runtime.model.training is not None:
        feeds[runtime.model.training] = False
    for hook in runtime.find(Hook):
        feeds |= feeds_at(hook.eval_feeds, runtime.state.step)
    return feeds


def required_inputs(
    inputs: Mapping[str, Any], fetches: Iterable[Any], fed: Collection[Any], checker: FeedChecker
) -> list[str]:
    """The inputs that `fetches` need and that nothing but the data can provide."""
    parts = {name: checker.resolve(key) for name, key in inputs.items()}
    given = {tensor for key in fed for tensor in checker.resolve(key)}
    ops = upstream(fetches, given)
    return [
        name
        for name, tensors in parts.items()
        if any(tensor.op.type == "Placeholder" and tensor.op in ops for tensor in tensors)
    ]


def samples(source: Source, inputs: Feeds | None, batch_size: int) -> list[Feeds]:
    """Batches worth trying before a long run: the first, and for arrays the uneven last."""
    batches = list(source.peek(1))
    if batches and source.arrays:
        length = len(next(iter(source.arrays.values())))
        if length > batch_size and (rest := length % batch_size):
            batches.append({key: value[:rest] for key, value in batches[0].items()})
    return [b if inputs is None else {inputs[k]: v for k, v in b.items()} for b in batches]
