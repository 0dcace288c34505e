"""Advances the global step for a program that does not, and never for one that does."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain.errors import UsageError
from monitrain.graph import name_and_line, upstream
from monitrain.hooks.base import BuiltinHook
from monitrain.runtime.entry import DefaultFeeds
from monitrain.runtime.global_step import GlobalStep, find_global_step
from monitrain.schedule import NEVER


class StepCounter:
    """Adds the ops that end a step to the default graph.

    Args:
        runs: The ops that each run of a step executes.
        last: What the last run fetches.
        hooked: Whether the user has hooks, whose own runs may turn out to advance the step.

    Attributes:
        new_step: Runs `last`, and gives the global step after it.
        adds_one: Whether each step is certain to add exactly 1 to the global step.
        complaint: Why the step would be counted wrongly, if it would.
        increment: The op that advances the step for a program that does not, or None.
    """

    def __init__(
        self, runs: Sequence[Collection[tf.Operation]], last: list[tf.Operation], hooked: bool
    ) -> None:
        graph = v1.get_default_graph()
        if (variable := find_global_step(graph)) is None:
            variable = v1.train.create_global_step()
        step = GlobalStep(graph)
        moves = [op for ops in runs for op in step.moved_by(ops)]
        counts = not moves and not step.moves_in_background
        self.complaint = step.double_counting([op for ops in runs for op in step.increments(ops)])
        self.adds_one = counts or step.fixed_advance(moves) == 1
        self.increment: tf.Operation | None = None
        beside = graph.colocate_with(variable.op)  # On a cluster, each hop costs a round trip.
        with tf.name_scope("monitrain_step"), beside:
            if counts:
                one = tf.constant(1, variable.dtype.base_dtype)
                amount = v1.placeholder_with_default(one, []) if hooked else one
                with tf.control_dependencies(last):
                    self.increment = variable.assign_add(amount, read_value=False)
            with tf.control_dependencies([self.increment] if counts else last):
                self.new_step = variable.read_value()


class HookCountsHook(BuiltinHook):
    """Stops the Trainer's counting if the first step shows that a hook advances the step.

    It is listed twice: first, to put the step right before other hooks see it, and last, to see
    what they have done.
    """

    state_key = "HookCountsHook"

    def __init__(self, increment: tf.Operation) -> None:
        self._increment, self._amount = increment, increment.inputs[1]
        self._hooks_count: bool | None = None  # Not known until a step has run.

    def begin(self) -> None:
        step = self._step = GlobalStep(self._increment.graph)
        others = (op for op in step.movers if not op.name.startswith("monitrain_step"))
        self._rivals = [op for op in others if _advances(op, step)]
        self.every_steps = None if self._rivals else NEVER
        self._take_back = (
            step.variable.assign_sub(1, name="monitrain_step") if self._rivals else None
        )

    def before_run(self, run_context: Any) -> Any:
        self._before = self.run.step
        if not self._hooks_count and self._read() > self._before:
            self._hand_over()
        feeds = DefaultFeeds({self._amount: np.zeros((), self._amount.dtype.as_numpy_dtype)})
        return v1.train.SessionRunArgs(None, feeds) if self._hooks_count else None

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if not self._hooks_count and self._read() > self._before + 1:
            self._hand_over()
            self.run.session.run(self._take_back)
            self.runtime.state.set_step(self._read())
        if self._hooks_count is None:
            self.runtime.defer(self._settle)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._hooks_count is None else {"hooks_count": self._hooks_count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._hooks_count = None if state["hooks_count"] else False

    def _settle(self) -> None:
        self._hooks_count = bool(self._hooks_count)

    def _read(self) -> int:
        return int(self.run.session.run(self._step.tensor))

    def _hand_over(self) -> None:
        if self._hooks_count is not None:
            self.runtime.state.mark_partial_update()
            raise UsageError(
                f"A hook advanced the global step, with {name_and_line(self._rivals[0])}, after "
                "the Trainer had begun to count steps for a train op that does not. Advance the "
                "step in the train op, or from the first step on."
            )
        self._hooks_count = True


def _advances(op: tf.Operation, step: GlobalStep) -> bool:
    """False for an op that only sets the step to some value, as a hook may do at any time."""
    sets = op.type in ("Assign", "AssignVariableOp")
    return not sets or step.variable.op in upstream([op.inputs[1]])
