"""Keras models, mended graphs and exports, as users meet them."""

import os
import pathlib
import re
import runpy
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from tests.support import config

v1 = tf.compat.v1
EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
RNG = np.random.default_rng(0)
DATA = {"x": RNG.normal(3, 1, (50, 4)), "y": RNG.integers(0, 2, 50)}


def printed_by(example, capsys, *args):
    runpy.run_path(str(EXAMPLES / example))["main"](*args)
    return [float(number) for number in re.findall(r": (\d\.\d+)$", capsys.readouterr().out, re.M)]


@pytest.mark.keras_3
def test_the_keras_model_example(capsys):
    ours, in_keras = printed_by("keras_model.py", capsys)[-2:]
    assert ours == in_keras > 0.95


@pytest.mark.keras_3
def test_the_keras_layers_example(capsys):
    assert printed_by("keras_layers.py", capsys)[-1] > 0.95


@pytest.mark.keras_3
def test_the_export_example(capsys, tmp_path):
    assert printed_by("export.py", capsys, str(tmp_path))[-1] == 0.25


class Noisy(keras.Model):
    """It draws noise in inference too, which must not move training's seeds on."""

    def __init__(self):
        super().__init__()
        self.norm, self.dropout = keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)
        self.head = keras.layers.Dense(1, "sigmoid")

    def call(self, x, training=False):
        return self.head(self.dropout(self.norm(x), training=True))


def trainer(**options):
    build = mt.Model.from_keras(
        Noisy, loss="binary_crossentropy", optimizer=keras.optimizers.SGD(0.1, 0.9), metrics=["auc"]
    )
    return mt.Trainer(build, mt.Config(seed=0, batch_size=16, progress=False, **options))


@pytest.mark.keras_3
def test_a_keras_run_resumes_exactly_whatever_is_evaluated(tmp_path):
    straight = trainer(last_step=9)
    straight.train(DATA)
    for last_step in (4, 9):
        trainer(last_step=last_step, run_dir=tmp_path, eval_every_steps=2).train(DATA, DATA)
    reopened = trainer(run_dir=tmp_path)
    np.testing.assert_equal(reopened.variables(), straight.variables())
    np.testing.assert_equal(
        reopened.keras_model().get_weights(), straight.keras_model().get_weights()
    )
    assert reopened.evaluate(DATA) == reopened.evaluate(DATA)


@pytest.mark.keras_3
def test_keras_layers_called_directly_are_mended(caplog):
    def build():
        x = v1.placeholder(tf.float32, [None, 4])
        hidden = keras.layers.BatchNormalization(momentum=0.5)(x, training=True)
        loss = tf.reduce_mean(keras.layers.Dropout(0.5)(hidden, training=True) ** 2)
        return mt.Model(
            inputs={"x": x}, train_op=v1.train.AdamOptimizer().minimize(loss), loss=loss
        )

    mended = mt.Trainer(build, mt.Config(last_step=20, progress=False))
    mended.train({"x": DATA["x"]})
    values = {name.rpartition("/")[2]: value for name, value in mended.variables().items()}
    np.testing.assert_allclose(values["moving_mean"], DATA["x"].mean(axis=0), rtol=1e-4)
    assert values["seed_generator_state"][1] == 20
    assert "now run with each step" in caplog.text


LEGACY = """
import gc, os, sys, weakref
if "TF_USE_LEGACY_KERAS" not in os.environ:
    sys.modules["tf_keras"] = None  # TensorFlow 2.15 needs no extra.
import numpy as np, tensorflow as tf
import monitrain as mt
v1 = tf.compat.v1
v1.disable_v2_behavior()
graphs = []

def build():
    x, training = v1.placeholder(tf.float32, [None, 3, 2]), v1.placeholder(tf.bool, [])
    graphs.append(weakref.ref(x.graph))
    hidden = v1.layers.batch_normalization(x, training=training, momentum=0.0)
    _, state = v1.nn.dynamic_rnn(v1.nn.rnn_cell.GRUCell(2), hidden, dtype=tf.float32)
    result = v1.layers.dense(v1.layers.dropout(state, training=training), 1)
    loss = tf.reduce_mean((result - 1) ** 2)
    train_op = v1.train.AdamOptimizer().minimize(loss)
    return mt.Model(inputs={"x": x}, train_op=train_op, loss=loss, training=training)

def trained(build, data, **options):
    trainer = mt.Trainer(build, mt.Config(last_step=2, seed=0, progress=False, **options))
    trainer.train(data)
    return trainer

x = np.full((4, 3, 2), 5.0)
first, again = (trained(build, {"x": x}, freeze=["gru_cell"]).variables() for _ in range(2))
np.testing.assert_equal(first, again)
assert first["batch_normalization/moving_mean"].tolist() == [5, 5]
assert "dense/kernel/Adam" in first and "rnn/gru_cell/gates/kernel/Adam" not in first
gc.collect(), gc.collect()
assert not any(graph() for graph in graphs)
"""

KERAS_3 = """
import keras, numpy as np, pytest, tensorflow as tf
import monitrain as mt

def make():
    layers = keras.layers
    return keras.Sequential([layers.GRU(2, dropout=0.5), layers.BatchNormalization()])

def trained():
    options = {"optimizer": keras.optimizers.Adam(0.3), "metrics": [keras.metrics.R2Score()]}
    build = mt.Model.from_keras(make, loss="mse", **options)
    trainer = mt.Trainer(build, mt.Config(last_step=2, seed=0, progress=False))
    trainer.train(data)
    return trainer

x = np.random.default_rng(0).normal(size=(4, 3, 2))
data = {"x": x, "y": x[:, 0]}
expected = trained().evaluate(data)
tf.compat.v1.disable_v2_behavior()
trainer = trained()
assert trainer.evaluate(data) == pytest.approx(expected)
with pytest.raises(mt.UsageError, match="turned eager mode off"):
    trainer.keras_model()
"""


@pytest.mark.parametrize(
    "script", [LEGACY, pytest.param(KERAS_3, marks=pytest.mark.keras_3)], ids=["v1", "keras 3"]
)
def test_layers_with_v2_behaviour_off(script):
    legacy = {} if keras.__version__.startswith("2.") else {"TF_USE_LEGACY_KERAS": "1"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=os.environ | legacy, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-3000:]


@pytest.mark.keras_3
def test_dropout_is_compiled_and_keeps_its_masks():
    def make():
        layers = keras.layers
        hidden = [layers.Dense(8, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.5)]
        return keras.Sequential([*hidden, layers.Dense(1)])

    build = mt.Model.from_keras(make, loss="mse", optimizer=keras.optimizers.SGD(1e-3))
    data = {name: column[:48] for name, column in DATA.items()}
    plan = mt.Trainer(build, config(last_step=10**6)).check(data).plan
    assert plan.path == "xla"
    fast, plain = (
        mt.Trainer(build, config(last_step=plan.first_step + 60, fast=fast))
        for fast in (True, False)
    )
    assert (fast.train(data).path, plain.train(data).path) == ("xla", "step")
    for name, expected in plain.variables().items():
        np.testing.assert_allclose(fast.variables()[name], expected, atol=1e-5, err_msg=name)


def test_only_a_keras_model_becomes_one():
    def build():
        return mt.Model(inputs={}, train_op=tf.Variable(0.0).assign_add(1.0))

    with pytest.raises(mt.UsageError, match="from_keras"):
        mt.Trainer(build).keras_model()


def test_a_step_that_the_build_lists_itself_can_be_asked_for():
    def build():
        step = tf.Variable(0, trainable=False, name="global_step")
        tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys.GLOBAL_STEP, step)
        return mt.Model(inputs={}, train_op=tf.compat.v1.train.get_global_step().assign_add(1))

    assert mt.Trainer(build, config(last_step=3)).train().step == 3


def test_nested_inputs_train_evaluate_predict_and_export(tmp_path):
    def build():
        a, b, y = (tf.compat.v1.placeholder(tf.float32, [None]) for _ in range(3))
        guess = tf.Variable(0.0) * (a - b)
        loss = tf.reduce_mean((guess - y) ** 2)
        return mt.Model(
            inputs={"pair": [a, {"b": b}], "y": y},
            train_op=tf.compat.v1.train.GradientDescentOptimizer(0.5).minimize(loss),
            loss=loss,
            outputs={"guess": guess},
        )

    a, b = np.float32([3, 1]), np.float32([2, 2])
    features = {"pair": [a, {"b": b}]}
    data = features | {"y": 4 * (a - b)}
    trainer = mt.Trainer(build, config())
    assert trainer.train(data, data).metrics == trainer.evaluate([data]) == {"loss": 0}
    assert list(trainer.predict(features)["guess"]) == [4, -4]
    assert list(trainer.predict({"pair/0": a, "pair/1/b": b})["guess"]) == [4, -4]
    served = tf.saved_model.load(trainer.export(tmp_path / "export")).signatures["serving_default"]
    given = {"pair/0": tf.constant(a), "pair/1/b": tf.constant(b)}
    assert list(served(**given)["guess"]) == [4, -4]
