"""`Model`: which tensors of a graph are its inputs, its train op and its results."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf


class InOrder(tuple[Any, ...]):
    """Train ops that run one after another, each on its own batch, as one step.

    `InOrder([critic_op] * 5 + [generator_op])`. A plain list runs together on one batch.
    """


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """A graph's parts by role. Only `inputs` and `train_op` are required.

    Attributes:
        inputs: The tensors that data feeds, under the names that the data uses.
        train_op: What one step runs: an op, a list of ops, or `InOrder`.
        loss: A scalar, watched for NaN and Inf at every step and reported as "loss".
        metrics: Each is a mean over the batch, or a `(value, update_op)` pair.
        outputs: What `predict` and `export` return.
        training: A boolean that is fed True for training and False otherwise.
        hooks: Hooks that belong to this graph.
    """

    inputs: Mapping[str, Any]
    train_op: Any
    loss: tf.Tensor | None = None
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    outputs: Mapping[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    training: tf.Tensor | None = None
    hooks: Sequence[Any] = ()

    @property
    def runs(self) -> tuple[Any, ...]:
        """What each run of one step fetches."""
        return tuple(self.train_op) if isinstance(self.train_op, InOrder) else (self.train_op,)

    @property
    def graph(self) -> tf.Graph:
        return tf.nest.flatten(self.runs)[0].graph
