"""A Keras optimiser and Keras metrics as ops of the default graph."""

import copy
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from monitrain._tf.model import compiled_metrics, copy_decay_exclusions, eager_mode
from monitrain.errors import UsageError
from monitrain.model.ordering import program_order

_KEYS = tf.compat.v1.GraphKeys


def compile_with(network: Any, loss: Any, optimizer: Any, metrics: Any) -> Any:
    """Compile `network` with copies that live in this graph, and return its optimiser."""
    import keras

    if isinstance(metrics, str) or callable(metrics):
        metrics = [metrics]
    metrics = tf.nest.map_structure(_in_this_graph, metrics) or None
    is_v1 = isinstance(optimizer, tf.compat.v1.train.Optimizer)
    if not is_v1 and not isinstance(optimizer, str | keras.optimizers.Optimizer):
        raise UsageError(
            f'optimizer={optimizer!r} is not valid: it must be a name such as "adam", a Keras 3 '
            "optimiser such as keras.optimizers.Adam(0.01), or a tf.compat.v1.train.Optimizer."
        )
    own = None if is_v1 else _in_this_graph(optimizer)
    if own is not optimizer and own is not None:
        copy_decay_exclusions(optimizer, own)
    network.compile(optimizer=own, loss=loss, metrics=metrics, jit_compile=False)
    if is_v1:
        # An optimiser holds on to each graph it has worked in, so a copy does the work.
        tensors = {id(value): value for value in vars(optimizer).values() if tf.is_tensor(value)}
        return copy.deepcopy(optimizer, tensors)
    if network.optimizer.use_ema:
        raise UsageError(
            "from_keras does not put averaged weights in place when training ends, as "
            "use_ema=True asks. Turn it off, or use tf.compat.v1.train.ExponentialMovingAverage "
            "in a build function."
        )
    # A rate kept in checkpoints would overrule a new one given on resuming.
    _make_local(v for v in network.optimizer.variables if v.name == "learning_rate")
    return network.optimizer


def minimize(optimizer: Any, loss: tf.Tensor, network: Any) -> None:
    """Add the ops that update the weights. Call it under `program_order`, which finds them."""
    weights = [weight.value for weight in network.trainable_weights]
    if not weights:
        raise UsageError(
            f"The Keras model {network.name!r} has no weight to train: it has none, or all are "
            "frozen."
        )
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        optimizer.minimize(loss, var_list=weights)
    else:
        gradients = tf.gradients(optimizer.scale_loss(loss), weights)
        optimizer.apply(gradients, network.trainable_weights)


def streaming_metrics(network: Any, y: Any, predicted: Any) -> dict[str, Any]:
    """The compiled metrics as `(value, update_op)` pairs."""
    metrics, pairs = compiled_metrics(network), {}
    if metrics is not None:
        with program_order() as writes:
            metrics.update_state(y, predicted)
        update = tf.group(writes)
        pairs = {name: (value, update) for name, value in _results(metrics).items()}
    for variable in _make_local(network.metrics_variables):
        tf.compat.v1.add_to_collection(_KEYS.METRIC_VARIABLES, variable)
    return pairs


def batch_metrics(network: Any, y: Any, predicted: Any) -> dict[str, tf.Tensor]:
    """The compiled metrics of one batch alone, computed without touching their variables."""
    import keras

    metrics = compiled_metrics(network)
    if metrics is None:
        return {}
    with keras.StatelessScope([(v, v.value.initial_value) for v in metrics.variables]):
        metrics.update_state(y, predicted)
        return {name: value for name, value in _results(metrics).items() if value.shape.rank == 0}


def _results(metrics: Any) -> dict[str, tf.Tensor]:
    flat: dict[str, Any] = {}
    for name, result in metrics.result().items():
        flat |= result if isinstance(result, dict) else {name: result}
    return {name: tf.convert_to_tensor(value) for name, value in flat.items()}


def _in_this_graph(part: Any) -> Any:
    """A metric or optimiser, made again from its config if its variables are elsewhere."""
    import keras

    graph = tf.compat.v1.get_default_graph()
    variables = getattr(part, "variables", None)
    if variables is None:
        return part
    if variables and all(getattr(v.handle, "graph", None) is graph for v in variables):
        return part
    # A rate that was made in another graph, as with eager mode off, has only its initial value.
    rates = [
        (v, tf.get_static_value(v.value.initial_value))
        for v in variables
        if v.name == "learning_rate" and tf.is_symbolic_tensor(v.handle)
    ]
    with eager_mode(), keras.StatelessScope(rates):
        config = part.get_config()
    if hasattr(part, "apply_gradients"):
        del config["name"]  # It counts the optimisers made so far, and would rename variables.
    return type(part).from_config(config)


def _make_local(variables: Iterable[Any]) -> list[tf.Variable]:
    """Keep Keras variables out of checkpoints; they are initialised whenever a session starts."""
    moved = {id(variable.value): variable.value for variable in variables}
    saved = tf.compat.v1.get_collection_ref(_KEYS.GLOBAL_VARIABLES)
    saved[:] = [variable for variable in saved if id(variable) not in moved]
    tf.compat.v1.get_collection_ref(_KEYS.LOCAL_VARIABLES).extend(moved.values())
    return list(moved.values())
