import dataclasses

import pytest
import tensorflow as tf

import monitrain as mt

v1 = tf.compat.v1


@pytest.fixture
def parts(graph):
    x = v1.placeholder(tf.float32, [None, 2], name="x")
    loss = tf.reduce_mean(x * v1.get_variable("w", [2]))
    train_op = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
    return {"inputs": {"x": x}, "train_op": train_op, "loss": loss}


def elsewhere():
    with tf.Graph().as_default():
        return tf.constant(1.0, name="stray")


EAGER = tf.constant(1.0)
MISTAKES = {
    "needs a train_op": lambda x: {"train_op": None},
    r"needs a train_op, and got \[\]": lambda x: {"train_op": []},
    r"needs a train_op, and got \(\)": lambda x: {"train_op": mt.InOrder([])},
    "needs inputs": lambda x: {"inputs": None},
    "minimize.*not AdamOptimizer": lambda x: {"train_op": v1.train.AdamOptimizer()},
    "inputs must map names": lambda x: {"inputs": [x]},
    r"inputs\['x'\] must be a placeholder": lambda x: {"inputs": {"x": "x:0"}},
    "cannot be fed": lambda x: {"inputs": {"x": tf.Variable(1.0)}},
    "are one tensor": lambda x: {"inputs": {"x": x, "y": x}},
    "loss was computed eagerly": lambda x: {"loss": EAGER},
    r"outputs\['a'\] \(stray:0\) is in a different": lambda x: {"outputs": {"a": elsewhere()}},
    r"not float32\[\?, 2\]. Pass tf.reduce_mean\(loss\)": lambda x: {"loss": x},
    "floating-point": lambda x: {"loss": tf.constant(1)},
    r"metrics\['m'\] must be a mean": lambda x: {"metrics": {"m": "accuracy"}},
    "For a mean": lambda x: {"metrics": {"m": x}},
    "pair.*not NoneType": lambda x: {"metrics": {"m": (x, None)}},
    "would hide loss=": lambda x: {"metrics": {"loss": tf.reduce_mean(x)}},
    "training must be a boolean.*not bool True": lambda x: {"training": True},
    "training must be a boolean.*float32": lambda x: {"training": tf.constant(1.0)},
    r"hooks=\[hook\]": lambda x: {"hooks": v1.train.SessionRunHook()},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_with_its_fix(parts, message):
    with pytest.raises(mt.UsageError, match=message):
        mt.Model(**parts | MISTAKES[message](parts["inputs"]["x"]))


def test_every_kind_of_right_part_is_accepted(parts, graph):
    x, rate = parts["inputs"]["x"], tf.Variable(0.1, trainable=False)
    sparse = v1.sparse_placeholder(tf.float32)
    inputs = {"x": x * 2, "sparse": sparse, "ragged": v1.ragged.placeholder(tf.int32, 1, [])}
    model = mt.Model(
        inputs=inputs,
        train_op=mt.InOrder([{"a": parts["train_op"]}, [rate.assign(0.2), parts["loss"]]]),
        metrics={"loss": v1.metrics.mean(x), "rate": rate, "any": v1.placeholder(tf.float32)},
        outputs={"sparse": sparse},
        training=v1.placeholder(tf.bool),
        hooks=iter([v1.train.SessionRunHook()]),
    )
    assert model.graph is graph
    assert (len(model.runs), len(model.hooks)) == (2, 1)
    assert model.metrics["rate"].dtype == tf.float32


def test_a_training_step_reports_its_own_tower_if_it_has_one(parts):
    model = mt.Model(**parts, metrics={"m": parts["loss"]})
    assert (model.step_loss, model.step_metrics) == (model.loss, model.metrics)
    towers = dataclasses.replace(model, train_loss=parts["loss"] * 2, train_metrics={})
    assert (towers.step_loss, towers.step_metrics) == (towers.train_loss, {})


def test_nested_inputs_are_named_by_their_paths(graph):
    c, h, age = (tf.compat.v1.placeholder(tf.float32) for _ in range(3))
    model = mt.Model(inputs={"state": (c, h), "user": {"age": age}}, train_op=tf.no_op())
    assert model.inputs == {"state/0": c, "state/1": h, "user/age": age}
    with pytest.raises(mt.UsageError, match="both named 'a/0'"):
        mt.Model(inputs={"a": [c], "a/0": h}, train_op=tf.no_op())
