import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import monitrain as mt
from tests.support import blobs, classifier, counter

v1 = tf.compat.v1


def keyed(model, data):
    return {model.inputs[name]: column for name, column in data.items()}


def test_accuracy_is_exact_periodic_and_final(graph, host):
    model, data = classifier(), blobs(50)
    y, logits = model.inputs["y"], model.outputs["logits"]
    hook = mt.hooks.AccuracyHook(
        labels=y, logits=logits, data=keyed(model, data), every_steps=2, batch_size=16
    )
    with host([hook]) as sess:
        for _ in range(5):
            sess.run(model.train_op, keyed(model, data))
        scores = sess.run(logits, keyed(model, data))
    assert [step for step, _ in hook.history] == [2, 4, 5]
    assert hook.history[-1][1] == pytest.approx(np.mean(scores.argmax(1) == data["y"]), abs=1e-12)


@pytest.mark.parametrize(
    ("labels", "logits"),
    [
        ([[1, 0], [0, 1], [0, 1], [0, 1]], [[2, 1], [0, 1], [0, 1], [1, 0]]),
        ([[0], [1], [1], [1]], [[2, 1], [0, 1], [0, 1], [1, 0]]),
        ([0, 1, 1, 1], [[-1], [1], [2], [-1]]),
    ],
    ids=["one-hot", "column", "single logit"],
)
def test_accuracy_reads_each_layout(graph, labels, logits):
    values = [np.array(each, np.float32) for each in (labels, logits)]
    y, z = (v1.placeholder(tf.float32, [None, *value.shape[1:]]) for value in values)
    hook = mt.hooks.AccuracyHook(y, z, dict(zip((y, z), values, strict=True)))
    mt.MonitoredTrainingSession(hooks=[hook]).close()
    assert hook.history == [(0, 0.75)]


@given(st.integers(1, 40), st.integers(1, 12))
def test_means_and_streaming_metrics_do_not_depend_on_the_batch_size(count, batch_size):
    values = np.arange(count, dtype=np.float32) ** 2
    with tf.Graph().as_default():
        x = v1.placeholder(tf.float32, [None])
        metrics = {"mean": tf.reduce_mean(x), "streamed": v1.metrics.mean(x)}
        hook = mt.hooks.EvalHook(metrics, {x: values}, batch_size=batch_size)
        mt.MonitoredTrainingSession(hooks=[hook]).close()
    assert hook.history[0][1] == pytest.approx(dict.fromkeys(metrics, values.mean()), rel=1e-5)


def test_evaluation_leaves_training_bit_for_bit(host):
    def train(evaluated):
        with tf.Graph().as_default():
            v1.set_random_seed(1)
            model = classifier(dropout=0.5)
            running = v1.metrics.mean(model.loss)
            seen = v1.get_variable("seen", initializer=0.0, trainable=False)
            metrics = {"running": running, "counted": model.loss + 0 * seen.assign_add(1.0)}
            data = keyed(model, blobs(20, seed=1))
            hook = mt.hooks.EvalHook(metrics, data, every_steps=1, training=model.training)
            with host([hook] * evaluated) as sess:
                for _ in range(4):
                    feeds = {**keyed(model, blobs()), model.training: True}
                    sess.run([model.train_op, running[1]], feeds)
                return sess.run(v1.global_variables() + v1.local_variables())

    assert all(map(np.array_equal, train(True), train(False)))


def test_training_is_switched_off_and_constants_are_fed(graph):
    x, scale = v1.placeholder(tf.float32, [None]), v1.placeholder(tf.float32, ())
    training = v1.placeholder_with_default(True, ())
    metric = tf.where(training, -1.0, tf.reduce_mean(x) * scale)
    hook = mt.hooks.EvalHook({"m": metric}, {x: [1.0, 3.0], scale: 10.0}, training=training)
    mt.MonitoredTrainingSession(hooks=[hook]).close()
    assert hook.history == [(0, {"m": 20.0})]


def test_a_missing_feed_shows_before_the_first_step(graph, host):
    model = classifier()
    hook = mt.hooks.EvalHook({"loss": model.loss}, {model.inputs["x"]: blobs()["x"]})
    with pytest.raises(mt.MissingFeedError, match=r"(?s)y:0.*EvalHook"):
        host([hook])


def test_an_evaluation_that_would_eat_training_batches_is_refused(graph):
    net = counter()
    batch = v1.data.make_one_shot_iterator(tf.data.Dataset.range(9)).get_next()
    hook = mt.hooks.EvalHook({"m": tf.cast(batch, tf.float32) + net.x}, [{net.x: 1.0}])
    with pytest.raises(mt.UsageError, match="use up training batches"):
        mt.MonitoredTrainingSession(hooks=[hook])


def test_a_generator_serves_every_evaluation(graph):
    net = counter()
    x = v1.placeholder(tf.float32, [None])
    batches = ({x: [float(n)]} for n in range(3))
    hook = mt.hooks.EvalHook({"m": tf.reduce_mean(x)}, batches, every_steps=1)
    with mt.MonitoredTrainingSession(hooks=[hook]) as sess:
        for _ in range(2):
            sess.run(net.train_op, {net.x: 1.0})
    assert hook.history == [(1, {"m": 1.0}), (2, {"m": 1.0})]


def evaluated(metrics, data):
    hook = mt.hooks.EvalHook(metrics, data)
    mt.MonitoredTrainingSession(hooks=[hook]).close()
    return hook.history[0][1]


def test_a_generator_may_reuse_its_array(graph):
    x, reused = v1.placeholder(tf.float32, [None]), np.zeros(1)

    def batches():
        for reused[0] in (1, 2, 6):
            yield {x: reused}

    assert evaluated({"m": tf.reduce_mean(x)}, batches()) == {"m": 3}


def test_an_endless_generator_is_refused(graph):
    x = v1.placeholder(tf.float32, [None])
    with pytest.raises(mt.UsageError, match="islice"):
        evaluated({"m": tf.reduce_mean(x)}, itertools.repeat({"x:0": 1.0}))


def test_time_major_batches_are_weighted_by_their_examples(graph):
    x = v1.placeholder(tf.float32, [5, None])
    batches = [{x: np.zeros((5, 3))}, {x: np.full((5, 1), 4.0)}]
    assert evaluated({"m": tf.reduce_mean(x)}, batches) == {"m": 1}


def test_half_of_a_streaming_metric_is_refused(graph):
    x = v1.placeholder(tf.float32, [None])
    with pytest.raises(mt.UsageError, match="both halves"):
        evaluated({"m": v1.metrics.mean(x)[1]}, {x: [1.0]})


def test_a_table_that_evaluation_writes_to_is_put_back(graph):
    net, keys = counter(), v1.placeholder(tf.int64, [None])
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)
    insert, size = table.insert(keys, keys), table.size()
    with tf.control_dependencies([insert]):
        hook = mt.hooks.EvalHook({"size": table.size()}, {keys: [7, 8]}, every_steps=1)
    with mt.MonitoredTrainingSession(hooks=[hook]) as sess:
        sess.run([net.train_op, insert], {net.x: 1.0, keys: [1]})
        assert (sess.run(size), hook.history) == (1, [(1, {"size": 3})])
