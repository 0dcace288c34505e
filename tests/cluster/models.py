"""Models, data and hooks for the tests of clusters."""

import importlib.metadata
import time

import numpy as np
import tensorflow as tf

import monitrain as mt
from tests.cluster.stage import task_name

v1 = tf.compat.v1


def tally(size=600):
    """Its variable counts how often each example was trained on."""
    row = v1.placeholder(tf.int32, [None], name="row")
    seen = v1.get_variable("seen", initializer=tf.zeros([size]))
    steps = v1.get_variable("steps", initializer=0.0)
    updates = [seen.assign_add(tf.reduce_sum(tf.one_hot(row, size), 0)), steps.assign_add(1.0)]
    with tf.control_dependencies(updates):
        train_op = tf.group(v1.train.get_global_step().assign_add(1))
    return mt.Model(inputs={"row": row}, train_op=train_op, loss=tf.reduce_sum(seen))


def rows(size=600):
    return {"row": np.arange(size, dtype=np.int32)}


class Trace(mt.hooks.Hook):
    """Appends each step to a file named after the task, and takes its time until told to hurry."""

    def __init__(self, directory, pause=0.0):
        self.path, self.pause = directory / f"{task_name()}.steps", pause

    def after_run(self, run_context, run_values):
        with self.path.open("a") as file:
            print(self.run.step, file=file)
        time.sleep(0 if self.path.with_name("hurry").exists() else self.pause)


def traced(directory, name):
    path = directory / f"{name}.steps"
    return list(map(int, path.read_text().split())) if path.exists() else []


def text_model(resource=True, tape=False):
    """Sparse and dense gradients, clipped together, so they must be averaged before the clip."""
    words = v1.placeholder(tf.int32, [None, 3], name="words")
    y = v1.placeholder(tf.float32, [None], name="y")
    with v1.variable_scope("net", use_resource=resource):
        table = v1.get_variable("table", [20, 4])
        w, b = v1.get_variable("w", [4]), v1.get_variable("b", initializer=0.0)
    with tf.GradientTape() as recorder:
        hidden = tf.tanh(tf.reduce_sum(tf.nn.embedding_lookup(table, words), 1))
        errors = tf.reduce_sum(hidden * w, 1) + b - y
        loss = tf.reduce_mean(errors**2) + 0.01 * tf.nn.l2_loss(w)
    weights = [table, w, b]
    gradients = recorder.gradient(loss, weights) if tape else tf.gradients(loss, weights)
    clipped, _ = tf.clip_by_global_norm(gradients, 0.5)
    step = v1.train.get_global_step()
    optimizer = v1.train.MomentumOptimizer(0.1, 0.9)
    with tf.control_dependencies([loss]):  # Or the loss might read a ref variable's new value.
        train_op = optimizer.apply_gradients(zip(clipped, weights, strict=True), step)
    metrics = {"error": tf.reduce_mean(tf.abs(errors))}
    return mt.Model(inputs={"words": words, "y": y}, train_op=train_op, loss=loss, metrics=metrics)


def sentences(count=53):
    rng = np.random.default_rng(0)
    words = rng.integers(0, 20, (count, 3)).astype(np.int32)
    return {"words": words, "y": rng.normal(size=count).astype(np.float32)}


HAS_KERAS_3 = not importlib.metadata.version("keras").startswith("2.")


def keras_classifier(normalise=False):
    import keras

    def make():
        middle = [keras.layers.BatchNormalization()] if normalise else []
        return keras.Sequential(
            [keras.Input([4]), keras.layers.Dense(5, "tanh"), *middle, keras.layers.Dense(3)]
        )

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    optimizer = keras.optimizers.Adam(0.01, global_clipnorm=0.3)
    return mt.Model.from_keras(make, loss=loss, optimizer=optimizer, metrics=["accuracy"])


def assert_alike(first, second):
    """Two `(Result, variables)` pairs are the same, to rounding."""
    assert first[0].step == second[0].step and first[1].keys() == second[1].keys()
    for name, value in first[1].items():
        np.testing.assert_allclose(value, second[1][name], atol=2e-5, err_msg=name)
    for name, points in first[0].history.items():
        np.testing.assert_allclose(points, second[0].history[name], atol=2e-5, err_msg=name)


class Placement(mt.hooks.Hook):
    """Notes where the ops of one step really ran."""

    def begin(self):
        self.devices = {}

    def before_run(self, run_context):
        options = None if self.devices else v1.RunOptions(output_partition_graphs=True)
        return v1.train.SessionRunArgs([], options=options)

    def after_run(self, run_context, run_values):
        for graph in run_values.run_metadata.partition_graphs:
            self.devices |= {node.name: (node.op, node.device) for node in graph.node}
