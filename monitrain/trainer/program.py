"""A model with the few ops that the Trainer adds to its graph."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain._tf.graph import editing
from monitrain.compiler.randomness import key_random_ops
from monitrain.diagnostics.mistakes import find_mistakes
from monitrain.feeds import FeedChecker
from monitrain.graph import (
    draws,
    is_optimizer_update,
    is_random_type,
    name_and_line,
    op_of,
    reads_input,
    state_read,
    state_written,
    upstream,
)
from monitrain.measures import measures
from monitrain.model import Model
from monitrain.runtime.global_step import find_global_step
from monitrain.runtime.shared import Runtime
from monitrain.trainer.accumulation import GATHERING_RUNS
from monitrain.trainer.counting import StepCounter

_INITIAL_DRAW = -1  # Training counts its draws up from 0, and evaluation down from -2.


class Program:
    """What one step runs.

    Args:
        params: The values that the build function was given.
        fed: Whether data is fed, as opposed to read by the graph.
        hooked: Whether the user has hooks of their own, which may make runs of their own.

    Attributes:
        new_step: Fetched by the last run. It gives the global step after that run.
        reads_batch: For each run of a step, whether it takes a new batch.
        only_gathers: For each, whether it only adds up gradients, and so can be left out.
        observed: The run that fetches the loss and what hooks ask for.
        replica: Which of a cluster's workers this is. Each draws its own random numbers.
        key: The tensor that random ops are keyed on, or None.
        begun: Whether the run's hooks have had their `begin` in this graph.
        errors: Mistakes that must be mended before training.
        notes: What was mended, or deserves a look.
        inexact: What keeps a resume from being exact.
    """

    def __init__(
        self, model: Model, params: Mapping[str, Any], seed: int, fed: bool, hooked: bool = False
    ) -> None:
        self.model, self.params, self.seed = model, dict(params), seed
        self.graph, self.replica = model.graph, 0
        self.begun = False
        self.checker = checker = FeedChecker(self.graph, can_skip_hooks=False)
        self.flags = {} if model.training is None else {model.training: np.array(True)}
        inputs = [t for key in model.inputs.values() for t in checker.resolve(key)] if fed else []
        self.feeds = [*inputs, *(t for key in self.flags for t in checker.resolve(key))]
        with editing(self.graph), self.graph.name_scope(None):
            train_ops = checker.flatten(model.runs)
            findings = find_mistakes(train_ops, self.feeds, model.step_loss, hooked=hooked)
            trained = measures(model.step_loss, model.step_metrics)
            evaluated = measures(model.loss, model.metrics)
            wanted = [model.runs, findings.updates, trained, evaluated, dict(model.outputs)]
            keyed = key_random_ops([*checker.flatten(wanted), *self._unseeded_initialisers()])
            self._train_ops = self._with_updates(findings.updates)
            self._run_ops = [upstream(checker.flatten(run), self.feeds) for run in self._train_ops]
            last = list(map(op_of, checker.flatten(self._train_ops[-1])))
            self.counter = StepCounter(self._run_ops, last, hooked)
        self.key, self.new_step = keyed.key, self.counter.new_step
        self.errors = [*findings.errors, *filter(None, [self.counter.complaint])]
        self.notes = list(findings.notes)
        self.inexact = [*keyed.inexact, *(self._noise_of_other_updates() if hooked else ())]
        self.reads_batch = [_reads_batch(ops, inputs) for ops in self._run_ops]
        self.reads_batch[-1] |= not any(self.reads_batch)
        gathering = self.graph.get_collection(GATHERING_RUNS)
        self.only_gathers = [any(run is op for op in gathering) for run in model.runs]
        self.observed = self._choose_observed()

    @property
    def loss(self) -> tf.Tensor | None:
        loss = self.model.step_loss
        return None if loss is None else self.graph.as_graph_element(loss)

    @functools.cached_property
    def runs(self) -> list[tuple[Any, ...]]:
        """What each run of a step fetches."""
        runs = [*map(tuple, self._train_ops[:-1]), (self.new_step,)]
        runs[self.observed] += () if self.loss is None else (self.loss,)
        return runs

    @functools.cached_property
    def ops(self) -> Collection[tf.Operation]:
        return upstream(self.checker.flatten(self.runs), self.feeds)

    def draw(self, number: int) -> dict[tf.Tensor, np.ndarray]:
        """The feed that gives random ops their `number`th values."""
        return {} if self.key is None else {self.key: self.keys(number, 1)[0]}

    def keys(self, first: int, count: int) -> np.ndarray:
        """The values of `key` for `count` draws in a row."""
        rows = np.empty((count, 2), np.int64)
        rows[:, 0] = self.seed ^ (self.replica << 40) if first >= 0 else self.seed
        rows[:, 1] = range(first, first + count)
        return rows

    def initial_draw(self) -> dict[tf.Tensor, np.ndarray]:
        return self.draw(_INITIAL_DRAW)

    def append(self, make_ops: Callable[[], list[Any]]) -> None:
        """End each step with more ops. Call it before anything has looked at `runs`."""
        with (
            editing(self.graph),
            tf.control_dependencies([self.new_step]),
            tf.control_dependencies(make_ops()),
            self.graph.colocate_with(find_global_step(self.graph).op),
        ):
            self.new_step = tf.identity(self.new_step)

    def new_runtime(self, directory: str | None) -> Runtime:
        runtime = Runtime(model=self.model, directory=directory, user_loop=False)
        runtime.eval_noise = lambda batch: self.draw(_INITIAL_DRAW - 1 - batch)
        return runtime

    def _has_effects(
        self, fetches: Any, own: Collection[tf.Operation], training: Iterable[tf.Operation]
    ) -> bool:
        extra = (op for op in upstream(self.checker.flatten(fetches), self.feeds) if op not in own)
        return bool(state_written(extra) & state_read(training))

    def _choose_observed(self) -> int:
        """The last run in which computing the loss updates nothing more and reads no more input."""
        last, training = len(self._run_ops) - 1, [op for ops in self._run_ops for op in ops]
        watched = self.model.step_metrics if self.loss is None else self.loss
        runs = reversed(list(enumerate(self._run_ops))) if last else ()
        return next((i for i, ops in runs if not self._has_effects(watched, ops, training)), last)

    def _noise_of_other_updates(self) -> list[str]:
        """Only the step's own runs are fed the key, so a hook's runs draw numbers anew."""
        updates = (op for op in self.graph.get_operations() if is_optimizer_update(op.type))
        others = [op for op in updates if not any(op in ops for ops in self._run_ops)]
        noisy = next(filter(draws, upstream(others, self.feeds)), None)
        what = "draws random numbers that cannot be saved, if a hook runs an update that needs it"
        return [f"{name_and_line(noisy)} {what}."] if noisy else []

    def _unseeded_initialisers(self) -> list[tf.Operation]:
        """In a graph that the user built with no seed, keying these lets ours cover the weights."""
        if self.graph.seed is not None:
            return []
        ops = upstream(variable.initializer for variable in v1.global_variables())
        draws = (op for op in ops if is_random_type(op.type))
        unseeded = [op for op in draws if not (op.get_attr("seed") or op.get_attr("seed2"))]
        # An earlier Trainer may have keyed them already; then they lead to the key.
        return unseeded + [op for op in ops if op.type == "PlaceholderWithDefault"]

    def _with_updates(self, updates: list[tf.Operation]) -> list[Any]:
        """Put each forgotten update in the runs that already compute the most of what it needs."""
        runs = [list(self.checker.flatten(run)) for run in self.model.runs]
        if len(runs) == 1:
            return [runs[0] + updates]
        computed = [upstream(run, self.feeds).keys() for run in runs]
        for update in updates:
            shared = [len(ops & upstream([update], self.feeds).keys()) for ops in computed]
            for run, count in zip(runs, shared, strict=True):
                run += [update] if count == max(shared) else []
        return runs


def _reads_batch(ops: Collection[tf.Operation], inputs: list[tf.Tensor]) -> bool:
    is_fed = any(user in ops for tensor in inputs for user in tensor.consumers())
    return is_fed or (not inputs and any(map(reads_input, ops)))
