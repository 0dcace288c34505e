"""`Model.from_keras`: a Keras model as two towers, one that trains and one that infers."""

import dataclasses
import functools
import inspect
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.model import as_in_tf_function, eager_is_disabled, eager_mode, keras_loss
from monitrain.errors import UsageError
from monitrain.model import keras_io, keras_parts
from monitrain.model.isolation import isolated, isolated_once
from monitrain.model.layers import after, named_as_in_keras, require_keras_3, settle_weights
from monitrain.model.model import Model
from monitrain.model.ordering import program_order
from monitrain.model.parameters import bind, call, parameters

_OWN_FACTS = ("input_shape", "specs")


@dataclasses.dataclass(frozen=True, eq=False)
class KerasBuild:
    """The build function that `Model.from_keras` returns."""

    make_model: Callable[..., Any]
    loss: Any
    optimizer: Any
    metrics: Any
    hooks: Sequence[Any]

    def __post_init__(self) -> None:
        if hasattr(type(self.make_model), "weights"):
            raise UsageError(
                "from_keras takes a function that makes the model, not the model, because its "
                "variables must be created in the Trainer's graph. Pass make_model, not "
                "make_model()."
            )

    @property
    def __name__(self) -> str:
        return getattr(self.make_model, "__name__", "make_model")

    @property
    def __signature__(self) -> inspect.Signature:
        keyword = inspect.Parameter.KEYWORD_ONLY
        named = {name: p.replace(kind=keyword) for name, p in parameters(self.make_model).items()}
        for fact in _OWN_FACTS:
            named.setdefault(fact, inspect.Parameter(fact, keyword, default=None))
        given = inspect.signature(self.make_model).parameters.values()
        return inspect.Signature([*named.values(), *(p for p in given if p.kind is p.VAR_KEYWORD)])

    def within(self, params: Mapping[str, Any], facts: Mapping[str, Any]) -> Model:
        """Build on behalf of a build function that was called with `params` and returned this."""
        told = {name: params[name] for name in ("input_shape", "num_classes") if name in params}
        return self(**bind(self, {}, {**facts, **told}))

    def __call__(self, **params: Any) -> Model:
        if tf.executing_eagerly():
            raise UsageError(
                "What from_keras returns builds a graph. Give it to a Trainer without calling it, "
                "or call it under `with tf.Graph().as_default():`."
            )
        values = bind(self, params, {})
        unasked = set(_OWN_FACTS) - set(parameters(self.make_model))
        own = {name: value for name, value in values.items() if name not in unasked}
        make = functools.partial(call, self.make_model, own)
        seed = tf.compat.v1.get_default_graph().seed
        with (
            isolated_once(random.getrandbits(63) if seed is None else seed),
            named_as_in_keras(),
            as_in_tf_function(),
        ):
            return self._build(make, values["input_shape"], values["specs"] or {})

    def _build(self, make: Callable[[], Any], input_shape: Any, specs: Mapping[str, Any]) -> Model:
        network = make()
        _require_supported(network)
        inputs, x = keras_io.features(network, input_shape, specs, self.loss)
        with tf.name_scope("inference"):
            with program_order() as writes:
                predicted = network(x, training=False)
            predicted = after(writes, predicted)
        settle_weights(network)
        outputs = keras_io.outputs(network, predicted)
        optimizer = keras_parts.compile_with(network, self.loss, self.optimizer, self.metrics)
        with tf.name_scope("evaluation"):
            targets, y = keras_io.targets(self.loss, outputs, predicted, specs, taken=inputs)
            loss = keras_loss(network, x, y, predicted, training=False)
            metrics = keras_parts.streaming_metrics(network, y, predicted)
        with tf.name_scope("training"):
            with program_order() as writes:
                trained = network(x, training=True)
                train_loss = keras_loss(network, x, y, trained, training=True)
                keras_parts.minimize(optimizer, train_loss, network)
            train_metrics = keras_parts.batch_metrics(network, y, trained)
        step = tf.compat.v1.train.get_or_create_global_step()
        with tf.control_dependencies([*writes, train_loss]):
            train_op = tf.group(tf.compat.v1.assign_add(step, 1), name="train_op")
        names = [weight.value.op.name for weight in network.weights]
        x_spec = tf.nest.map_structure(tf.type_spec_from_value, x)
        return Model(
            inputs=inputs | targets,
            train_op=train_op,
            loss=loss,
            metrics=metrics,
            outputs=outputs,
            hooks=self.hooks,
            train_loss=train_loss,
            train_metrics=train_metrics,
            keras=functools.partial(_with_weights, make, x_spec, names),
        )


def to_keras(model: Model, variables: Mapping[str, np.ndarray]) -> Any:
    """A new, ordinary Keras model with the weights in `variables`, which are keyed by op name."""
    if model.keras is None:
        raise UsageError(
            "Only a model from mt.Model.from_keras can become a Keras model. "
            "For any other, variables() gives the weights and export() a SavedModel."
        )
    if eager_is_disabled():
        raise UsageError(
            "A Keras 3 model cannot predict or be saved in this process, which has turned eager "
            "mode off. Use predict(), variables() or export(), or open the run directory in a "
            "process that does not call disable_v2_behavior() or disable_eager_execution()."
        )
    return model.keras(variables)


def _with_weights(
    make: Callable[[], Any], x_spec: Any, names: Sequence[str], variables: Mapping[str, np.ndarray]
) -> Any:
    missing = [name for name in names if name not in variables]
    if missing:
        raise UsageError(f"The Keras model needs values for {', '.join(missing)}.")
    with eager_mode(), isolated(0), as_in_tf_function():
        network = make()
        if len(network.weights) < len(names):
            # Tracing creates the weights, and needs no sizes for the unknown dimensions.
            tf.function(lambda x: network(x), autograph=False).get_concrete_function(x_spec)
        network.set_weights([variables[name] for name in names])
    return network


def _require_supported(network: Any) -> None:
    require_keras_3(
        network,
        "from_keras",
        "Use TensorFlow 2.16 or later and `import keras`, or call the model in a build function.",
    )
    import keras

    if not isinstance(network, keras.Model):
        raise UsageError(
            f"from_keras needs a keras.Model, and got the layer {network.name!r}. "
            "Return keras.Sequential([layer])."
        )
    for method in ("train_step", "test_step"):
        if getattr(type(network), method) is not getattr(keras.Model, method):
            raise UsageError(
                f"{type(network).__name__} overrides {method}, which from_keras would not run. "
                "Override compute_loss instead, or write a build function with mt.call_layer."
            )
