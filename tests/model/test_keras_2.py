"""Keras 2 layers in a build function: TensorFlow 2.15's own, or those of tf-keras."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from tests.support import config, same_bits

if not keras.__version__.startswith("2."):
    import tf_keras as keras

v1 = tf.compat.v1
DATA = {"x": np.random.default_rng(0).normal(3, 1, (16, 4))}


def around(forward):
    def build():
        x, training = v1.placeholder(tf.float32, [None, 4]), v1.placeholder(tf.bool, [])
        result = forward(x, training)
        loss = tf.reduce_mean(result**2)
        train_op = v1.train.AdamOptimizer(1e-6).minimize(loss)
        return mt.Model(
            inputs={"x": x}, train_op=train_op, loss=loss, outputs={"y": result}, training=training
        )

    return build


def trained(forward, last_step=3, **options):
    trainer = mt.Trainer(around(forward), config(last_step=last_step, **options))
    trainer.train(DATA)
    return trainer


def network(x, training):
    layers = keras.layers
    parts = [layers.BatchNormalization(momentum=0.5), layers.Dropout(0.5), layers.Reshape([2, 2])]
    parts += [layers.GRU(2, dropout=0.5), layers.Dense(1)]
    return keras.Sequential(parts)(x, training=training)


def test_statistics_move_in_training_only_and_a_run_resumes_exactly(tmp_path):
    straight = trained(network)
    assert same_bits(straight.predict(DATA), straight.predict(DATA))
    values = straight.variables()
    mean = values["sequential/batch_normalization/moving_mean"]
    np.testing.assert_allclose(mean, DATA["x"].mean(axis=0) * (1 - 0.5**3), rtol=1e-5)
    keras.layers.Dense(1)
    trained(network, last_step=1, run_dir=tmp_path)
    assert same_bits(trained(network, run_dir=tmp_path).variables(), values)
    kernel = "sequential/dense/kernel"
    assert np.all(trained(network, seed=1).variables()[kernel] != values[kernel])


def test_from_keras_and_call_layer_say_what_they_need():
    with pytest.raises(mt.UsageError, match=r"not make_model\(\)"):
        mt.Model.from_keras(keras.Sequential(), loss="mse", optimizer="sgd")
    build = mt.Model.from_keras(lambda: keras.Sequential(), loss="mse", optimizer="sgd")
    with pytest.raises(mt.UsageError, match=r"needs Keras 3.*TensorFlow 2\.16"):
        mt.Trainer(build, config()).train(DATA)
    with pytest.raises(mt.UsageError, match="Call it directly"):
        mt.call_layer(keras.layers.Dense(1), tf.ones([1, 1]), training=True)


@pytest.mark.parametrize("file", [None, "weights.h5", "checkpoint"])
def test_weights_that_the_function_sets_are_the_first_weights(tmp_path, file):
    def make():
        return keras.Sequential([keras.layers.Dense(1, input_shape=[4], name="body")])

    weights = [np.full((4, 1), 7.0), np.full(1, 8.0)]
    graphs = []

    def forward(x, training):
        graphs.append(weakref.ref(x.graph))
        body = make()
        body.load_weights(tmp_path / file) if file else body.set_weights(weights)
        return keras.layers.Dense(1)(body(x))

    if file:
        with tf.Graph().as_default(), v1.Session():
            saved = make()
            saved.set_weights(weights)
            saved.save_weights(str(tmp_path / file))
    values = trained(forward).variables()
    for name, expected in zip(("body/kernel", "body/bias"), weights, strict=True):
        np.testing.assert_allclose(values[name], expected, atol=1e-4)
    for _ in range(2):  # Finalisers that the first pass runs let go of more.
        gc.collect()
    assert not any(graph() for graph in graphs)
