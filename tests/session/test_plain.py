"""`mt.Session` is a `tf.Session` that checks feeds, and adds nothing to the program."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from monitrain.session import InteractiveSession, MonitoredSession
from tests.support import counter

v1 = tf.compat.v1


def old_program(session_class, directory):
    """Adds ops between runs, leans on the default session, saves, and has no global step."""
    with tf.Graph().as_default() as graph, session_class() as session:
        v1.set_random_seed(3)
        x = v1.placeholder(tf.float32, [None, 3])
        w = v1.get_variable("w", [3], use_resource=False)
        loss = tf.reduce_mean(tf.nn.dropout(x * w, 0.5) ** 2)
        train_op = v1.train.AdamOptimizer(0.1).minimize(loss)
        v1.global_variables_initializer().run()
        feeds = {x: np.arange(12).reshape(4, 3)}
        losses = [session.run([train_op, loss], feeds)[1] for _ in range(5)]
        losses.append((loss * 2).eval(feeds))
        saver = v1.train.Saver()
        path = saver.save(session, str(directory / "model"))
        w.load([0, 0, 0])
        saver.restore(session, path)
        called = session.make_callable(loss, [x])(feeds[x])
        return losses, w.eval().tolist(), called, [op.name for op in graph.get_operations()]


def test_it_gives_stocks_numbers_and_adds_no_op(tmp_path):
    assert old_program(mt.Session, tmp_path) == old_program(v1.Session, tmp_path)


@pytest.mark.parametrize("session_class", [mt.Session, InteractiveSession])
def test_a_bad_run_is_refused_before_it_changes_anything(graph, session_class):
    model, other = counter(), v1.placeholder(tf.float32, (), name="other")
    session = session_class()
    session.run(v1.global_variables_initializer())
    with pytest.raises(mt.MissingFeedError, match="other:0"):
        session.run([model.train_op, other + 1], {model.x: 1.0})
    assert session.run([model.total, model.step]) == [0, 0]
    session.close()


def test_warn_is_the_way_past_a_refusal(graph, caplog):
    x = v1.placeholder(tf.int32, ())
    with mt.Session() as session, pytest.raises(mt.FeedValueError):
        session.run(x + 1, {x: np.float32(1.5)})
    with mt.Session(check_feeds="warn") as session:
        assert session.run(x + 1, {x: np.float32(1.5)}) == 2
    assert x.name in caplog.text


def test_queue_runners_and_the_end_of_input_work(graph):
    numbers = v1.train.range_input_producer(5, num_epochs=2, shuffle=False).dequeue()
    with mt.Session() as session:
        session.run(v1.local_variables_initializer())
        coord = v1.train.Coordinator()
        threads = v1.train.start_queue_runners(session, coord)
        assert [session.run(numbers) for _ in range(10)] == [*range(5)] * 2
        with pytest.raises(tf.errors.OutOfRangeError):
            session.run(numbers)
        coord.request_stop()
        coord.join(threads)


def test_a_session_that_is_dropped_is_freed_at_once(graph):
    session = mt.Session()
    assert session.run(tf.constant(1) + 1) == 2
    alive = weakref.ref(session)
    gc.disable()
    try:
        del session
        assert alive() is None
    finally:
        gc.enable()


def test_a_monitored_session_leaves_restoring_to_its_creator(graph, tmp_path):
    model = counter()
    saver = v1.train.Saver()
    with v1.Session() as session:
        session.run([model.total.assign(7.0), model.step.assign(2)])
        path = saver.save(session, str(tmp_path / "chosen"))
    creator = v1.train.ChiefSessionCreator(checkpoint_filename_with_path=path)
    with MonitoredSession(creator, [v1.train.StopAtStepHook(num_steps=3)]) as session:
        while not session.should_stop():
            session.run(model.train_op, {model.x: 1.0})
        assert (session.step, session.run_without_hooks(model.total)) == (5, 10)
