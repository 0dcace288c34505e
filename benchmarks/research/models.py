"""Models as they were written for TensorFlow 1: `tf.layers`, `rnn_cell`, reference variables.

Import this after `mt.tf1.enable()`.
"""

import numpy as np
import tensorflow as tf

import monitrain as mt


def lenet(batch=64):
    x = net = tf.placeholder(tf.float32, [None, 28, 28, 1])
    for filters in (20, 50):
        net = tf.layers.max_pooling2d(
            tf.layers.conv2d(net, filters, 5, activation=tf.nn.relu), 2, 2
        )
    net = tf.layers.dense(tf.layers.flatten(net), 256, tf.nn.relu)
    return _classifier(x, net, _floats(batch, 28, 28, 1))


def resnet20(batch=64):
    def convolve(net, filters, stride=1):
        net = tf.layers.conv2d(net, filters, 3, stride, "same", use_bias=False)
        return tf.layers.batch_normalization(net, training=True)

    x = tf.placeholder(tf.float32, [None, 32, 32, 3])
    net = tf.nn.relu(convolve(x, 16))
    for filters, stride in [
        (f, 2 if i == 0 and f > 16 else 1) for f in (16, 32, 64) for i in range(3)
    ]:
        shortcut = net if stride == 1 else tf.layers.conv2d(net, filters, 1, 2, use_bias=False)
        net = tf.nn.relu(shortcut + convolve(tf.nn.relu(convolve(net, filters, stride)), filters))
    optimizer = tf.train.MomentumOptimizer(0.01, 0.9)
    return _classifier(x, tf.reduce_mean(net, [1, 2]), _floats(batch, 32, 32, 3), optimizer)


def vae(batch=64):
    x = net = tf.placeholder(tf.float32, [None, 32, 32, 3])
    for filters in (32, 64, 128):
        net = tf.layers.conv2d(net, filters, 4, 2, "same", activation=tf.nn.relu)
    mean, log_variance = tf.split(tf.layers.dense(tf.layers.flatten(net), 128), 2, 1)
    code = mean + tf.exp(log_variance / 2) * tf.random_normal(tf.shape(mean))
    net = tf.reshape(tf.layers.dense(code, 2048, tf.nn.relu), [-1, 4, 4, 128])
    for filters in (64, 32):
        net = tf.layers.conv2d_transpose(net, filters, 4, 2, "same", activation=tf.nn.relu)
    logits = tf.layers.conv2d_transpose(net, 3, 4, 2, "same")
    errors = tf.nn.sigmoid_cross_entropy_with_logits(labels=x, logits=logits)
    divergence = tf.reduce_sum(mean**2 + tf.exp(log_variance) - log_variance - 1, 1) / 2
    loss = tf.reduce_mean(tf.reduce_sum(errors, [1, 2, 3]) + divergence)
    return _model({"x": x}, loss, {"x": _floats(batch, 32, 32, 3)})


def lstm_lm(batch=20, steps=20, units=200, words=10_000):
    x, y = (tf.placeholder(tf.int32, [batch, steps]) for _ in "xy")
    embedded = tf.nn.embedding_lookup(tf.get_variable("embedding", [words, units]), x)
    cell = tf.nn.rnn_cell.MultiRNNCell([tf.nn.rnn_cell.BasicLSTMCell(units) for _ in range(2)])
    outputs, _ = tf.nn.dynamic_rnn(cell, embedded, dtype=tf.float32)
    logits = tf.layers.dense(tf.reshape(outputs, [-1, units]), words)
    loss = tf.losses.sparse_softmax_cross_entropy(tf.reshape(y, [-1]), logits)
    variables = tf.trainable_variables()
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 5)
    train_op = tf.train.GradientDescentOptimizer(1.0).apply_gradients(
        zip(gradients, variables, strict=True), tf.train.get_or_create_global_step()
    )
    data = {name: _integers(words, batch, steps) for name in "xy"}
    return mt.Model(inputs={"x": x, "y": y}, train_op=train_op, loss=loss), data


def lstm_classifier(batch=64, steps=80, units=128, words=2000):
    x = tf.placeholder(tf.int32, [None, steps])
    embedded = tf.nn.embedding_lookup(tf.get_variable("embedding", [words, units]), x)
    _, state = tf.nn.dynamic_rnn(tf.nn.rnn_cell.LSTMCell(units), embedded, dtype=tf.float32)
    return _classifier(x, state.h, _integers(words, batch, steps))


def bert(batch=32, steps=128, width=128, heads=2, words=2000):
    def normalise(net):
        mean, variance = tf.nn.moments(net, [1], keep_dims=True)
        scale, offset = tf.Variable(tf.ones([width])), tf.Variable(tf.zeros([width]))
        return tf.nn.batch_normalization(net, mean, variance, offset, scale, 1e-12)

    def gelu(net):
        return net * 0.5 * (1 + tf.tanh(np.sqrt(2 / np.pi) * (net + 0.044715 * tf.pow(net, 3))))

    def by_head(net):
        rows = tf.reshape(tf.layers.dense(net, width), [-1, steps, heads, width // heads])
        return tf.transpose(rows, [0, 2, 1, 3])

    x = tf.placeholder(tf.int32, [None, steps])
    net = tf.gather(tf.get_variable("words", [words, width]), x)
    net = tf.reshape(net + tf.get_variable("places", [steps, width]), [-1, width])
    net = tf.nn.dropout(normalise(net), 0.9)
    for _ in range(2):
        scores = tf.matmul(by_head(net), by_head(net), transpose_b=True) * (width // heads) ** -0.5
        mixed = tf.matmul(tf.nn.dropout(tf.nn.softmax(scores), 0.9), by_head(net))
        mixed = tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, width])
        net = normalise(net + tf.nn.dropout(tf.layers.dense(mixed, width), 0.9))
        inner = tf.layers.dense(net, 4 * width, gelu)
        net = normalise(net + tf.nn.dropout(tf.layers.dense(inner, width), 0.9))
    first = tf.reshape(net, [-1, steps, width])[:, 0]
    return _classifier(x, first, _integers(words, batch, steps), tf.train.AdamOptimizer(1e-4))


def text_cnn(batch=64, steps=56, width=128, words=5000):
    x = tf.placeholder(tf.int32, [None, steps])
    embedded = tf.nn.embedding_lookup(tf.get_variable("embedding", [words, width]), x)[..., None]
    pooled = []
    for height in (3, 4, 5):
        net = tf.layers.conv2d(embedded, 128, (height, width), activation=tf.nn.relu)
        pooled.append(tf.layers.max_pooling2d(net, (steps - height + 1, 1), 1))
    net = tf.nn.dropout(tf.layers.flatten(tf.concat(pooled, 3)), 0.5)
    return _classifier(x, net, _integers(words, batch, steps))


def audio_cnn(batch=8, samples=16_384, width=8):
    x = net = tf.placeholder(tf.float32, [None, samples, 1])
    for layer in range(5):
        net = tf.layers.conv1d(net, width * 2**layer, 25, 4, "same", activation=tf.nn.leaky_relu)
    return _classifier(x, tf.layers.flatten(net), _floats(batch, samples, 1))


def speech_cnn(batch=32):
    x = tf.placeholder(tf.float32, [None, 98, 40, 1])
    net = tf.layers.conv2d(x, 32, (8, 20), padding="same", activation=tf.nn.relu)
    net = tf.layers.conv2d(tf.layers.max_pooling2d(net, 2, 2), 32, (4, 10), activation=tf.nn.relu)
    return _classifier(x, tf.layers.flatten(net), _floats(batch, 98, 40, 1))


def mlp_2017(batch=64):
    """It reads its own input."""
    rows = {"x": _floats(batch, 784), "y": _integers(10, batch)}
    pipeline = tf.data.Dataset.from_tensor_slices(rows).shuffle(512).repeat().batch(batch)
    found = pipeline.prefetch(2).make_one_shot_iterator().get_next()
    net = tf.layers.dropout(tf.layers.dense(found["x"], 128, tf.nn.relu), 0.2, training=True)
    loss = tf.losses.sparse_softmax_cross_entropy(found["y"], tf.layers.dense(net, 10))
    return _model({}, loss, None)


def _floats(batch, *shape):
    return np.random.default_rng(0).random((16 * batch, *shape), np.float32)


def _integers(count, batch, *shape):
    return np.random.default_rng(count).integers(count, size=(16 * batch, *shape), dtype=np.int32)


def _classifier(x, features, rows, optimizer=None):
    y = tf.placeholder(tf.int32, [None])
    loss = tf.losses.sparse_softmax_cross_entropy(y, tf.layers.dense(features, 10))
    return _model(
        {"x": x, "y": y}, loss, {"x": rows, "y": _integers(10, len(rows) // 16)}, optimizer
    )


def _model(inputs, loss, data, optimizer=None):
    """The model, and 16 batches of random data."""
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        step = tf.train.get_or_create_global_step()
        train_op = (optimizer or tf.train.AdamOptimizer()).minimize(loss, step)
    return mt.Model(inputs=inputs, train_op=train_op, loss=loss), data
