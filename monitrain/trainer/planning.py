"""Which path a run's steps take, as far as its hooks, data and options decide."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.compiler import costs
from monitrain.compiler.plan import Plan, choose_plan
from monitrain.feeds import Prepared
from monitrain.graph import Signature, changes_state
from monitrain.hooks import Hook
from monitrain.trainer.program import Program
from monitrain.trainer.supply import Supply

Shapes = dict[tf.Tensor, tuple[int, ...]]


def obstacle(program: Program, supply: Supply, *, fast: bool, rules: bool) -> str | None:
    """Why steps must go one by one, whatever their ops."""
    inputs = program.model.inputs.values()
    reasons = {
        "The fast path is off.": not fast,
        "The graph reads its own input.": supply.source is None,
        "Feed rules see every batch.": rules,
        "The train op does not add exactly 1 to the step.": not program.unit_steps,
        "An input is sparse or ragged.": not all(isinstance(i, tf.Tensor) for i in inputs),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def plan_for(runs: Sequence[Prepared], shapes: Shapes, config: Any) -> Plan:
    plan = choose_plan([run.signature for run in runs], shapes, config=config)
    if plan.path == "xla" and len(runs) > 1:
        return Plan("loop", "Hooks fetch from the last of a step's runs, which XLA would hide.")
    return plan


def shapes_of(prepared: Prepared) -> Shapes:
    return dict(zip(prepared.signature.feeds, map(np.shape, prepared.values), strict=True))


def hooks_part(step: Signature, watched: Signature) -> Signature | None:
    """What hooks added to `step`, as a run of its own. None if it needs one of the updates."""
    apart = Signature(watched.feeds, tuple(set(watched.fetches) - set(step.fetches)))
    return None if any(op in step.ops and changes_state(op) for op in apart.ops) else apart


def asks_little(step: Prepared, watched: Prepared) -> bool:
    """Whether compiling still pays when every step is `watched` like this one."""
    apart, shapes = hooks_part(step.signature, watched.signature), shapes_of(step)
    if apart is None or len(apart.feeds) != len(shapes):
        return False
    return costs.work([apart], shapes) <= costs.work([step.signature], shapes) / 2


class Precedents(Hook):
    """What a run's first step decided about compiling. As that changes the rounding, the
    decisions are saved, and a resumed run keeps to them.
    """

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._watchers: dict[str, bool] = {}

    def usual_shapes(self, shapes: Shapes) -> Shapes:
        return {feed: self._shapes.setdefault(feed.name, shape) for feed, shape in shapes.items()}

    def allow(self, watchers: str, verdict: bool) -> bool:
        """Whether steps are compiled although these hooks see every one."""
        return self._watchers.setdefault(watchers, verdict)

    def state_dict(self) -> dict[str, Any]:
        shapes = {name: list(shape) for name, shape in self._shapes.items()}
        return {"batch_size": self._batch_size, "shapes": shapes, "watchers": self._watchers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._watchers = dict(state["watchers"])
        if state["batch_size"] == self._batch_size:
            self._shapes = {name: tuple(shape) for name, shape in state["shapes"].items()}
