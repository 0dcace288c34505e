"""The models that are timed, in plain `tf.compat.v1` ops, each with data of its own kind."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

import monitrain as mt

Data = dict[str, np.ndarray]

CLASSES = 10
PIXELS = 28 * 28
TOKENS = 32


def softmax() -> mt.Model:
    return mlp(hidden=())


def mlp(hidden: Sequence[int] = (128,), dropout: float = 0.0) -> mt.Model:
    x = net = tf.placeholder(tf.float32, [None, PIXELS], name="x")
    for units in hidden:
        net = tf.nn.relu(_dense(net, units))
        if dropout:
            net = tf.nn.dropout(net, rate=dropout)
    return _classifier(x, net)


def cnn(batch_norm: bool = False) -> mt.Model:
    x = tf.placeholder(tf.float32, [None, PIXELS], name="x")
    training = tf.placeholder_with_default(False, [], name="training") if batch_norm else None
    net = tf.reshape(x, [-1, 28, 28, 1])
    for before, after in itertools.pairwise((1, 20, 50)):
        net = tf.nn.conv2d(net, _weights(5, 5, before, after), 1, "VALID")
        net = _batch_norm(net, training) if batch_norm else tf.nn.bias_add(net, _filled(0, after))
        net = tf.nn.max_pool2d(tf.nn.relu(net), 2, 2, "VALID")
    net = tf.nn.relu(_dense(tf.reshape(net, [-1, 4 * 4 * 50]), 256))
    return _classifier(x, net, training)


def lstm(units: int = 64) -> mt.Model:
    """Reads an image row by row, in a `while_loop`."""
    x = tf.placeholder(tf.float32, [None, PIXELS], name="x")
    rows = tf.transpose(tf.reshape(x, [-1, 28, 28]), [1, 0, 2])
    kernel, bias = _weights(28 + units, 4 * units), _filled(0, 4 * units)

    def cell(t: tf.Tensor, h: tf.Tensor, c: tf.Tensor) -> tuple[tf.Tensor, ...]:
        i, f, g, o = tf.split(tf.concat([rows[t], h], 1) @ kernel + bias, 4, axis=1)
        c = tf.sigmoid(f + 1) * c + tf.sigmoid(i) * tf.tanh(g)
        return t + 1, tf.sigmoid(o) * tf.tanh(c), c

    zeros = tf.zeros([tf.shape(x)[0], units])
    _, last, _ = tf.while_loop(lambda t, h, c: t < 28, cell, (0, zeros, zeros))
    return _classifier(x, last)


def embedding(words: int = 50_000, width: int = 64) -> mt.Model:
    """A bag of words. Adagrad updates only the rows that the batch uses."""
    x = tf.placeholder(tf.int32, [None, TOKENS], name="x")
    net = tf.reduce_mean(tf.nn.embedding_lookup(_weights(words, width), x), axis=1)
    return _classifier(x, net, optimizer=tf.train.AdagradOptimizer(0.1))


def transformer(words: int = 1000, width: int = 64, heads: int = 4, layers: int = 2) -> mt.Model:
    x = tf.placeholder(tf.int32, [None, TOKENS], name="x")
    net = tf.gather(_weights(words, width), x) + _weights(TOKENS, width)
    net = tf.reshape(net, [-1, width])
    for _ in range(layers):
        packed = tf.reshape(_dense(net, 3 * width), [-1, TOKENS, 3, heads, width // heads])
        query, key, value = tf.unstack(tf.transpose(packed, [2, 0, 3, 1, 4]))
        scores = tf.matmul(query, key, transpose_b=True) * (width // heads) ** -0.5
        mixed = tf.transpose(tf.nn.softmax(scores) @ value, [0, 2, 1, 3])
        net = _layer_norm(net + _dense(tf.reshape(mixed, [-1, width]), width))
        net = _layer_norm(net + _dense(tf.nn.relu(_dense(net, 2 * width)), width))
    return _classifier(x, tf.reduce_mean(tf.reshape(net, [-1, TOKENS, width]), axis=1))


def deep(variables: int = 300, width: int = 32) -> mt.Model:
    """Many small residual layers, so that running an op costs more than its arithmetic."""
    x = tf.placeholder(tf.float32, [None, PIXELS], name="x")
    net = _dense(x, width)
    for _ in range(variables // 2 - 2):
        net += 0.1 * tf.tanh(_dense(net, width))
    return _classifier(x, net)


def images(rows: int) -> Data:
    """Noisy copies of ten patterns, in the shape of Fashion-MNIST."""
    random = np.random.default_rng(0)
    y = random.integers(CLASSES, size=rows, dtype=np.int32)
    patterns = random.random((CLASSES, PIXELS), np.float32)
    return {"x": 0.1 * patterns[y] + 0.9 * random.random((rows, PIXELS), np.float32), "y": y}


def sentences(rows: int, words: int = 1000) -> Data:
    """Random words, labelled by the first."""
    x = np.random.default_rng(0).integers(words, size=(rows, TOKENS), dtype=np.int32)
    return {"x": x, "y": x[:, 0] % CLASSES}


@dataclasses.dataclass(frozen=True)
class Workload:
    build: Callable[[], mt.Model]
    data: Callable[[int], Data] = images
    batch_size: int = 64


WORKLOADS = {
    "softmax": Workload(softmax),
    "mlp": Workload(mlp),
    "cnn": Workload(cnn),
    "mlp-batch-8": Workload(mlp, batch_size=8),
    "mlp-batch-1024": Workload(mlp, batch_size=1024),
    "mlp-dropout": Workload(functools.partial(mlp, dropout=0.2)),
    "mlp-wide": Workload(functools.partial(mlp, hidden=(1024, 1024))),
    "cnn-batch-norm": Workload(functools.partial(cnn, batch_norm=True)),
    "lstm": Workload(lstm),
    "embedding": Workload(embedding, functools.partial(sentences, words=50_000)),
    "transformer": Workload(transformer, sentences),
    "300-variables": Workload(deep),
}


def _weights(*shape: int) -> tf.Variable:
    return tf.Variable(tf.glorot_uniform_initializer()(shape), name="weights")


def _filled(value: float, size: int, trainable: bool = True) -> tf.Variable:
    return tf.Variable(tf.fill([size], float(value)), trainable=trainable)


def _dense(net: tf.Tensor, units: int) -> tf.Tensor:
    return tf.nn.bias_add(net @ _weights(net.shape[-1], units), _filled(0, units))


def _layer_norm(net: tf.Tensor) -> tf.Tensor:
    mean, variance = tf.nn.moments(net, [1], keepdims=True)
    size = net.shape[-1]
    return (net - mean) * tf.rsqrt(variance + 1e-5) * _filled(1, size) + _filled(0, size)


def _batch_norm(net: tf.Tensor, training: tf.Tensor) -> tf.Tensor:
    size = net.shape[-1]
    scale, offset = _filled(1, size), _filled(0, size)
    moving = _filled(0, size, trainable=False), _filled(1, size, trainable=False)
    net, *seen = tf.cond(
        training,
        lambda: tf.nn.fused_batch_norm(net, scale, offset),
        lambda: tf.nn.fused_batch_norm(net, scale, offset, *moving, is_training=False),
    )
    for average, value in zip(moving, seen, strict=True):
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, average.assign_sub(0.01 * (average - value)))
    return net


def _classifier(
    x: tf.Tensor,
    features: tf.Tensor,
    training: tf.Tensor | None = None,
    optimizer: tf.train.Optimizer | None = None,
) -> mt.Model:
    y = tf.placeholder(tf.int32, [None], name="y")
    logits = _dense(features, CLASSES)
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits))
    correct = tf.equal(tf.argmax(logits, 1, output_type=tf.int32), y)
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        optimizer = optimizer or tf.train.AdamOptimizer()
        train_op = optimizer.minimize(loss, tf.train.get_or_create_global_step())
    return mt.Model(
        inputs={"x": x, "y": y},
        train_op=train_op,
        loss=loss,
        metrics={"accuracy": tf.reduce_mean(tf.cast(correct, tf.float32))},
        outputs={"logits": logits},
        training=training,
    )
