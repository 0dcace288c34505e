"""A correct stock program does the same in our session."""

import inspect
import threading

import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from tests.support import Asks, blobs, classifier, counter, curve_steps, saved_steps

v1 = tf.compat.v1
stock = v1.train.MonitoredTrainingSession


def in_both(program, tmp_path):
    outcomes = []
    for name, session in (("stock", stock), ("ours", mt.MonitoredTrainingSession)):
        with tf.Graph().as_default():
            v1.set_random_seed(3)
            outcomes.append(program(session, str(tmp_path / name)))
    v1.summary.FileWriterCache.clear()
    np.testing.assert_equal(*outcomes)
    return outcomes[1]


def test_it_takes_stocks_arguments_in_stocks_order():
    theirs = list(inspect.signature(stock).parameters)
    assert list(inspect.signature(mt.MonitoredTrainingSession).parameters)[: len(theirs)] == theirs


@pytest.mark.parametrize("resource", [True, False])
def test_weights_summaries_and_checkpoints_match(tmp_path, resource):
    def program(session, directory):
        model = classifier(dropout=0.3, resource=resource)
        v1.summary.scalar("loss", model.loss)
        feeds = {model.inputs[k]: v for k, v in blobs().items()} | {model.training: True}
        losses = Asks(model.loss)
        hooks = [v1.train.StopAtStepHook(num_steps=25), v1.train.NanTensorHook(model.loss), losses]
        options = {"save_checkpoint_steps": 10, "save_summaries_steps": 10}
        with session(checkpoint_dir=directory, hooks=hooks, **options) as sess:
            assert isinstance(sess, v1.train.MonitoredSession)
            while not sess.should_stop():
                sess.run(model.train_op, feed_dict=feeds)
        weights = tf.train.load_variable(directory, "net/w1")
        return losses.results, weights, saved_steps(directory)

    assert in_both(program, tmp_path)[2] == [0, 10, 20, 25]
    # Stock aims at these steps too, but its read of the step races the update.
    assert curve_steps(tmp_path / "ours", "loss") == [1, 11, 21]


def test_scaffold_and_listeners(tmp_path):
    def program(session, directory):
        net, events = counter(), []
        start = v1.placeholder(tf.float32, ())
        given = v1.get_variable("given", initializer=start)

        class Listener(v1.train.CheckpointSaverListener):
            def begin(self):
                events.append("begin")

            def before_save(self, session, step):
                events.append(("before", step))

            def after_save(self, session, step):
                events.append(("after", tf.train.latest_checkpoint(directory)[-1]))
                return step == 4

            def end(self, session, step):
                events.append(("end", step))

        scaffold = v1.train.Scaffold(
            init_feed_dict={start: 7.0},
            init_fn=lambda scaffold, sess: events.append("init"),
            saver=v1.train.Saver(max_to_keep=2),
        )
        saver = v1.train.CheckpointSaverHook(
            directory, save_steps=2, scaffold=scaffold, listeners=[Listener()]
        )
        with session(scaffold=scaffold, chief_only_hooks=[saver]) as sess:
            while not sess.should_stop():
                value, _ = sess.run([given, net.train_op], {net.x: 1.0})
        return events, value, saved_steps(directory)

    assert in_both(program, tmp_path)[1:] == (7, [2, 4])


def test_queue_runners_feed_the_run_and_end_it(tmp_path):
    def program(session, directory):
        item = v1.train.range_input_producer(5, num_epochs=2, shuffle=False).dequeue()
        seen = []
        with session() as sess:
            while not sess.should_stop():
                seen.append(sess.run(item))
        return seen

    assert in_both(program, tmp_path) == [0, 1, 2, 3, 4] * 2


def test_run_step_fn(tmp_path):
    def program(session, directory):
        net, hook = counter(), Asks()

        def step_fn(step_context):
            if step_context.session.run(net.total) >= 3:
                step_context.request_stop()
            return step_context.run_with_hooks(net.train_op, feed_dict={net.x: 1.0})

        with session(hooks=[hook]) as sess:
            while not sess.should_stop():
                sess.run_step_fn(step_fn)
        return hook.asked

    assert in_both(program, tmp_path) == 3


def test_metadata_is_filled_and_the_callers_options_are_left_alone(graph):
    net = counter()
    options, metadata = v1.RunOptions(timeout_in_ms=60_000), v1.RunMetadata()
    tracer = Asks(options=v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE))
    with mt.MonitoredTrainingSession(hooks=[tracer]) as sess:
        sess.run(net.train_op, {net.x: 1.0}, options, metadata)
    assert metadata.step_stats.dev_stats
    assert options == v1.RunOptions(timeout_in_ms=60_000)


def test_the_graph_is_final_inside_and_open_after(graph):
    counter()
    with mt.MonitoredTrainingSession() as sess:
        assert sess.graph is graph
        assert graph.finalized
    assert not graph.finalized
    with pytest.raises(RuntimeError, match="closed"):
        sess.close()


def test_threads_may_share_a_session(graph, tmp_path):
    net = counter()
    with mt.MonitoredTrainingSession(checkpoint_dir=tmp_path) as sess:

        def work():
            for _ in range(200):
                sess.run(net.train_op, {net.x: 1.0})

        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert sess.run(net.step) == 600


@pytest.mark.parametrize(("stop", "steps"), [({"num_steps": 5}, 5), ({"last_step": 103}, 3)])
def test_a_hook_may_set_the_step_as_the_session_starts(tmp_path, stop, steps):
    def program(session, directory):
        net = counter()
        restore = net.step.assign(100)

        class Restores(v1.train.SessionRunHook):
            def after_create_session(self, session, coord):
                session.run(restore)

        runs = Asks()
        with session(hooks=[Restores(), v1.train.StopAtStepHook(**stop), runs]) as sess:
            while not sess.should_stop():
                sess.run(net.train_op, {net.x: 1.0})
        return runs.asked

    assert in_both(program, tmp_path) == steps


def test_a_loop_that_fetches_batches_and_feeds_them_ends_with_its_data(tmp_path):
    def program(session, directory):
        net = counter()
        batch = v1.data.make_one_shot_iterator(tf.data.Dataset.range(4)).get_next()
        final = v1.train.FinalOpsHook(net.total)
        with session(hooks=[final]) as sess:
            while not sess.should_stop():
                sess.run(net.train_op, {net.x: sess.run(batch)})
        return final.final_ops_values

    assert in_both(program, tmp_path) == 6


def test_a_later_hook_finds_the_final_checkpoint(tmp_path):
    def program(session, directory):
        net, found = counter(), []

        class Exports(v1.train.SessionRunHook):
            def end(self, session):
                found.append(tf.train.load_variable(directory, "total"))

        with session(checkpoint_dir=directory, hooks=[Exports()]) as sess:
            sess.run(net.train_op, {net.x: 2.0})
        return found

    assert in_both(program, tmp_path) == [2]


def test_a_summary_hook_may_serve_two_sessions(tmp_path):
    def program(session, directory):
        net = counter()
        summary = v1.summary.scalar("sum", net.total)
        hook = v1.train.SummarySaverHook(1, output_dir=f"{directory}/own", summary_op=summary)
        for _ in range(2):
            with session(checkpoint_dir=directory, hooks=[hook]) as sess:
                for _ in range(3):
                    sess.run(net.train_op, {net.x: 1.0})
        return curve_steps(f"{directory}/own", "sum")

    assert in_both(program, tmp_path) == [1, 2, 3, 4, 5, 6]
