"""However the step starts and is advanced, stops and logs fall where a plain loop puts them."""

import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from tests.support import Asks, Sees, config

v1 = tf.compat.v1
DATA = {"x": np.ones(64, np.float32)}


def build(advance, start=0, resource=True, hooks=lambda step: ()):
    """`batches` counts the runs of the train op, and the loss is the number before the run."""
    collections = [v1.GraphKeys.GLOBAL_VARIABLES, v1.GraphKeys.GLOBAL_STEP]
    first = tf.constant(start, tf.int64)
    step = v1.Variable(
        first, False, collections=collections, name="global_step", use_resource=resource
    )
    x = v1.placeholder(tf.float32, [None])
    batches = v1.get_variable("batches", initializer=0, trainable=False)
    loss = tf.cast(batches.read_value(), tf.float32) + 0 * tf.reduce_sum(x)
    with tf.control_dependencies([loss]):
        count = batches.assign_add(1)
    with tf.control_dependencies([count]):
        train_op = tf.group(count, advance(step, count, x))
    metrics = {"size": tf.cast(tf.size(x), tf.float32)}
    return mt.Model(
        inputs={"x": x}, train_op=train_op, loss=loss, metrics=metrics, hooks=hooks(step)
    )


def train(last_step, every, *hooks, run_dir=None, **params):
    options = config(run_dir, last_step=last_step, log_every_steps=every)
    trainer = mt.Trainer(build, options, params=params, hooks=hooks)
    result = trainer.train(DATA)
    logged = [step for step, _ in result.history["train/size"]]
    return result.step, int(trainer.variables()["batches"]), logged


def nothing(step, count, x):
    return tf.no_op()


def every_third(step, count, x):
    if not hasattr(step, "handle"):  # Today's `cond` takes no reference variable.
        return step.assign_add(tf.cast(tf.equal(count % 3, 0), tf.int64))
    return tf.cond(tf.equal(count % 3, 0), lambda: tf.group(step.assign_add(1)), tf.no_op)


ADVANCES = {
    "assign_add": (lambda step, count, x: step.assign_add(1), (10, 10, [4, 8, 10])),
    "assign": (lambda step, count, x: step.assign(step + 1), (10, 10, [4, 8, 10])),
    "by the Trainer": (nothing, (10, 10, [4, 8, 10])),
    "by three": (lambda step, count, x: step.assign_add(3), (12, 4, [6, 9, 12])),
    "to a computed value": (
        lambda step, count, x: step.assign(tf.cast(count * 2, tf.int64)),
        (10, 5, [4, 8, 10]),
    ),
    "under a condition": (every_third, (10, 30, [4, 8, 10])),
}


@pytest.mark.parametrize("resource", [True, False])
@pytest.mark.parametrize("name", ADVANCES)
def test_any_assignment_may_advance_it(name, resource):
    advance, expected = ADVANCES[name]
    assert train(10, 4, advance=advance, resource=resource) == expected


@pytest.mark.parametrize("start", [-3, 1, 1000])
def test_it_may_start_anywhere(start, tmp_path, caplog):
    sees = Sees(every_steps=2)
    found = train(start + 6, 100, sees, run_dir=tmp_path, advance=nothing, start=start)
    assert found[:2] == (start + 6, 6)
    assert sees.steps == [step for step in range(start + 1, start + 7) if step % 2 == 0]
    assert train(start + 9, 100, run_dir=tmp_path, advance=nothing, start=start)[:2] == (
        start + 9,
        9,
    )
    assert not caplog.records


class Runs(v1.train.SessionRunHook):
    """Makes a run of its own before or after each of the runs that `when` picks."""

    def __init__(self, op, moment, when=lambda call: True):
        self.op, self.moment, self.when, self.calls = op, moment, when, 0

    def before_run(self, run_context):
        self.calls += 1
        if self.moment == "before" and self.when(self.calls):
            run_context.session.run(self.op)

    def after_run(self, run_context, run_values):
        if self.moment == "after" and self.when(self.calls):
            run_context.session.run(self.op)


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_hook_may_do_the_counting(moment, tmp_path):
    def hooks(step):
        return [Runs(step.assign_add(1), moment)]

    assert train(6, 4, run_dir=tmp_path, advance=nothing, hooks=hooks) == (6, 6, [4, 6])
    assert train(9, 4, run_dir=tmp_path, advance=nothing, hooks=hooks) == (9, 9, [4, 6, 8, 9])


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_hook_may_jump_past_the_last_step(moment):
    def hooks(step):
        return [Runs(step.assign_add(100), moment, lambda call: call == 3)]

    assert train(10, 1, advance=ADVANCES["assign_add"][0], hooks=hooks)[:2] == (103, 3)


def test_an_increment_that_nobody_runs_leaves_the_counting_to_the_trainer():
    def hooks(step):
        return [Runs(step.assign_add(1), "never")]

    assert train(5, 2, advance=nothing, hooks=hooks) == (5, 5, [2, 4, 5])


def test_a_hook_that_starts_counting_late_is_refused():
    def hooks(step):
        return [Runs(step.assign_add(1), "after", lambda call: call % 3 == 0)]

    with pytest.raises(mt.UsageError, match="A hook advanced the global step"):
        train(10, 2, advance=nothing, hooks=hooks)


def test_counting_twice_is_refused_whatever_the_assignment():
    def twice(step, count, x):
        with tf.control_dependencies([step.assign_add(1)]):
            return step.assign(step.read_value() + 1)

    with pytest.raises(mt.UsageError, match="advances the global step 2 times"):
        train(10, 2, advance=twice)


def test_a_queue_runner_may_advance_it():
    def synchronised():
        x = v1.placeholder(tf.float32, [None])
        loss = tf.reduce_mean((v1.get_variable("w", []) - x) ** 2)
        optimizer = v1.train.SyncReplicasOptimizer(v1.train.GradientDescentOptimizer(0.1), 1, 1)
        update = optimizer.minimize(loss, v1.train.get_or_create_global_step())
        count = v1.get_variable("batches", initializer=0, trainable=False).assign_add(1)
        hook = optimizer.make_session_run_hook(True, num_tokens=0)
        return mt.Model(inputs={"x": x}, train_op=tf.group(update, count), loss=loss, hooks=[hook])

    trainer = mt.Trainer(synchronised, config(last_step=7))
    assert (trainer.train(DATA).step, trainer.variables()["batches"]) == (7, 7)


def test_a_session_stops_when_a_hook_has_moved_the_step(graph):
    step = v1.train.get_or_create_global_step()
    idle, runs = tf.no_op(), 0
    hooks = [v1.train.StopAtStepHook(last_step=4), Runs(step.assign_add(1), "after")]
    with mt.MonitoredTrainingSession(hooks=hooks) as session:
        while not session.should_stop():
            session.run(idle)
            runs += 1
    assert (runs, session.step) == (4, 4)


def test_a_hook_may_count_with_a_fetch():
    def hooks(step):
        return [Asks(step.assign_add(1))]

    assert train(2, 1, advance=nothing, hooks=hooks) == (2, 2, [1, 2])
