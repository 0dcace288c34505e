"""The built-in classifiers. TensorFlow is imported on use, so that `--help` answers without it."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from monitrain.errors import UsageError

if TYPE_CHECKING:
    import tensorflow as tf

    from monitrain.model.model import Model


def mlp(
    input_shape: tuple[int, ...],
    num_classes: int,
    learning_rate: float = 3e-3,
    hidden: int = 128,
    dropout: float = 0.0,
) -> "Model":
    """A classifier with one hidden layer, trained with Adam.

    Args:
        input_shape: The shape of one example.
        num_classes: How many classes there are.
        learning_rate: Adam's step size.
        hidden: Units in the hidden layer.
        dropout: The share of hidden units dropped in training.
    """
    _check_learning_rate(learning_rate)
    x, training = placeholders(input_shape)
    logits = mlp_body(x, num_classes, hidden=[hidden], dropout=dropout, training=training)
    return classifier(x, logits, training=training, learning_rate=learning_rate)


def cnn(
    input_shape: tuple[int, ...],
    num_classes: int,
    learning_rate: float = 2e-3,
    hidden: int = 256,
    dropout: float = 0.0,
) -> "Model":
    """An image classifier with two convolutions and a hidden layer, trained with Adam.

    Args:
        input_shape: The shape of one image, with its channels last if it has any.
        num_classes: How many classes there are.
        learning_rate: Adam's first step size; it falls to a twentieth over 5,000 steps.
        hidden: Units in the hidden layer.
        dropout: The share of hidden units dropped in training.
    """
    import tensorflow.compat.v1 as tf

    _check_learning_rate(learning_rate)
    x, training = placeholders(input_shape)
    images = tf.reshape(x, [-1, *_image_shape(input_shape)])
    padding = "VALID" if min(images.shape[1:3]) >= 16 else "SAME"
    for name, filters in (("conv1", 20), ("conv2", 50)):
        kernel, bias = _weights(name, [5, 5, images.shape[-1], filters])
        images = tf.nn.conv2d(images, kernel, strides=1, padding=padding)
        # Pooling first gives the same result and leaves a quarter of the values to activate.
        images = tf.nn.relu(tf.nn.bias_add(tf.nn.max_pool2d(images, 2, 2, "SAME"), bias))
    logits = mlp_body(images, num_classes, hidden=[hidden], dropout=dropout, training=training)
    step = tf.train.get_or_create_global_step()
    rate = tf.train.polynomial_decay(learning_rate, step, 5000, learning_rate / 20)
    return classifier(x, logits, training=training, learning_rate=rate)


MODELS: dict[str, Callable[..., "Model"]] = {"mlp": mlp, "cnn": cnn}


def placeholders(input_shape: Sequence[int]) -> tuple["tf.Tensor", "tf.Tensor"]:
    """The input "x" and the switch "training"."""
    import tensorflow.compat.v1 as tf

    x = tf.placeholder(tf.float32, [None, *input_shape], name="x")
    return x, tf.placeholder_with_default(False, [], name="training")


def mlp_body(
    x: "tf.Tensor", outputs: int, *, hidden: Sequence[int], dropout: float, training: "tf.Tensor"
) -> "tf.Tensor":
    """Flatten `x`, then apply a ReLU layer for each size in `hidden` and a linear layer."""
    import tensorflow.compat.v1 as tf

    if min(hidden, default=1) < 1:
        raise UsageError(f"hidden={min(hidden)!r} is not valid: a layer needs 1 unit or more.")
    if not 0 <= dropout < 1:
        raise UsageError(f"dropout={dropout!r} is not valid: it must be at least 0 and below 1.")
    if x.shape.rank != 2:
        x = tf.reshape(x, [-1, math.prod(x.shape.as_list()[1:])])
    for number, units in enumerate(hidden, 1):
        x = tf.nn.relu(tf.nn.xw_plus_b(x, *_weights(f"hidden{number}", [x.shape[1], units])))
        if dropout:
            x = tf.nn.dropout(x, rate=dropout * tf.cast(training, tf.float32))
    return tf.nn.xw_plus_b(x, *_weights("output", [x.shape[1], outputs]))


def classifier(
    x: "tf.Tensor", logits: "tf.Tensor", *, training: "tf.Tensor", learning_rate: Any
) -> "Model":
    """Add the labels "y", cross-entropy, accuracy and Adam to `logits`."""
    import tensorflow.compat.v1 as tf

    from monitrain.model.model import Model

    y = tf.placeholder(tf.int32, [None], name="y")
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits))
    classes = tf.argmax(logits, axis=1, output_type=tf.int32)
    step = tf.train.get_or_create_global_step()
    return Model(
        inputs={"x": x, "y": y},
        train_op=tf.train.AdamOptimizer(learning_rate).minimize(loss, step),
        loss=loss,
        metrics={"accuracy": tf.reduce_mean(tf.cast(tf.equal(classes, y), tf.float32))},
        outputs={"logits": logits, "probabilities": tf.nn.softmax(logits), "classes": classes},
        training=training,
    )


def _weights(name: str, shape: list[int]) -> tuple["tf.Variable", "tf.Variable"]:
    import tensorflow.compat.v1 as tf

    with tf.variable_scope(name, use_resource=True):
        kernel = tf.get_variable("kernel", shape, initializer=tf.glorot_uniform_initializer())
        return kernel, tf.get_variable("bias", shape[-1:], initializer=tf.zeros_initializer())


def _check_learning_rate(value: float) -> None:
    if not 0 <= value < math.inf:
        raise UsageError(f"learning_rate={value!r} is not valid: it must be a number, 0 or more.")


def _image_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) in (2, 3):
        return (*shape, 1)[:3]
    if len(shape) == 1 and (side := math.isqrt(shape[0])) ** 2 == shape[0]:
        return side, side, 1
    raise UsageError(
        f"The cnn model needs images, but an example has shape {tuple(shape)}. It takes (height, "
        "width), (height, width, channels) or a flattened square. For other data, use mlp."
    )
