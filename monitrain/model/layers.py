"""`call_layer`: Keras layers in a graph that is built by hand."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from monitrain._tf.model import (
    as_in_tf_function,
    keras_layers,
    keras_notes,
    keras_owner,
    seed_generators,
    set_keras_notes,
)
from monitrain.errors import UsageError
from monitrain.graph import writers
from monitrain.model.eager_errors import eager_errors_explained
from monitrain.model.ordering import program_order
from monitrain.model.weights import settle_weights

_LOSSES = tf.compat.v1.GraphKeys.REGULARIZATION_LOSSES
_REGULARIZED = "monitrain_regularized"  # A collection of the weights whose penalty is in _LOSSES.


@eager_errors_explained()
def call_layer(layer: Any, *args: Any, training: bool | tf.Tensor, **kwargs: Any) -> Any:
    """Call a Keras 3 layer or model in the default graph, as Keras itself would run it.

    Whenever the result is computed in training mode, batch-norm statistics are updated and
    dropout draws a new mask. Regularisers and `add_loss` terms go to
    `tf.compat.v1.losses.get_regularization_loss()`. A frozen layer's weights leave
    `tf.compat.v1.trainable_variables()`, and a v1 optimiser applies the weights' constraints.

    Args:
        layer: Made in this graph.
        *args: The layer's inputs.
        training: True, False, or the boolean tensor that is also `Model.training`.
        **kwargs: The layer's other arguments.
    """
    require_keras_3(layer, "call_layer", "Call it directly: layer(x, training=training).")

    def run(mode: bool) -> tuple[Any, list[tf.Tensor]]:
        with program_order() as writes, _without_weight_penalties(layer):
            result = layer(*args, training=mode, **kwargs)
            losses = [_as_penalty(loss) for loss in layer.losses]
        return computed_with(writes, result), losses

    if not all(inner.built for inner in keras_layers(layer)):
        # Variables cannot be made inside a cond, and what is frozen is known once they exist.
        with as_in_tf_function(), named_as_in_keras():
            layer(*args, training=False, **kwargs)
    settle_weights(layer)
    if training is not False:
        _separate_seeds(layer)
    result, losses = run(training) if isinstance(training, bool) else _switched(training, run)
    counted = tf.compat.v1.get_collection_ref(_REGULARIZED)
    for weight in layer.trainable_weights:
        if weight.regularizer is not None and weight.value.name not in counted:
            counted.append(weight.value.name)
            with as_in_tf_function():
                losses.append(_as_penalty(weight.regularizer(weight)))
    tf.compat.v1.get_collection_ref(_LOSSES).extend(losses)
    return result


def _as_penalty(loss: Any) -> tf.Tensor:
    """A scalar of one type for all terms, as `get_regularization_loss` adds them as they are."""
    import keras

    return tf.cast(tf.reduce_sum(loss), keras.config.floatx())


def _switched(training: tf.Tensor, run: Callable[[bool], Any]) -> tuple[Any, list[tf.Tensor]]:
    """`run(training)` for a tensor: the result, with its masks, and the sum of its losses."""
    found = []

    def branch(mode: bool) -> Any:
        result, losses = run(mode)
        found.extend(losses)
        total = sum(losses, _as_penalty(0.0))
        return result, [keras_notes(leaf) for leaf in tf.nest.flatten(result)], total

    with as_in_tf_function():
        result, notes, total = tf.cond(training, lambda: branch(True), lambda: branch(False))
    for leaf, note in zip(tf.nest.flatten(result), notes, strict=True):
        set_keras_notes(leaf, note)
    return result, [total] if found else []


def named_as_in_keras() -> contextlib.AbstractContextManager[None]:
    """Name variables by the current scope and their Keras path, whatever call first uses them."""
    scope = tf.compat.v1.get_default_graph().get_name_scope()

    def creator(create: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
        owner = keras_owner(kwargs.get("initial_value"))
        if owner is None:
            return create(**kwargs)
        with tf.compat.v1.get_default_graph().name_scope(f"{scope}/" if scope else None):
            return create(**kwargs | {"name": owner.path})

    return tf.variable_creator_scope(creator)


def require_keras_3(layer: Any, feature: str, otherwise: str) -> None:
    """Refuse what is not a Keras 3 layer that belongs to the default graph."""
    if not hasattr(layer, "stateless_call"):
        if hasattr(type(layer), "trainable_weights"):
            raise UsageError(
                f"{feature} needs Keras 3, and {layer.name!r} was made with Keras 2. {otherwise}"
            )
        raise UsageError(f"{feature} needs a Keras layer or model, and got {layer!r:.80}.")
    import keras

    if tuple(map(int, keras.__version__.split(".")[:2])) < (3, 5):
        raise UsageError(
            f"{feature} needs Keras 3.5 or later, and this is {keras.__version__}. "
            "Run: pip install --upgrade keras"
        )
    graph = tf.compat.v1.get_default_graph()
    for variable in layer.variables:
        if getattr(variable.handle, "graph", None) is not graph:
            raise UsageError(
                f"{feature} got {layer.name!r}, whose variable {variable.path} is not in this "
                "graph. Create every layer inside the function that builds the model."
            )


def computed_with(writes: list[tf.Operation], result: Any) -> Any:
    """`result`, computed only together with `writes`."""

    def gated(value: Any) -> Any:
        if not isinstance(value, tf.Tensor):
            return value
        copy = tf.identity(value)
        set_keras_notes(copy, keras_notes(value))
        return copy

    if not writes:
        return result
    with tf.control_dependencies(writes):
        return tf.nest.map_structure(gated, result, expand_composites=True)


def _separate_seeds(layer: Any) -> None:
    """Give each call of a shared layer its own random stream, so that calls cannot race."""
    for generator in seed_generators(layer):
        if len(writers(generator.state.value)) > 1:
            generator.state = type(generator)().state


@contextlib.contextmanager
def _without_weight_penalties(layer: Any) -> Iterator[None]:
    """Keep weight regularisers out of `layer.losses`: they count once, however many calls."""
    regularizers = [(weight, weight.regularizer) for weight in layer.weights]
    for weight, _ in regularizers:
        weight.regularizer = None
    try:
        yield
    finally:
        for weight, regularizer in regularizers:
            weight.regularizer = regularizer
