"""Small models, data and hooks that many tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tensorflow as tf
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import monitrain as mt

v1 = tf.compat.v1
ROOT = Path(__file__).parent.parent


def blobs(count=100, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 3, count)
    x = rng.normal(size=(count, 4)) + np.eye(3, 4)[y] * 2
    return {"x": x.astype(np.float32), "y": y.astype(np.int32)}


def classifier(learning_rate=0.05, dropout=0.0, hidden=8, advance=True, resource=True):
    x = v1.placeholder(tf.float32, [None, 4], name="x")
    y = v1.placeholder(tf.int32, [None], name="y")
    training = v1.placeholder_with_default(False, (), name="training")
    with v1.variable_scope("net", use_resource=resource):
        h = tf.tanh(x @ v1.get_variable("w1", [4, hidden]))
        if dropout:
            h = tf.nn.dropout(h, dropout * tf.cast(training, tf.float32))
        logits = h @ v1.get_variable("w2", [hidden, 3])
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
    guess = tf.argmax(logits, 1, tf.int32)
    step = v1.train.get_or_create_global_step()
    return mt.Model(
        inputs={"x": x, "y": y},
        train_op=v1.train.AdamOptimizer(learning_rate).minimize(loss, step if advance else None),
        loss=loss,
        metrics={"accuracy": tf.reduce_mean(tf.cast(tf.equal(guess, y), tf.float32))},
        outputs={"logits": logits},
        training=training,
    )


def counter():
    """A graph whose one weight is the sum of what it was fed."""
    x = v1.placeholder(tf.float32, (), name="x")
    total = v1.get_variable("total", initializer=0.0)
    step = v1.train.get_or_create_global_step()
    with tf.control_dependencies([total.assign_add(x)]):
        train_op = tf.group(step.assign_add(1))
    return SimpleNamespace(x=x, total=total, step=step, train_op=train_op)


def config(run_dir=None, **options):
    return mt.Config(
        **{"run_dir": run_dir, "seed": 0, "batch_size": 16, "progress": False, **options}
    )


def same_bits(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)


def saved_steps(directory):
    state = tf.train.get_checkpoint_state(str(directory))
    return [int(path.rpartition("-")[2]) for path in state.all_model_checkpoint_paths]


def curve_steps(directory, tag):
    """The steps of a curve, as TensorBoard reads it."""
    events = EventAccumulator(str(directory), size_guidance={"tensors": 0})
    events.Reload()
    return [event.step for event in events.Tensors(tag)]


def start_python(code, *args):
    """Run `code` in a process that can import these helpers."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, env=os.environ, text=True, **pipes)


class Asks(v1.train.SessionRunHook):
    """A plain hook that makes the same request on every run and keeps the results."""

    def __init__(self, fetches=None, feed_dict=None, options=None):
        self.args = v1.train.SessionRunArgs(fetches, feed_dict, options)
        self.asked = 0
        self.results = []

    def before_run(self, run_context):
        self.asked += 1
        return self.args

    def after_run(self, run_context, run_values):
        self.results.append(run_values.results)
        self.values = run_values


class Sees(mt.hooks.Hook):
    """Keeps `(step, results)` for each step it is called for."""

    def begin(self):
        self.seen = []

    def after_run(self, run_context, run_values):
        self.seen.append((self.run.step, run_values.results))

    @property
    def steps(self):
        return [step for step, _ in self.seen]


class Acts(mt.hooks.Hook):
    """Calls `action` after one step."""

    def __init__(self, step, action):
        super().__init__(every_steps=step)
        self.action = action

    def after_run(self, run_context, run_values):
        if self.run.step == self.every_steps:
            self.action()


def raises(error):
    def action():
        raise error

    return action
