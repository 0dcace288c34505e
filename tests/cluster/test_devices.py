import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from tests.cluster.models import Placement, assert_alike, keras_classifier, sentences, text_model
from tests.support import blobs, classifier, config

v1 = tf.compat.v1


def trained(build, data, params=None, hooks=(), **options):
    options = config(epochs=2, log_every_steps=2, **options)
    trainer = mt.Trainer(build, options, params=params, hooks=hooks)
    return trainer.train(data, data), trainer.variables()


def looped():
    x = v1.placeholder(tf.float32, [None, 4])
    w = v1.get_variable("w", [4, 4])
    _, h = tf.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, tf.tanh(h @ w)), (0, x))
    loss = tf.reduce_mean((h - 0.5) ** 2)
    train_op = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
    return mt.Model(inputs={"x": x}, train_op=train_op, loss=loss)


@pytest.mark.parametrize(
    ("build", "data", "params"),
    [
        (classifier, blobs(50), None),  # The last batch leaves one device with nothing.
        (text_model, sentences(), {"resource": False}),
        (text_model, sentences(), {"tape": True}),
        pytest.param(keras_classifier, blobs(50), None, marks=pytest.mark.keras_3),
        (looped, {"x": blobs(50)["x"]}, None),
    ],
)
def test_three_devices_give_the_weights_of_one(build, data, params):
    assert_alike(trained(build, data, params), trained(build, data, params, devices=3))


@pytest.mark.parametrize("seed", [None, 1])
def test_each_device_draws_its_own_noise(seed):
    def build():
        x = v1.placeholder(tf.float32, [None, 2])
        w = v1.get_variable("w", initializer=tf.zeros([2]))
        loss = tf.reduce_mean(w * x * tf.random.uniform([tf.shape(x)[0], 1], seed=seed))
        train_op = v1.train.GradientDescentOptimizer(1.0).minimize(loss)
        return mt.Model(inputs={"x": x}, train_op=train_op, loss=loss)

    trainer = mt.Trainer(build, config(last_step=1, batch_size=2, devices=2))
    trainer.train({"x": np.eye(2)})
    first, second = trainer.variables()["w"]
    assert first != second


def test_a_v1_loop_is_copied_whole():
    v1.disable_control_flow_v2()
    try:
        data = {"x": blobs(50)["x"]}
        assert_alike(trained(looped, data), trained(looped, data, devices=2))
    finally:
        v1.enable_control_flow_v2()


def test_each_device_does_its_part_and_a_resume_is_exact(tmp_path):
    placement, params = Placement(), {"dropout": 0.3}
    _, whole = trained(classifier, blobs(), params, [placement], devices=2)
    used = {device[-5:] for op, device in placement.devices.values() if "MatMul" in op}
    assert used == {"CPU:0", "CPU:1"}
    trained(classifier, blobs(), params, devices=2, run_dir=tmp_path, last_step=5)
    _, resumed = trained(classifier, blobs(), params, devices=2, run_dir=tmp_path)
    np.testing.assert_equal(whole, resumed)


@pytest.mark.keras_3
def test_normalisation_statistics_are_updated_once_a_step():
    found = [
        trained(keras_classifier, blobs(), {"normalise": True}, last_step=1, devices=n)
        for n in (1, 2)
    ]
    name = next(name for name in found[0][1] if "moving_mean" in name)
    assert found[0][1][name].any()
    np.testing.assert_allclose(found[0][1][name], found[1][1][name], atol=1e-6)


def regression(reduce=tf.reduce_mean, rows=None, twice=False, manual=False):
    x = v1.placeholder(tf.float32, [rows, 4])
    w = v1.get_variable("w", [4])
    loss = reduce(tf.reduce_sum(x * w, 1) ** 2)
    if twice:
        loss += tf.norm(tf.gradients(loss, w)[0])
    optimizer = v1.train.GradientDescentOptimizer(0.1)
    train_op = w.assign_add(tf.reduce_mean(x, 0)) if manual else optimizer.minimize(loss)
    return mt.Model(inputs={"x": x}, train_op=train_op)


@pytest.mark.parametrize(
    ("params", "complaint"),
    [
        ({"reduce": tf.reduce_sum}, r"Sum_1 \(test_devices.py:\d+\) makes it a sum"),
        ({"reduce": tf.identity}, "makes it a sum"),
        ({"rows": 16}, "'x' is split by rows"),
        ({"twice": True}, "itself computed from variables' gradients"),
        ({"manual": True}, "no gradients to average"),
    ],
)
def test_what_cannot_be_averaged_is_refused(params, complaint):
    with pytest.raises(mt.UsageError, match=complaint):
        mt.Trainer(regression, config(devices=2), params=params).train({"x": blobs(32)["x"]})


def test_a_built_model_is_refused(graph):
    with pytest.raises(mt.UsageError, match="needs a build function"):
        mt.Trainer(classifier(), config(devices=2)).train(blobs())
