"""A Keras optimiser and Keras metrics as ops of the default graph."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from monitrain._tf.keras_copies import Recipe
from monitrain._tf.model import compile_arguments, set_initial_value
from monitrain.errors import UsageError
from monitrain.graph import PLACEHOLDERS, state_written, upstream, writers, written_variables
from monitrain.model.ordering import program_order
from monitrain.model.weights import start_from

_KEYS = tf.compat.v1.GraphKeys


def compile_with(network: Any, arguments: Mapping[str, Any]) -> Any:
    """Compile `network` with copies that live in this graph, and return its optimiser.

    With no `arguments`, it keeps what it was compiled with.
    """
    import keras

    if not arguments and not network.compiled:
        raise UsageError(
            f"The Keras model {network.name!r} is not compiled. Give from_keras loss= and "
            "optimizer=, or call compile in the function that makes the model."
        )
    given = dict(arguments or compile_arguments(network))
    optimizer = given.get("optimizer")
    is_v1 = isinstance(optimizer, tf.compat.v1.train.Optimizer)
    if not is_v1 and not isinstance(optimizer, str | keras.optimizers.Optimizer):
        raise UsageError(
            f'optimizer={optimizer!r} is not valid: it must be a name such as "adam", a Keras 3 '
            "optimiser such as keras.optimizers.Adam(0.01), or a tf.compat.v1.train.Optimizer."
        )
    given["optimizer"] = None if is_v1 else optimizer
    copies = tf.nest.map_structure(_in_this_graph, given)
    if arguments:
        network.compile(**copies)
    else:  # The user's own `compile`, if there is one, has run already.
        keras.Model.compile(network, **copies, auto_scale_loss=False)
    if is_v1:
        # An optimiser holds on to each graph it has worked in, so a copy does the work.
        tensors = {id(value): value for value in vars(optimizer).values() if tf.is_tensor(value)}
        return copy.deepcopy(optimizer, tensors)
    for variable in network.optimizer.variables:  # A rate that was set, or state that was loaded.
        start_from(variable.value, writers(variable.value))
    # A rate kept in checkpoints would overrule a new one given on resuming.
    _make_local(v for v in network.optimizer.variables if v.name == "learning_rate")
    return network.optimizer


def minimize(optimizer: Any, loss: tf.Tensor, network: Any) -> None:
    """Add the ops that update the weights. Call it under `program_order`, which finds them."""
    weights = network.trainable_weights
    if not weights:
        raise UsageError(
            f"The Keras model {network.name!r} has no weight to train: it has none, or all are "
            "frozen."
        )
    variables = [weight.value for weight in weights]
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        optimizer.minimize(loss, var_list=variables)
        return
    if not optimizer.built:  # Until it is, `scale_loss` uses a constant for the dynamic scale.
        _build(optimizer, weights)
    _require_no_final_step(optimizer)
    gradients = tf.gradients(optimizer.scale_loss(loss), variables)
    optimizer.apply_gradients(zip(gradients, weights, strict=True))


def _build(optimizer: Any, weights: list[Any]) -> None:
    import keras

    earlier = set(tf.compat.v1.get_default_graph().get_operations())
    with keras.name_scope(optimizer.name, caller=optimizer):
        optimizer.build(weights)
    optimizer.built = True
    for variable in (wrapper.value for wrapper in optimizer.variables):
        if set(writers(variable)) - earlier - {variable.initializer}:
            raise UsageError(
                f"{type(optimizer).__name__}.build assigns to {variable.op.name}. Keras runs such "
                "an assignment eagerly but drops it in a compiled fit, so the result is not "
                "defined. Give the variable an initializer, or use another optimiser."
            )


def without_metrics(network: Any, writes: list[tf.Operation]) -> list[tf.Operation]:
    """The `writes` that do more than update a metric."""
    totals = {v.value.op for metric in network.metrics for v in metric.variables}
    return [op for op in writes if not (written := state_written([op])) or written - totals]


def evaluation_metrics(
    network: Any, x: Any, y: Any, predicted: Any, earlier_writes: list[tf.Operation]
) -> dict[str, Any]:
    """What `evaluate` reports, but for the loss.

    Layers and losses update their own metrics, in `earlier_writes`.
    """
    import keras

    with tf.control_dependencies(earlier_writes), program_order() as writes:
        logs = network.compute_metrics(x, y, predicted, sample_weight=None)
    update = tf.group(writes, earlier_writes)
    variables = {id(v): v for metric in network.metrics for v in metric.variables}.values()
    known = {variable.value.name for variable in variables}
    for stray in (v for v in written_variables(writes) if v.name not in known):
        raise UsageError(
            f"A metric of {network.name!r} keeps state in {stray.op.name}, which is not one of "
            "its Keras variables. Make it with self.add_variable."
        )
    # Keras calls `reset_state` before each pass, where the Trainer runs the initialisers.
    with keras.StatelessScope([(v, v.value.initial_value) for v in variables]) as scope:
        network.reset_metrics()
    for variable in variables:
        set_initial_value(variable.value, tf.convert_to_tensor(scope.get_current_value(variable)))
    for variable in _make_local(variables):
        tf.compat.v1.add_to_collection(_KEYS.METRIC_VARIABLES, variable)
    totals = _as_tensors(network.get_metrics_result())
    return _as_tensors(logs) | {name: (value, update) for name, value in totals.items()}


def batch_metrics(network: Any, x: Any, y: Any, predicted: Any) -> dict[str, tf.Tensor]:
    """The compiled metrics of one batch alone, computed without touching their variables."""
    import keras

    state = [(v, v.value.initial_value) for metric in network.metrics for v in metric.variables]
    with keras.StatelessScope(state):
        values = _as_tensors(network.compute_metrics(x, y, predicted, sample_weight=None))
    # The metrics that layers update were not in that scope, and are constants here.
    return {name: v for name, v in values.items() if v.shape.rank == 0 and _reads_the_batch(v)}


def _reads_the_batch(value: tf.Tensor) -> bool:
    return any(op.type in PLACEHOLDERS for op in upstream([value]))


def _as_tensors(results: Mapping[str, Any]) -> dict[str, tf.Tensor]:
    """The results but for the loss, in one flat dict. A metric may give a dict of its own."""
    flat: dict[str, tf.Tensor] = {}
    for name, value in results.items():
        if isinstance(value, Mapping):
            flat |= _as_tensors(value)
        elif name != "loss":
            flat[name] = tf.convert_to_tensor(value)
    return flat


def _require_no_final_step(optimizer: Any) -> None:
    """`fit` ends with `finalize_variable_values`, but a run that can be resumed has no end."""
    inner = getattr(optimizer, "optimizers", None) or getattr(optimizer, "inner_optimizer", None)
    for each in tf.nest.flatten(inner or []):
        _require_no_final_step(each)
    is_keras_own = type(optimizer).finalize_variable_values.__module__.startswith("keras.")
    if optimizer.use_ema or not is_keras_own:
        cause = "use_ema=True" if optimizer.use_ema else "finalize_variable_values"
        raise UsageError(
            f"from_keras does not replace the weights when training ends, as the optimiser's "
            f"{cause} asks. Go without it, or use tf.compat.v1.train.ExponentialMovingAverage in "
            "a build function."
        )


def _in_this_graph(part: Any) -> Any:
    """An optimiser, metric or loss itself if its variables are in this graph, or else a copy."""
    graph = tf.compat.v1.get_default_graph()
    variables = getattr(part, "variables", ())
    if variables and all(getattr(v.handle, "graph", None) is graph for v in variables):
        return part
    return Recipe(part).make()


def _make_local(variables: Iterable[Any]) -> list[tf.Variable]:
    """Keep Keras variables out of checkpoints; they are initialised whenever a session starts."""
    moved = {id(variable.value): variable.value for variable in variables}
    saved = tf.compat.v1.get_collection_ref(_KEYS.GLOBAL_VARIABLES)
    saved[:] = [variable for variable in saved if id(variable) not in moved]
    tf.compat.v1.get_collection_ref(_KEYS.LOCAL_VARIABLES).extend(moved.values())
    return list(moved.values())
