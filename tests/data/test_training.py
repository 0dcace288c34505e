"""What the data promises, seen through the Trainer."""

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

import monitrain as mt
from tests.support import config

v1 = tf.compat.v1
X = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
Y = X.sum(axis=1)


def fit(prediction, y, inputs):
    loss = tf.reduce_mean((prediction - y) ** 2)
    train_op = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
    return mt.Model(inputs=inputs, train_op=train_op, loss=loss)


def weights():
    return v1.get_variable("w", initializer=tf.zeros(3))


def fed():
    x, y = v1.placeholder(tf.float32, [None, 3]), v1.placeholder(tf.float32, [None])
    return fit(tf.linalg.matvec(x, weights()), y, {"x": x, "y": y})


def trained(build, data, directory=None, hooks=(), **options):
    trainer = mt.Trainer(build, config(directory, **options), hooks=hooks)
    trainer.train(data)
    return trainer.variables()["w"]


@pytest.mark.parametrize("form", ["generator", "function", "from_generator"])
def test_each_batch_is_made_with_the_newest_weights_also_after_a_resume(form, tmp_path):
    live, steps = {}, []

    class Grab(mt.hooks.Hook):
        def after_create_session(self, session, coord):
            live.update(session=session, step=v1.train.get_global_step(session.graph))

    def rollouts():
        while True:
            steps.append(int(live["session"].run(live["step"])))
            yield X, Y

    for last_step in (20, 25):
        specs = (tf.TensorSpec(X.shape), tf.TensorSpec(Y.shape))
        dataset = tf.data.Dataset.from_generator(rollouts, output_signature=specs)
        data = {"generator": rollouts(), "function": rollouts}.get(form, dataset)
        trained(fed, data, tmp_path, [Grab(every_steps=1000)], last_step=last_step)
    skipped = [] if form == "generator" else [20] * 20  # A resume reads past what it has seen.
    assert steps == [*range(20), *skipped, *range(20, 25)]


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_resume_trains_on_corrected_labels(in_graph, tmp_path):
    for labels, last_step in ((Y, 10), (-Y, 80)):

        def pipeline(labels=labels):
            rows = tf.data.Dataset.from_tensor_slices((X, labels))
            return rows.cache().shuffle(32, seed=0).repeat().batch(8)

        def reading(pipeline=pipeline):
            x, y = v1.data.make_one_shot_iterator(pipeline()).get_next()
            return fit(tf.linalg.matvec(x, weights()), y, {})

        build, data = (reading, None) if in_graph else (fed, pipeline())
        w = trained(build, data, tmp_path, last_step=last_step)
    np.testing.assert_allclose(w, -1, atol=0.01)


def test_updates_that_hooks_run_resume_exactly_and_count_epochs(tmp_path):
    class Update(v1.train.SessionRunHook):
        def __init__(self, op):
            self.op = op

        def before_run(self, run_context):
            run_context.session.run(self.op)
            run_context.session.run(self.op)

    def build():
        dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4)
        x, y = v1.data.make_initializable_iterator(dataset).get_next()
        update = fit(tf.linalg.matvec(x, weights()), y, {}).train_op
        count = v1.train.get_global_step().assign_add(1)
        return mt.Model(inputs={}, train_op=count, hooks=[Update(update)])

    trained(build, None, tmp_path, last_step=3, epochs=2)
    resumed = trained(build, None, tmp_path, epochs=2)
    batches = {"x": X, "y": Y}
    plain = trained(fed, batches, epochs=2, batch_size=4, shuffle=False)
    np.testing.assert_allclose(resumed, plain, rtol=1e-5)


def test_sparse_and_nested_data_train_as_plain_arrays_do():
    def sparse():
        x, y = v1.sparse_placeholder(tf.float32, [None, 3]), v1.placeholder(tf.float32, [None])
        return fit(tf.sparse.sparse_dense_matmul(x, weights()[:, None])[:, 0], y, {"x": x, "y": y})

    def nested():
        parts = [v1.placeholder(tf.float32, [None, width]) for width in (1, 2)]
        y = v1.placeholder(tf.float32, [None])
        return fit(tf.linalg.matvec(tf.concat(parts, 1), weights()), y, {"x": parts, "y": y})

    expected, matrix = trained(fed, {"x": X, "y": Y}, epochs=3), scipy.sparse.csr_matrix(X)
    for build, x in ((fed, matrix), (sparse, matrix), (nested, [X[:, :1], X[:, 1:]])):
        np.testing.assert_allclose(trained(build, {"x": x, "y": Y}, epochs=3), expected, rtol=1e-5)


def test_a_list_of_batches_repeats_until_the_last_step():
    result = mt.Trainer(fed, config(last_step=7)).train([(X, Y), (X, Y)])
    assert (result.step, result.stop_reason) == (7, "last_step")
