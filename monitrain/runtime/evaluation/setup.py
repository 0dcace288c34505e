"""What an evaluation or a prediction needs to know besides its data."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain.errors import UsageError
from monitrain.feeds import FeedChecker
from monitrain.graph import is_optimizer_update, state_read, upstream
from monitrain.runtime.entry import DeclaringHook, feeds_at
from monitrain.runtime.shared import Runtime

Feeds = Mapping[Any, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Setup:
    """One evaluation's or prediction's settings.

    Attributes:
        data_name: What messages call its data.
        owner: What messages call it.
        constants: Fed to every batch, by tensor or by the name of an input.
        carry: As a hook's `eval_carry`.
        averages: Whether to use the variables' moving averages in their place.
        during_training: Whether training goes on in the same session.
    """

    runtime: Runtime
    graph: tf.Graph
    data_name: str
    owner: str
    batch_size: int
    constants: Feeds = dataclasses.field(default_factory=dict)
    carry: Feeds | None = None
    averages: bool = False
    during_training: bool = False

    @functools.cached_property
    def checker(self) -> FeedChecker:
        return FeedChecker(self.graph, can_skip_hooks=False)

    @property
    def inputs(self) -> Mapping[str, Any]:
        return self.runtime.model.inputs if self.runtime.model else {}

    def feeds(self, batch: int) -> dict[Any, Any]:
        """What the nth batch is fed besides the data."""
        constants = {self.inputs.get(key, key): value for key, value in self.constants.items()}
        return eval_feeds(self.runtime, batch) | constants

    @functools.cached_property
    def carried(self) -> dict[tf.Tensor, tf.Tensor]:
        """Each tensor that is fed the value which another had for the batch before."""
        declared = (getattr(hook, "eval_carry", None) for hook in self.runtime.hooks.values())
        pairs: dict[tf.Tensor, tf.Tensor] = {}
        for carry in filter(None, [*declared, self.carry]):
            if not isinstance(carry, Mapping):
                raise UsageError(f"Give the state to carry as {{initial: final}}, not {carry!r}.")
            for both in carry.items():
                initial, final = (self._tensors(state) for state in both)
                if len(initial) != len(final):
                    raise UsageError(
                        f"The state to carry starts as {len(initial)} tensors and ends as "
                        f"{len(final)}. Give both the same structure."
                    )
                pairs.update(zip(initial, final, strict=True))
        return pairs

    @functools.cached_property
    def training_state(self) -> set[tf.Operation]:
        """The variables, tables, iterators and queues that the graph's train ops use."""
        model = self.runtime.model
        declared = [model.runs if model else (), self.graph.get_collection(v1.GraphKeys.TRAIN_OP)]
        updates = (op for op in self.graph.get_operations() if is_optimizer_update(op.type))
        return state_read(upstream([*self.checker.flatten(declared), *updates]))

    def _tensors(self, state: Any) -> list[tf.Tensor]:
        keys = (self.inputs.get(key, key) for key in tf.nest.flatten(state))
        return [tensor for key in keys for tensor in self.checker.resolve(key)]


def eval_feeds(runtime: Runtime, batch: int) -> dict[Any, Any]:
    """What the run feeds any evaluation or prediction, besides its data."""
    feeds = dict(runtime.eval_noise(batch))
    if runtime.model and runtime.model.training is not None:
        feeds[runtime.model.training] = False
    for hook in runtime.find(DeclaringHook):
        if hook.eval_feeds:
            feeds |= feeds_at(hook.eval_feeds, runtime.state.step)
    return feeds
