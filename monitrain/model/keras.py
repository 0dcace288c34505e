"""`Model.from_keras`: a Keras model as two towers, one that trains and one that infers."""

import dataclasses
import functools
import inspect
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.keras_copies import Recipe
from monitrain._tf.model import (
    as_in_tf_function,
    eager_is_disabled,
    eager_mode,
    keras_call,
    keras_loss,
)
from monitrain.errors import UsageError
from monitrain.graph import upstream, writers
from monitrain.model import keras_io, keras_parts
from monitrain.model.eager_errors import eager_errors_explained
from monitrain.model.isolation import isolated, isolated_unless_building
from monitrain.model.layers import computed_with, named_as_in_keras, require_keras_3
from monitrain.model.model import Model
from monitrain.model.ordering import program_order
from monitrain.model.parameters import bind, call, parameters
from monitrain.model.weights import settle_weights, start_from

_DATA_PARAMETERS = ("input_shape", "specs")
_NOT_CALLED = ("fit", "make_train_function", "train_step", "test_step", "predict_step")


@dataclasses.dataclass(frozen=True, eq=False)
class KerasBuild:
    """The build function that `Model.from_keras` returns.

    `compile_arguments` is empty if `make_model` compiles the model itself.
    """

    make_model: Callable[..., Any]
    compile_arguments: Mapping[str, Any]
    hooks: Sequence[Any]

    def __post_init__(self) -> None:
        if hasattr(type(self.make_model), "weights"):
            raise UsageError(
                "from_keras takes a function that makes the model, not the model, because its "
                "variables must be created in the Trainer's graph. Pass make_model, not "
                "make_model()."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.make_model, Recipe(self.compile_arguments), self.hooks)

    @property
    def __name__(self) -> str:
        return getattr(self.make_model, "__name__", "make_model")

    @property
    def __signature__(self) -> inspect.Signature:
        keyword = inspect.Parameter.KEYWORD_ONLY
        named = {name: p.replace(kind=keyword) for name, p in parameters(self.make_model).items()}
        for fact in _DATA_PARAMETERS:
            named.setdefault(fact, inspect.Parameter(fact, keyword, default=None))
        given = inspect.signature(self.make_model).parameters.values()
        return inspect.Signature([*named.values(), *(p for p in given if p.kind is p.VAR_KEYWORD)])

    def build_for_outer(self, params: Mapping[str, Any], facts: Mapping[str, Any]) -> Model:
        """Build on behalf of a build function that was called with `params` and returned this."""
        outer = {name: params[name] for name in ("input_shape", "num_classes") if name in params}
        return self(**bind(self, {}, {**facts, **outer}))

    def __call__(self, **params: Any) -> Model:
        if tf.executing_eagerly():
            raise UsageError(
                "What from_keras returns builds a graph. Give it to a Trainer without calling it, "
                "or call it under `with tf.Graph().as_default():`."
            )
        values = bind(self, params, {})
        not_taken = set(_DATA_PARAMETERS) - set(parameters(self.make_model))
        own = {name: value for name, value in values.items() if name not in not_taken}
        make = functools.partial(call, self.make_model, own)
        seed = tf.compat.v1.get_default_graph().seed
        with (
            isolated_unless_building(random.getrandbits(63) if seed is None else seed),
            named_as_in_keras(),
            as_in_tf_function(),
            eager_errors_explained(),
        ):
            return self._build(make, values["input_shape"], values["specs"] or {})

    def _build(self, make: Callable[[], Any], input_shape: Any, specs: Mapping[str, Any]) -> Model:
        network = make()
        _require_supported(network)
        for variable in (weight.value for weight in network.weights):
            start_from(variable, writers(variable))
        optimizer = keras_parts.compile_with(network, self.compile_arguments)
        inputs, x = keras_io.features(network, input_shape, specs)
        with tf.name_scope("inference"):
            with program_order() as inference_writes:
                predicted = keras_call(network, x, training=False)
            predicted = computed_with(
                keras_parts.without_metrics(network, inference_writes), predicted
            )
        settle_weights(network)
        outputs = keras_io.outputs(network, predicted)
        with tf.name_scope("evaluation"):
            targets, y = keras_io.targets(network, outputs, predicted, specs, taken=inputs)
            with program_order() as writes:
                loss = keras_loss(network, x, y, predicted, training=False)
            loss = computed_with(keras_parts.without_metrics(network, writes), loss)
            earlier = [*inference_writes, *writes]
            metrics = keras_parts.evaluation_metrics(network, x, y, predicted, earlier)
        with tf.name_scope("training"):
            with program_order() as writes:
                trained = keras_call(network, x, training=True)
                train_loss = keras_loss(network, x, y, trained, training=True)
                keras_parts.minimize(optimizer, train_loss, network)
            train_metrics = keras_parts.batch_metrics(network, x, y, trained)
        used = upstream([train_loss, loss, *tf.nest.flatten(metrics)])
        targets = {name: fed for name, fed in targets.items() if name in specs or fed.op in used}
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
            keras=KerasOrigin(make, x_spec, names, network.loss),
        )


def _unpickled(make_model: Any, compile_arguments: Recipe, hooks: Sequence[Any]) -> KerasBuild:
    with eager_mode():
        return KerasBuild(make_model, compile_arguments.make(), hooks)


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
    return model.keras.with_weights(variables)


@dataclasses.dataclass(frozen=True, eq=False)
class KerasOrigin:
    """The Keras model behind a `Model`. `names` are the op names of its weights, in order."""

    make: Callable[[], Any]
    x_spec: Any
    names: Sequence[str]
    loss: Any

    def with_weights(self, variables: Mapping[str, np.ndarray]) -> Any:
        missing = [name for name in self.names if name not in variables]
        if missing:
            raise UsageError(f"The Keras model needs values for {', '.join(missing)}.")
        with eager_mode(), isolated(0), as_in_tf_function():
            network = self.make()
            for training in (False, True):
                if len(network.weights) < len(self.names):
                    # Tracing creates the weights, and needs no sizes for the unknown dimensions.
                    forward = functools.partial(keras_call, network, training=training)
                    tf.function(forward, autograph=False).get_concrete_function(self.x_spec)
            network.set_weights([variables[name] for name in self.names])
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
    for method in _NOT_CALLED:
        if getattr(getattr(network, method), "__func__", None) is not getattr(keras.Model, method):
            raise UsageError(
                f"{type(network).__name__} overrides {method}, which from_keras would not run. "
                "Override compute_loss instead, or write a build function with mt.call_layer."
            )
