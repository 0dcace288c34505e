"""Makes the graph agree with Keras on weights: their first values, constraints and freezing."""

from typing import Any

import tensorflow as tf

from monitrain._tf.model import (
    as_in_tf_function,
    creation_order,
    keras_layers,
    keras_method,
    made_by_optimizer,
    make_untrainable,
    set_constraint,
    set_initial_value,
    take_keras_2_weights,
)
from monitrain.errors import UsageError
from monitrain.graph import PLACEHOLDERS, name_and_line, upstream, writers
from monitrain.model.freezing import FROZEN


def settle_weights(layer: Any) -> None:
    """Give the `tf.Variable`s of a built Keras 3 layer what Keras holds on its own wrappers."""
    frozen = set(tf.compat.v1.get_collection(FROZEN))
    for inner in filter(lambda inner: hasattr(inner, "moving_mean"), keras_layers(layer)):
        learned = {w.value.name for w in inner.weights if w.name in ("gamma", "beta")}
        if learned and learned <= frozen:
            inner.trainable = False  # As in Keras, a frozen batch norm keeps its statistics.
    trainable = {id(weight) for weight in layer.trainable_weights}
    for weight in layer.weights:
        variable = weight.value
        start_from(variable, _set_by_keras(variable))
        if variable.trainable and id(weight) not in trainable:
            make_untrainable(variable)
        if weight.constraint is not None:  # This is where a v1 optimiser looks for it.
            set_constraint(variable, as_in_tf_function()(weight.constraint))


def adopt_set_weights(variable: tf.Variable) -> None:
    """Start `variable` from what `set_weights` or `load_weights` gave it.

    In a graph Keras 3 only adds an assignment, and drops it. Keras 2 runs it in a session of its
    own, which has to be read whole and closed before the graph is edited.
    """
    for weight, value in take_keras_2_weights(tf.compat.v1.get_default_graph()):
        set_initial_value(weight, tf.constant(value, weight.dtype.base_dtype))
    start_from(variable, list(filter(_sets_a_known_value, _set_by_keras(variable))))


def start_from(variable: tf.Variable, writes: list[tf.Operation]) -> None:
    """Start `variable` from the last of `writes`, which eager mode would have run at once."""
    last = max(set(writes) - {variable.initializer}, key=creation_order, default=None)
    if last is None:
        return
    if not _sets_a_known_value(last):
        raise UsageError(
            f"{variable.op.name} is set from a variable by {name_and_line(last)}, and variables "
            "have no values while a graph is built. Give it an initializer or a NumPy array."
        )
    set_initial_value(variable, last.inputs[1])


def _set_by_keras(variable: tf.Variable) -> list[tf.Operation]:
    """The writes that Keras made neither in a layer's `call` nor in an optimiser."""
    if not isinstance(variable.op, tf.Operation):  # A distribution strategy's wrapper.
        return []
    others = (op for op in writers(variable) if op is not variable.initializer)
    return [op for op in others if keras_method(op) == "other" and not made_by_optimizer(op)]


def _sets_a_known_value(op: tf.Operation) -> bool:
    if op.type != "AssignVariableOp":
        return False
    return not any(
        other.type in PLACEHOLDERS or (other.op_def.is_stateful and "Random" not in other.type)
        for other in upstream([op.inputs[1]])
    )
