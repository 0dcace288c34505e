"""Stock's faults in the loop, mended."""

import contextlib
import os
import threading

import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from tests.support import Acts, Asks, classifier, counter, raises

v1 = tf.compat.v1
Session = mt.MonitoredTrainingSession


def until_stopped(sess, net):
    steps = 0
    while not sess.should_stop():
        sess.run(net.train_op, {net.x: 1.0})
        steps += 1
    return steps


class OwnStop(v1.train.StopAtStepHook):
    pass


@pytest.mark.parametrize("stop", [v1.train.StopAtStepHook, OwnStop, mt.hooks.StopAtStepHook])
def test_a_finished_job_takes_no_step_but_answers_for_its_step(graph, tmp_path, stop):
    net = counter()
    for before, expected in ((0, 3), (3, 0)):
        with Session(checkpoint_dir=tmp_path, hooks=[stop(last_step=3)]) as sess:
            assert sess.run(net.step) == before
            assert until_stopped(sess, net) == expected
            assert sess.step == sess.run_without_hooks(net.total) == 3
            with pytest.raises(RuntimeError, match="after should_stop"):
                sess.run(net.train_op, {net.x: 1.0})


def test_request_stop_and_stop_reason(graph):
    net = counter()
    with Session(hooks=[v1.train.StopAtStepHook(last_step=2)]) as sess:
        assert sess.stop_reason is None
        until_stopped(sess, net)
    assert sess.stop_reason == "last_step"
    with Session() as sess:
        sess.request_stop()
        assert (sess.should_stop(), sess.stop_reason) == (True, "requested")


def reading(count):
    return v1.data.make_one_shot_iterator(tf.data.Dataset.range(count)).get_next()


def test_the_end_of_the_training_input_ends_training(graph):
    step = v1.train.get_or_create_global_step()
    train_op = step.assign_add(reading(4) * 0 + 1)
    with Session() as sess:
        while True:
            sess.run(train_op)
    assert (sess.step, sess.stop_reason) == (4, "end_of_data")


@pytest.mark.parametrize("where", ["hook's fetch", "hook's code", "side run", "run without hooks"])
def test_the_end_of_any_other_input_is_an_error(graph, where):
    net, other = counter(), reading(2)
    train_op = tf.group(net.train_op, reading(100))
    hooks = {"hook's fetch": [Asks(other)], "hook's code": [Acts(3, raises(StopIteration()))]}
    ends = (tf.errors.OutOfRangeError, StopIteration)
    with pytest.raises(ends), Session(hooks=hooks.get(where)) as sess:
        for _ in range(9):
            sess.run(train_op, {net.x: 1.0})
            if where not in hooks:
                (sess.run if where == "side run" else sess.run_without_hooks)(other)


@pytest.mark.parametrize("sizes", [(3, 100), (100, 3)])
def test_with_a_feedable_iterator_only_the_training_handle_ends_training(graph, sizes):
    handle = v1.placeholder(tf.string, ())
    item = v1.data.Iterator.from_string_handle(handle, tf.int64, []).get_next()
    train_op = v1.train.get_or_create_global_step().assign_add(item * 0 + 1)
    iterators = [v1.data.make_one_shot_iterator(tf.data.Dataset.range(n)) for n in sizes]
    handles = [iterator.string_handle() for iterator in iterators]
    with contextlib.suppress(tf.errors.OutOfRangeError), Session() as sess:
        training, validation = sess.run(handles)
        while True:
            sess.run(train_op, {handle: training})
            sess.run(item, {handle: validation})
    assert sess.stop_reason == ("end_of_data" if sizes[0] == 3 else "error")


def feeds_for(model):
    return {model.inputs["x"]: np.ones((1, 4)), model.inputs["y"]: [0]}


def test_a_train_op_that_never_advances_the_step_is_found_at_once(graph):
    model = classifier(advance=False)
    with Session(hooks=[v1.train.StopAtStepHook(last_step=5)]) as sess:
        before = sess.run(v1.trainable_variables())
        with pytest.raises(mt.UsageError, match="Pass global_step"):
            sess.run(model.train_op, feeds_for(model))
        np.testing.assert_equal(sess.run(v1.trainable_variables()), before)


def test_without_a_stop_hook_such_a_loop_runs_and_is_saved(graph, tmp_path, caplog):
    model = classifier(advance=False)
    with Session(checkpoint_dir=tmp_path) as sess:
        sess.run(model.train_op, feeds_for(model))
        trained = sess.run("net/w1/Read/ReadVariableOp:0")
    assert "nothing in the graph advances the step" in caplog.text
    np.testing.assert_equal(tf.train.load_variable(str(tmp_path), "net/w1"), trained)


def test_two_optimisers_that_both_advance_the_step_are_found_at_once(graph):
    model = classifier()
    second = v1.train.GradientDescentOptimizer(0.1).minimize(model.loss, v1.train.get_global_step())
    with Session(hooks=[v1.train.StopAtStepHook(last_step=5)]) as sess:
        with pytest.raises(mt.UsageError, match="2 times"):
            sess.run([model.train_op, second], feeds_for(model))
        sess.run(second, feeds_for(model))
        assert sess.step == 1


def test_a_step_fetched_beside_the_train_op_is_the_new_one(graph):
    net = counter()
    hook = Asks(net.step)
    with Session(hooks=[hook]) as sess:
        steps = [sess.run([net.train_op, net.step], {net.x: 1.0})[1] for _ in range(50)]
    assert steps == hook.results == list(range(1, 51))


def test_a_recovery_reports_its_rollback_and_gives_step_functions_the_new_session(
    graph, tmp_path, caplog
):
    net = counter()
    hooks = [Acts(7, lambda: failures and raises(failures.pop())())]
    failures = [tf.errors.UnavailableError(None, None, "the server went away")]

    def step_fn(step_context):
        step_context.session.run(net.total)
        step_context.run_with_hooks(net.train_op, {net.x: 1.0})

    with Session(checkpoint_dir=tmp_path, save_checkpoint_steps=5, hooks=hooks) as sess:
        while sess.step < 10:
            sess.run_step_fn(step_fn)
        assert sess.run(net.total) == 10
    assert "from step 7 to step 5" in caplog.text


@pytest.mark.parametrize(
    ("saves", "message"), [(True, "Gave up after 5"), (False, "no checkpoint")]
)
def test_retries_end_and_never_restart_in_silence(graph, tmp_path, saves, message):
    net = counter()
    hooks = [Acts(3, raises(tf.errors.AbortedError(None, None, "again")))]
    directory = tmp_path if saves else None
    with (
        pytest.raises(mt.RecoveryError, match=f"{message}.*AbortedError: again"),
        Session(checkpoint_dir=directory, hooks=hooks) as sess,
    ):
        until_stopped(sess, net)


def test_writers_are_closed(graph, tmp_path):
    net = counter()

    def run(name):
        hooks = [v1.train.StepCounterHook(output_dir=str(tmp_path / f"{name}-own"))]
        with Session(checkpoint_dir=tmp_path / name, hooks=hooks) as sess:
            sess.run(net.train_op, {net.x: 1.0})
        return threading.active_count(), len(os.listdir("/proc/self/fd"))

    first = run("a")
    assert run("b") <= first
