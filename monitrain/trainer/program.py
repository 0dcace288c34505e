"""A model with the few ops that the Trainer adds to its graph."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain._tf.graph import editing, is_stateful
from monitrain.compiler.randomness import key_random_ops
from monitrain.diagnostics.mistakes import find_mistakes
from monitrain.feeds import FeedChecker
from monitrain.graph import op_of, upstream
from monitrain.measures import measures
from monitrain.model import Model
from monitrain.runtime.step import GlobalStep, find_global_step
from monitrain.runtime.view import RunView

_INITIAL_DRAW = -1  # Training counts its draws up from 0, and evaluation down from -2.


class Program:
    """What one step runs.

    Args:
        params: The values that the build function was given.
        fed: Whether data is fed, as opposed to read by the graph.

    Attributes:
        runs: What each run of a step fetches. The last gives the new step, then the loss if any.
        replica: Which of a cluster's workers this is. Each draws its own random numbers.
        key: The tensor that random ops are keyed on, or None.
        unit_steps: Whether each step is certain to add exactly 1 to the global step.
        begun: Whether the run's hooks have had their `begin` in this graph.
        errors: Mistakes that must be mended before training.
        notes: What was mended, or deserves a look.
        inexact: What keeps a resume from being exact.
    """

    def __init__(self, model: Model, params: Mapping[str, Any], seed: int, fed: bool) -> None:
        self.model, self.params, self.seed = model, dict(params), seed
        self.graph, self.replica = model.graph, 0
        self.begun = False
        self.checker = checker = FeedChecker(self.graph, can_skip_hooks=False)
        self.flags = {} if model.training is None else {model.training: np.array(True)}
        keys = [*(model.inputs.values() if fed else ()), *self.flags]
        self.feeds = [tensor for key in keys for tensor in checker.resolve(key)]
        with editing(self.graph), self.graph.name_scope(None):
            findings = find_mistakes(checker.flatten(model.runs), self.feeds, model.step_loss)
            self.errors, self.notes = list(findings.errors), list(findings.notes)
            trained = measures(model.step_loss, model.step_metrics)
            evaluated = measures(model.loss, model.metrics)
            wanted = [model.runs, findings.updates, trained, evaluated, dict(model.outputs)]
            keyed = key_random_ops([*checker.flatten(wanted), *self._unseeded_initialisers()])
            self.key, self.inexact = keyed.key, keyed.inexact
            runs = self._with_updates(findings.updates)
            new_step = self._count_step(runs)
        loss = () if model.step_loss is None else (model.step_loss,)
        self.runs = [*runs[:-1], (new_step, *map(self.graph.as_graph_element, loss))]

    @functools.cached_property
    def ops(self) -> Collection[tf.Operation]:
        return upstream(self.checker.flatten(self.runs), self.feeds)

    def draw(self, number: int) -> dict[tf.Tensor, np.ndarray]:
        """The feed that gives random ops their `number`th values."""
        seed = self.seed ^ (self.replica << 40) if number >= 0 else self.seed
        return {} if self.key is None else {self.key: np.array([seed, number], np.int64)}

    def initial_draw(self) -> dict[tf.Tensor, np.ndarray]:
        return self.draw(_INITIAL_DRAW)

    def append(self, make_ops: Callable[[], list[Any]]) -> None:
        """End each step with more ops. Call it before anything has looked at `runs`."""
        step, *loss = self.runs[-1]
        with (
            editing(self.graph),
            tf.control_dependencies([step]),
            tf.control_dependencies(make_ops()),
            self.graph.colocate_with(find_global_step(self.graph).op),
        ):
            self.runs[-1] = (tf.identity(step), *loss)

    def view(self, directory: str | None) -> RunView:
        run = RunView(model=self.model, directory=directory)
        run.eval_noise = lambda batch: self.draw(_INITIAL_DRAW - 1 - batch)
        return run

    def _unseeded_initialisers(self) -> list[tf.Operation]:
        """In a graph that the user built with no seed, keying these lets ours cover the weights."""
        if self.graph.seed is not None:
            return []
        ops = upstream(variable.initializer for variable in v1.global_variables())
        draws = (op for op in ops if is_stateful(op) and "seed2" in op.node_def.attr)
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

    def _count_step(self, runs: list[Any]) -> tf.Tensor:
        """A tensor that runs the last run and gives the step after it, advanced once."""
        if (variable := find_global_step(self.graph)) is None:
            variable = v1.train.create_global_step()
        step = GlobalStep(self.graph)
        each_run = [upstream(self.checker.flatten(run), self.feeds) for run in runs]
        moves = [op for ops in each_run for op in step.moved_by(ops)]
        adds = [op for ops in each_run for op in step.increments(ops)]
        self.errors += filter(None, [step.double_counting(adds)])
        self.unit_steps = not moves or (moves == adds and _adds_one(adds[0]))
        last = list(map(op_of, self.checker.flatten(runs[-1])))
        beside = self.graph.colocate_with(variable.op)  # On a cluster, each hop costs a round trip.
        with tf.name_scope("monitrain_step"), tf.control_dependencies(last), beside:
            counted = [] if moves else [variable.assign_add(1, read_value=False)]
            with tf.control_dependencies(counted):
                return variable.read_value()


def _adds_one(op: tf.Operation) -> bool:
    amount = op.inputs[1].op
    return amount.type == "Const" and bool(tf.make_ndarray(amount.get_attr("value")) == 1)
