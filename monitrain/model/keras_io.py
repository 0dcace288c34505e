"""Placeholders for a Keras model's features and targets, and names for its outputs."""

from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from monitrain.errors import UsageError
from monitrain.model.keras_losses import takes_class_numbers

Named = dict[str, tf.Tensor]


def features(network: Any, input_shape: Any, specs: Mapping[str, Any]) -> tuple[Named, Any]:
    """Placeholders by name, and the same in the structure that `network` is called with.

    A model's own `keras.Input`s decide; without them, `input_shape` and the data do.
    """
    import keras

    declared = getattr(network, "inputs", None) if network.built else None
    is_sequential = isinstance(network, keras.Sequential)
    if declared:
        # A Sequential has `inputs`, but no structure of its own.
        structure = declared[0] if is_sequential else network.input
        names = _names(structure, [tensor.name for tensor in tf.nest.flatten(structure)], "x")
        wanted = dict(zip(names, tf.nest.flatten(structure), strict=True))
    elif "x" in specs or (input_shape is not None and set(specs) <= {"y"}):
        structure = spec = specs.get("x", tf.TensorSpec(None))
        shape = spec.shape if input_shape is None else [None, *input_shape]
        wanted = {"x": tf.TensorSpec(shape, _fed_as(spec.dtype))}
    elif specs and (is_sequential or ("y" not in specs and network.loss is not None)):
        raise UsageError(
            f'The Keras model {network.name!r} takes its input from "x" and its target from "y", '
            f"but the data has {', '.join(map(repr, specs))}. Rename the data's columns."
        )
    else:
        columns = {name: spec for name, spec in specs.items() if name != "y"}
        structure = wanted = {
            name: tf.TensorSpec(columns[name].shape, _fed_as(columns[name].dtype))
            for name in sorted(columns)
        }
    if not wanted:
        raise UsageError(
            f"The shape of the input to {network.name!r} is not known. Start the model with "
            'keras.Input(shape), or pass params={"input_shape": shape}.'
        )
    named = {name: _placeholder(name, spec.dtype, spec.shape) for name, spec in wanted.items()}
    return named, tf.nest.pack_sequence_as(structure, list(named.values()))


def outputs(network: Any, predicted: Any) -> Named:
    """The model's results by name: "output" if there is one."""
    flat = tf.nest.flatten(predicted)
    layers = getattr(network, "output_names", None) or [f"output_{i}" for i in range(len(flat))]
    return dict(zip(_names(predicted, layers, "output"), flat, strict=True))


def targets(
    network: Any, results: Named, predicted: Any, specs: Mapping[str, Any], taken: Collection[str]
) -> tuple[Named, Any]:
    """Placeholders by name ("y" if there is one), and the targets in the structure of `predicted`.

    An output with no loss has a target only if the data has one, or `compute_loss` may need it.
    """
    import keras

    loss, own_method = network.loss, type(network).compute_loss is not keras.Model.compute_loss
    if isinstance(loss, Mapping):
        losses = [loss.get(name) for name in results] if len(results) > 1 else [*loss.values()]
    elif isinstance(loss, list | tuple) and len(loss) == len(results):
        losses = list(loss)
    else:
        losses = [loss] * len(results)
    named: Named = {}
    values: list[tf.Tensor | None] = []
    for (name, result), own_loss in zip(results.items(), losses, strict=True):
        column = "y" if len(results) == 1 and name not in specs else name
        if own_loss is None and (column in taken or not (own_method or column in specs)):
            values.append(None)
            continue
        if column in taken:
            raise UsageError(f"An input and a target are both named {column!r}. Rename one.")
        named[column], value = _target(column, result, own_loss, specs.get(column))
        values.append(value)
    return named, tf.nest.pack_sequence_as(predicted, values) if named else None


def _target(name: str, result: tf.Tensor, loss: Any, spec: Any) -> tuple[tf.Tensor, tf.Tensor]:
    if spec is not None and spec.shape.rank and result.shape.rank:
        # A dimension that varies in the output may vary in the target, whatever one batch shows.
        varying = {axis for axis, size in enumerate(result.shape) if size is None}
        shape = [None if axis in varying else size for axis, size in enumerate(spec.shape)]
        fed = _placeholder(name, _fed_as(spec.dtype), shape)
        return fed, fed
    # With no data to look at, take any layout of the values that the loss needs.
    fed = _placeholder(name, _fed_as(tf.float64), None)
    shape = tf.shape(result)[:-1] if takes_class_numbers(loss, result.shape) else tf.shape(result)
    return fed, tf.reshape(fed, shape)


def _names(structure: Any, of_leaves: list[str], only: str) -> list[str]:
    if isinstance(structure, Mapping) and len(structure) == len(tf.nest.flatten(structure)):
        return sorted(structure)
    return [only] if len(of_leaves) == 1 else of_leaves


def _fed_as(dtype: tf.DType) -> tf.DType:
    import keras

    return tf.as_dtype(keras.config.floatx()) if dtype.is_floating else dtype


def _placeholder(name: str, dtype: Any, shape: Any) -> tf.Tensor:
    plain = name.isascii() and name.isidentifier() and not name.startswith("_")
    with tf.compat.v1.get_default_graph().name_scope(None):
        return tf.compat.v1.placeholder(dtype, shape, name=name if plain else "input")
