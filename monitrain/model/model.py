"""`Model`: which tensors of a graph are its inputs, its train op and its results."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from monitrain.model.validation import flatten, validate

if TYPE_CHECKING:
    from monitrain.model.keras import KerasOrigin


class InOrder(tuple[Any, ...]):
    """Train ops that run one after another, each on its own batch, as one step.

    `InOrder([critic_op] * 5 + [generator_op])`. A plain list runs together on one batch.
    """


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Model:
    """A graph's parts by role. Only `inputs` and `train_op` are required.

    Attributes:
        inputs: The tensors that data feeds, under the names that the data uses. Nested lists
            and dicts become one name for each tensor: "state/0", "features/age".
        train_op: What one step runs: an op, a list of ops, or `InOrder`.
        loss: A scalar, watched for NaN and Inf at every step and reported as "loss".
        metrics: Each is a mean over the batch, or a `(value, update_op)` pair.
        outputs: What `predict` and `export` return.
        training: A boolean that is fed True for training and False otherwise.
        hooks: Hooks that belong to this graph.
        train_loss: For a graph with separate towers for training and inference, the training
            tower's loss. `loss`, `metrics` and `outputs` then belong to the inference tower.
        train_metrics: The training tower's metrics, in such a graph.
        keras: Set by `from_keras`: how to make the Keras model again.
    """

    # The defaults let a forgotten part get a message that says what to pass.
    inputs: Mapping[str, Any] = None  # type: ignore[assignment]
    train_op: Any = None
    loss: tf.Tensor | None = None
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    outputs: Mapping[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    training: tf.Tensor | None = None
    hooks: Sequence[Any] = ()
    train_loss: tf.Tensor | None = None
    train_metrics: Mapping[str, Any] | None = None
    keras: "KerasOrigin | None" = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, value in validate(self).items():
            object.__setattr__(self, name, value)

    @property
    def runs(self) -> tuple[Any, ...]:
        """What each run of one step fetches."""
        return tuple(self.train_op) if isinstance(self.train_op, InOrder) else (self.train_op,)

    @property
    def graph(self) -> tf.Graph:
        return flatten(self.runs)[0].graph

    @property
    def step_loss(self) -> tf.Tensor | None:
        """The loss to fetch beside the train op. Evaluation fetches `loss`."""
        return self.loss if self.train_loss is None else self.train_loss

    @property
    def step_metrics(self) -> Mapping[str, Any]:
        """The metrics to fetch beside the train op. Evaluation fetches `metrics`."""
        return self.metrics if self.train_metrics is None else self.train_metrics

    @staticmethod
    def from_keras(
        make_model: Callable[..., Any],
        *,
        loss: Any = None,
        optimizer: Any = None,
        metrics: Any = (),
        loss_weights: Any = None,
        hooks: Sequence[Any] = (),
    ) -> Callable[..., "Model"]:
        """Turn a function that makes a Keras model into a build function.

        Give the result to a `Trainer`, return it from a build function of your own, or call it
        in your own graph to get the `Model`. It takes the parameters of `make_model`.

        Args:
            make_model: Returns a new Sequential, functional or subclassed model.
            loss: As for `keras.Model.compile`.
            optimizer: A Keras optimiser or its name, or a `tf.compat.v1.train.Optimizer`.
                Leave out this and the other three if `make_model` compiles the model.
            metrics: As for `keras.Model.compile`.
            loss_weights: As for `keras.Model.compile`.
            hooks: Hooks that belong to this model.
        """
        from monitrain.model.keras import KerasBuild

        metrics = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics or None
        given = {
            "loss": loss,
            "optimizer": optimizer,
            "metrics": metrics,
            "loss_weights": loss_weights,
        }
        arguments = {name: value for name, value in given.items() if value is not None}
        return KerasBuild(make_model, arguments, hooks)
