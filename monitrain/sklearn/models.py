"""An estimator's `model`, built as a `Model` with the inputs "x" and "y" and one output."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain.builtin.models import mlp_body, placeholders
from monitrain.data.columns import label_key
from monitrain.errors import UsageError
from monitrain.graph import PYTHON_OPS, describe, upstream
from monitrain.model import Model
from monitrain.model.building import build_model
from monitrain.model.keras_losses import takes_class_numbers, takes_logits


def regression_mlp(
    input_shape: tuple[int, ...],
    num_outputs: int,
    learning_rate: float = 3e-3,
    hidden: int = 128,
    dropout: float = 0.0,
) -> Model:
    """The built-in MLP, trained on squared error."""
    x, training = placeholders(input_shape)
    y = v1.placeholder(tf.float32, [None, num_outputs], name="y")
    predictions = mlp_body(x, num_outputs, hidden=[hidden], dropout=dropout, training=training)
    loss = tf.reduce_mean(tf.math.squared_difference(predictions, y))
    return Model(
        inputs={"x": x, "y": y},
        train_op=v1.train.AdamOptimizer(learning_rate).minimize(loss, v1.train.get_global_step()),
        loss=loss,
        outputs={"predictions": predictions},
        training=training,
    )


def build_classifier(
    function: Any, params: Mapping[str, Any], seed: int, x: np.ndarray, labels: np.ndarray
) -> tuple[Model, np.ndarray]:
    """A model that outputs probabilities, and `labels` (0, 1, ...) laid out as it takes them."""
    classes = int(labels.max()) + 1
    model = _build(function, params, seed, x, {"num_classes": classes}, _sparse_crossentropy)
    loss = model.keras.loss if model.keras else None
    outputs = dict(model.outputs)
    if model.keras and len(outputs) == 1:
        _, output = outputs.popitem()
        outputs = {"logits" if _are_logits(output, loss) else "probabilities": output}
    name = _output_name(outputs, "probabilities", "logits")
    with model.graph.as_default():
        scores = _as_table(outputs[name], name, {classes, 1} if classes == 2 else {classes})
        binary = scores.shape[1] == 1
        if name == "logits":
            scores = tf.sigmoid(scores) if binary else tf.nn.softmax(scores)
        probabilities = tf.concat([1 - scores, scores], axis=1) if binary else scores
    shape = model.inputs["y"].shape
    if model.keras and loss is None:
        raise UsageError(
            "The Keras model was compiled with no loss, so the classifier cannot tell how it takes "
            "labels. Give compile a loss; compute_loss may still add to it."
        )
    if loss is None:
        one_hot = shape.rank == 2 and (shape[1] or scores.shape[1]) > 1
    else:
        one_hot = not binary and not takes_class_numbers(loss, scores.shape)
    if one_hot:
        labels = (labels[:, None] == np.arange(classes)).astype(np.uint8)
    return _with_output(model, probabilities), _laid_out(labels, model)


def build_regressor(
    function: Any, params: Mapping[str, Any], seed: int, x: np.ndarray, y: np.ndarray
) -> tuple[Model, np.ndarray]:
    """A model that outputs a column for each target, and `y` laid out as it takes them."""
    width = y[0].size
    model = _build(function, params, seed, x, {"num_outputs": width}, "mse")
    outputs = model.outputs
    name = next(iter(outputs)) if len(outputs) == 1 else _output_name(outputs, "predictions")
    with model.graph.as_default():
        predictions = _as_table(outputs[name], name, {width})
    return _with_output(model, predictions), _laid_out(y, model)


def _build(
    function: Any,
    params: Mapping[str, Any],
    seed: int,
    x: np.ndarray,
    facts: Mapping[str, Any],
    default_loss: Any,
) -> Model:
    """The model, with its inputs named "x" and "y"."""
    if not callable(function) or hasattr(type(function), "weights"):
        raise UsageError(
            f"model must be a function that makes the model, not a {type(function).__name__}, so "
            "that every fit starts clean. Pass model=build, not model=build()."
        )

    @functools.wraps(function, updated=())
    def build(*args: Any, **kwargs: Any) -> Any:
        made = function(*args, **kwargs)
        if not hasattr(made, "fit"):
            return made
        if not getattr(made, "compiled", True):
            made.compile("adam", default_loss)
        return Model.from_keras(lambda: made)

    specs = {"x": tf.TensorSpec([None, *x.shape[1:]], x.dtype)}
    facts = {"input_shape": x.shape[1:], "specs": specs, **facts}
    model = build_model(build, params, seed=seed, facts=facts).model
    if len(model.inputs) != 2:
        raise UsageError(
            f"The model has the inputs {list(model.inputs)}, but an estimator feeds two: the "
            'features and the target, as in inputs={"x": x, "y": y}.'
        )
    inputs = dict(model.inputs)
    target = inputs.pop(label_key(inputs))
    (features,) = inputs.values()
    return dataclasses.replace(model, inputs={"x": features, "y": target})


def _sparse_crossentropy(labels: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    """The loss of a Keras classifier that is not compiled."""
    from keras import losses

    from_logits = _are_logits(scores, _sparse_crossentropy)
    if scores.shape[-1] == 1:
        return losses.binary_crossentropy(labels, scores, from_logits)
    return losses.sparse_categorical_crossentropy(labels, scores, from_logits)


def _are_logits(scores: tf.Tensor, loss: Any) -> bool:
    """As Keras reads them in training, where a softmax or sigmoid overrules `from_logits`."""
    if tf.is_symbolic_tensor(scores):  # It is not while the loss is being tried out.
        op = scores.op
        while op.type == "Identity":
            op = op.inputs[0].op
        if op.type in ("Softmax", "Sigmoid"):
            return False
    return loss is _sparse_crossentropy or takes_logits(loss, scores.shape)


def _output_name(outputs: Mapping[str, Any], *wanted: str) -> str:
    name = next((name for name in wanted if name in outputs), None)
    if name is None:
        raise UsageError(
            f"The model has the outputs {list(outputs)}, but the estimator needs one named "
            f'{" or ".join(map(repr, wanted))}. Give the Model outputs={{"{wanted[-1]}": ...}}.'
        )
    return name


def _as_table(output: tf.Tensor, name: str, widths: set[int]) -> tf.Tensor:
    """`output` with a row for each example, and one of `widths` columns."""
    table = output[:, None] if output.shape.rank == 1 else output
    for width in sorted(widths, reverse=True):
        if table.shape.is_compatible_with([None, width]):
            return tf.ensure_shape(table, [None, width])
    raise UsageError(
        f"The model's output {name!r} is {describe(output.dtype, output.shape)}, but y "
        f"needs {max(widths)} values for each example. Size it by the parameter num_classes in a "
        "classifier, or num_outputs in a regressor, which the estimator fills in."
    )


def _with_output(model: Model, output: tf.Tensor) -> Model:
    """Refuse before training what could not be kept after it."""
    ops = upstream([output], [model.inputs["x"]])
    if ops.keys().isdisjoint(model.inputs["x"].consumers()):
        raise UsageError(f"The model's output does not depend on {model.inputs['x'].name}.")
    for op in ops:
        if op.type in PYTHON_OPS or op is model.inputs["y"].op:
            raise UsageError(
                f"The model's output depends on the {op.type} op {op.name}. An estimator "
                "predicts from the features alone, with TensorFlow ops alone."
            )
    return dataclasses.replace(model, outputs={"output": output})


def _laid_out(y: np.ndarray, model: Model) -> np.ndarray:
    """One target as a vector or as a column, whichever the model takes."""
    rank = model.inputs["y"].shape.rank
    return y.reshape(-1, *[1] * (rank - 1)) if rank and y.size == len(y) else y
