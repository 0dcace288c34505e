"""A short version of benchmarks/repeated_runs.py."""

import gc
import random
import sys
import weakref

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import monitrain as mt
from benchmarks.repeated_runs import first_compiled_step, plain, run_once, same, usage, with_keras
from monitrain.builtin import models
from monitrain.builtin.datasets import load_data


def custom_gradient(input_shape, num_classes):
    """TensorFlow registers such a gradient for ever, and this one holds its graph."""

    @tf.custom_gradient
    def halved(z):
        return tf.identity(z), lambda upstream: upstream * tf.ones_like(z) / 2

    x, training = models.placeholders(input_shape)
    logits = models.mlp_body(x, num_classes, hidden=[], dropout=0, training=training)
    return models.classifier(x, halved(logits), training=training, learning_rate=0.01)


def left_behind():
    gc.collect()
    graphs = sum(issubclass(type(each), tf.Graph | tf.Session) for each in gc.get_objects())
    _, threads, descriptors = usage()
    return np.array([graphs, threads, descriptors, len(tf.io.gfile.glob("ram://*"))])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("build", "compiled"),
    [
        (plain, False),
        (plain, True),
        pytest.param(with_keras, False, marks=pytest.mark.keras_3),
        (custom_gradient, False),
    ],
)
def test_a_run_leaves_nothing_behind_and_the_last_equals_the_first(tmp_path, build, compiled):
    steps = 5 + (first_compiled_step(build) if compiled else 0)
    first = run_once(build, steps, tmp_path / "first")
    before = left_behind()
    run_once(build, 5, None)
    last = run_once(build, steps, tmp_path / "last")
    assert list(np.maximum(left_behind() - before, 0)) == [0, 0, 0, 0]
    assert same(first, last)


def test_the_data_is_free_without_a_full_collection():
    train, test = ({k: v.copy() for k, v in part.items()} for part in load_data("digits"))
    watched = [weakref.ref(train["x"]), weakref.ref(test["x"])]
    gc.disable()
    try:
        mt.Trainer(plain, mt.Config(last_step=2, progress=False)).train(train, eval_data=test)
        del train, test
        assert [ref() is None for ref in watched] == [True, True]
    finally:
        gc.enable()


@pytest.mark.keras_3
def test_the_users_graph_keras_model_and_generators_are_untouched():
    rows = np.ones((1, 2), "float32")
    theirs = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    theirs.compile("sgd", "mse")
    predicted = theirs.predict_on_batch(rows)
    number = int(keras.layers.Dense(1).name.rpartition("_")[2])
    generators = random.getstate(), str(np.random.get_state())
    with tf.Graph().as_default() as graph, tf.Session() as session:
        variable = tf.get_variable("hidden1/kernel", initializer=3.0)
        session.run(variable.initializer)
        definition = graph.as_graph_def()
        for build in (plain, with_keras):
            run_once(build, 5, None)
        assert graph.as_graph_def() == definition
        assert (tf.get_default_graph(), tf.get_default_session()) == (graph, session)
        assert session.run(variable + 1) == 4
    assert (random.getstate(), str(np.random.get_state())) == generators
    assert keras.layers.Dense(1).name == f"dense_{number + 1}"
    assert theirs.predict_on_batch(rows) == predicted
    theirs.train_on_batch(rows, predicted + 1)
    assert theirs.predict_on_batch(rows) > predicted
