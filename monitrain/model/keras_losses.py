"""What a Keras loss takes, found by trying it, as any function of two tensors can be a loss."""

import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.keras_copies import Recipe
from monitrain._tf.model import eager_mode
from monitrain.model.isolation import isolated

_MARGIN = 1e-4  # A smaller relative difference is rounding.


def takes_class_numbers(loss: Any, shape: tf.TensorShape) -> bool:
    """Whether targets are class numbers, for an output of `shape` that has a value a class."""
    if loss is None or (shape.rank or 0) < 2 or (shape[-1] or 0) < 2:
        return False
    labels, one_hot = _examples(shape)
    right = 0.1 / shape[-1] + 0.9 * one_hot
    return _prefers(loss, labels, right, np.roll(right, 1, axis=0))


def takes_logits(loss: Any, shape: tf.TensorShape) -> bool:
    """Whether it rewards scores below 0 for the wrong classes, which no probability can be."""
    labels, one_hot = _examples(shape)
    y = labels if takes_class_numbers(loss, shape) else one_hot
    return _prefers(loss, y, 4 * one_hot - 3, one_hot)


def _examples(shape: tf.TensorShape) -> tuple[np.ndarray, np.ndarray]:
    """Class numbers and their one-hot rows, in which the examples take turns between classes."""
    *inner, width = [size or 3 for size in shape[1:]]
    classes = min(max(width, 2), 8)
    # More rows than columns or fewer, so that a target of the wrong layout does not broadcast.
    rows = np.arange(classes if width > classes else 2 * classes) % classes
    labels = np.broadcast_to(rows.reshape(-1, *[1] * len(inner)), [len(rows), *inner])
    columns = np.arange(width) if width > 1 else np.ones(1)
    return labels, (labels[..., None] == columns).astype(np.float32)


def _prefers(loss: Any, y: np.ndarray, first: np.ndarray, second: np.ndarray) -> bool:
    """Whether the loss of the prediction `first` is lower. False if it cannot be computed."""
    import keras

    with eager_mode(), isolated(0), warnings.catch_warnings(action="ignore"):
        model = keras.Model()
        try:
            (only,) = tf.nest.flatten(Recipe(loss).make())
            model.compile(optimizer=None, loss=only)
            losses = [
                float(model.compute_loss(y=tf.constant(y), y_pred=tf.constant(scores)))
                for scores in (first, second)
            ]
        except Exception:  # The user's loss may raise anything for a layout that it does not take.
            return False
    return losses[0] < losses[1] - _MARGIN * abs(losses[1])
