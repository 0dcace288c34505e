"""The fast path means the same as the plain one."""

import dataclasses
import itertools
import os
import signal
import threading

import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from monitrain.compiler import plan as compiler_plan
from tests.support import Acts, Asks, Sees, blobs, classifier, config, same_bits

v1 = tf.compat.v1
DATA = blobs(100)


def plan_of(build, data=DATA):
    """The plan of a run that is long enough to be compiled."""
    return mt.Trainer(build, config(last_step=10**6)).check(data).plan


def around(make_loss, optimizer=None):
    def build():
        x, y = v1.placeholder(tf.float32, [None, 4]), v1.placeholder(tf.int32, [None])
        loss = make_loss(x, y)
        train_op = (optimizer or (lambda: v1.train.MomentumOptimizer(0.01, 0.9)))().minimize(loss)
        return mt.Model(inputs={"x": x, "y": y}, train_op=train_op, loss=loss)

    return build


def squared(h):
    return tf.reduce_mean(tf.square(h - 1))


def dense(x, y):
    return squared(x @ v1.get_variable("w", [4, 2]))


def moving_average(x, y):
    mean = v1.get_variable("mean", initializer=tf.zeros(4), trainable=False)
    v1.add_to_collection(
        v1.GraphKeys.UPDATE_OPS, mean.assign_sub(0.1 * (mean - tf.reduce_mean(x, 0)))
    )
    return dense(x - mean, y)


def decayed():
    rate = v1.train.exponential_decay(0.05, v1.train.get_global_step(), 500, 0.5)
    return v1.train.GradientDescentOptimizer(rate)


def fed_rate():
    rate = v1.placeholder(tf.float32, ())
    hook = mt.hooks.FeedHook({rate: lambda step: 0.01 / (1 + step % 7)})
    return dataclasses.replace(classifier(rate), hooks=[hook])


GRAPHS = {
    "dropout": (lambda: classifier(0.001, dropout=0.3), "xla"),
    "decay": (around(dense, decayed), "xla"),
    "moving average": (around(moving_average), "xla"),
    "fed rate": (fed_rate, "xla"),
    "ref variables": (lambda: classifier(resource=False), "xla"),
    "embedding": (around(lambda x, y: squared(tf.gather(v1.get_variable("e", [3, 4]), y))), "xla"),
    "py_func": (
        around(lambda x, y: dense(tf.ensure_shape(v1.py_func(np.tanh, [x], x.dtype), x.shape), y)),
        "step",
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_fast_equals_plain(name):
    build, path = GRAPHS[name]
    plan = plan_of(build)
    assert plan.path == path
    outcomes = []
    for fast in (True, False):
        trainer = mt.Trainer(
            build, config(last_step=plan.first_step + 60, fast=fast, log_every_steps=25)
        )
        result = trainer.train(DATA)
        assert result.path == (path if fast else "step")
        outcomes.append((result.history, trainer.variables()))
    (fast_history, fast), (plain_history, plain) = outcomes
    assert path == "xla" or same_bits(fast, plain)
    for key in plain:
        np.testing.assert_allclose(fast[key], plain[key], rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(fast_history["train/loss"], plain_history["train/loss"], rtol=1e-3)


def test_a_watched_step_sees_the_draws_that_it_trains_on_and_every_step_draws_afresh():
    def build():
        x = v1.placeholder(tf.float32, [None, 4])
        noise = tf.identity(tf.random.uniform(()), name="noise")
        last = v1.get_variable("last", initializer=0.0)
        changes = v1.get_variable("changes", initializer=0.0)
        with tf.control_dependencies([changes.assign_add(tf.abs(tf.sign(noise - last)))]):
            return mt.Model(inputs={"x": x}, train_op=last.assign(noise))

    data = {"x": DATA["x"][:96]}
    plan = plan_of(build, data)
    hook = Sees(every_steps=plan.first_step + 50, fetches="noise:0")
    trainer = mt.Trainer(build, config(last_step=hook.every_steps), hooks=[hook])
    assert trainer.train(data).path == "xla"
    assert hook.seen == [(hook.every_steps, trainer.variables()["last"])]
    assert trainer.variables()["changes"] == hook.every_steps


def test_a_plain_hook_sees_every_step():
    hook = Asks("global_step/Read/ReadVariableOp:0")
    mt.Trainer(classifier, config(last_step=50), hooks=[hook]).train(DATA)
    assert hook.results == list(range(1, 51))


def test_batches_may_vary_in_shape_and_in_columns():
    def build():
        model = classifier()
        return dataclasses.replace(
            model, inputs={**model.inputs, "extra": v1.placeholder_with_default([0.0], [None])}
        )

    sizes = [8, 8, 8, 5, 9, 8, 8, 8, 8, 3] * 3
    batches = [blobs(size, seed) for seed, size in enumerate(sizes)]
    batches[7]["extra"] = np.ones(8)
    trainers = [mt.Trainer(build, config(fast=fast)) for fast in (True, False)]
    assert [trainer.train(batches).step for trainer in trainers] == [30, 30]
    assert same_bits(*(trainer.variables() for trainer in trainers))


def test_data_is_not_read_past_a_step_that_a_hook_watches():
    read = itertools.count(1)
    counts = []

    class Watches(mt.hooks.Hook):
        def after_run(self, run_context, run_values):
            counts.append(taken[-1])

    taken = []
    data = (taken.append(next(read)) or DATA for _ in itertools.count())
    mt.Trainer(classifier, config(last_step=60), hooks=[Watches(every_steps=20)]).train(data)
    assert counts == [20, 40, 60]


def test_a_signal_ends_an_endless_fast_run_with_its_weights_kept():
    timer = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT])
    settings = config(last_step=10**6, log_every_steps=None)
    trainer = mt.Trainer(classifier, settings, hooks=[Acts(1000, timer.start)])
    with pytest.raises(KeyboardInterrupt):
        trainer.train(DATA)
    assert trainer.variables()["global_step"] >= 1000


@pytest.mark.parametrize("demanding", [False, True])
def test_a_plain_hook_leaves_steps_compiled_unless_it_asks_for_much(demanding, monkeypatch):
    monkeypatch.setattr(compiler_plan, "_SECS_SAVED_PER_OP", 1.0)  # Compiles single steps too.

    def train(hooked, fast=True):
        def build():
            model = classifier()
            hook = Asks([model.loss, model.train_op if demanding else model.metrics])
            return dataclasses.replace(model, hooks=[hook] * hooked)

        trainer = mt.Trainer(build, config(last_step=last_step, fast=fast))
        assert (trainer.train(DATA).path == "xla") == (fast and not (hooked and demanding))
        return trainer.variables()

    last_step = plan_of(classifier).first_step + 30
    assert same_bits(train(hooked=True), train(hooked=False, fast=not demanding))
