"""`accumulate=n` gives what one batch of n times the size gives."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import monitrain as mt
from tests.support import blobs, classifier, config, same_bits

v1 = tf.compat.v1
RNG = np.random.default_rng(0)
WORDS = {"ids": RNG.integers(0, 30, (50, 5)), "mask": RNG.random((50, 5)) < RNG.random((50, 1))}


def tagger(reduction, resource=True):
    """Sparse and dense gradients, clipped together."""
    ids, mask = v1.placeholder(tf.int32, [None, 5]), v1.placeholder(tf.bool, [None, 5])
    table = v1.get_variable("table", [30, 4], use_resource=resource)
    w = v1.get_variable("w", [4], use_resource=resource)
    errors = (tf.reduce_sum(tf.gather(table, ids) * w, 2) - tf.cast(ids % 3, tf.float32)) ** 2
    weights = tf.cast(mask, tf.float32)
    # No penalty on a reference variable, whose update would race with the loss that is logged.
    loss = {
        "mean": lambda: tf.reduce_mean(errors * weights) + 0.1 * resource * tf.nn.l2_loss(w),
        "sum": lambda: tf.reduce_sum(errors * weights),
        "masked": lambda: (
            v1.losses.compute_weighted_loss(errors, weights) + 0.1 * resource * tf.nn.l2_loss(w)
        ),
        "scaled mask": lambda: tf.reduce_mean(errors * (weights / tf.reduce_mean(weights))),
        "mixed": lambda: tf.reduce_sum(errors * weights) + tf.nn.l2_loss(w),
    }[reduction]()
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, [table, w]), 0.5)
    train_op = v1.train.MomentumOptimizer(0.1, 0.9).apply_gradients(
        zip(gradients, [table, w], strict=True)
    )
    return mt.Model(inputs={"ids": ids, "mask": mask}, train_op=train_op, loss=loss)


def train(build, data, params=None, **options):
    trainer = mt.Trainer(build, config(**{"log_every_steps": 1, **options}), params=params)
    return trainer.train(data), trainer.variables()


def assert_alike(first, second):
    assert first[0].history.keys() == second[0].history.keys()
    for name, points in first[0].history.items():
        np.testing.assert_allclose(points, second[0].history[name], rtol=1e-4, err_msg=name)
    assert first[1].keys() == second[1].keys()
    for name, value in first[1].items():
        np.testing.assert_allclose(value, second[1][name], atol=1e-4, err_msg=name)


@settings(max_examples=6)
@given(st.integers(2, 5), st.integers(1, 12), st.integers(20, 60))
def test_it_equals_one_large_batch_however_an_epoch_ends(count, size, rows):
    small = train(classifier, blobs(rows), epochs=2, batch_size=size, accumulate=count)
    assert_alike(small, train(classifier, blobs(rows), epochs=2, batch_size=size * count))


@pytest.mark.parametrize(
    "params",
    [{"reduction": name} for name in ("mean", "sum", "masked", "scaled mask")]
    + [{"reduction": "mean", "resource": False}],
)
def test_sparse_and_clipped_gradients_of_any_reduction(params):
    small = train(tagger, WORDS, params, epochs=2, batch_size=4, accumulate=3)
    assert_alike(small, train(tagger, WORDS, params, epochs=2, batch_size=12))


def test_batches_that_come_ready_are_all_used():
    def batches(size):
        return ({k: v[i : i + size] for k, v in blobs(56).items()} for i in range(0, 56, size))

    assert_alike(train(classifier, batches(8), accumulate=3), train(classifier, batches(24)))


def test_input_inside_the_graph():
    def build(size):
        rows = tf.data.Dataset.from_tensor_slices(blobs(48)["x"]).batch(size)
        x = v1.data.make_one_shot_iterator(rows).get_next()
        loss = tf.reduce_mean((x - v1.get_variable("w", [4])) ** 2)
        return mt.Model(inputs={}, train_op=v1.train.AdamOptimizer(0.1).minimize(loss), loss=loss)

    small = train(build, None, {"size": 4}, epochs=2, accumulate=3)
    assert_alike(small, train(build, None, {"size": 12}, epochs=2))


def test_a_resume_is_exact(tmp_path):
    options = {"params": {"dropout": 0.3}, "batch_size": 8, "accumulate": 3}
    _, whole = train(classifier, blobs(), last_step=9, **options)
    train(classifier, blobs(), run_dir=tmp_path, last_step=4, **options)
    assert same_bits(whole, train(classifier, blobs(), run_dir=tmp_path, last_step=9, **options)[1])


def test_what_cannot_be_combined_is_refused_before_step_0():
    trainer = mt.Trainer(tagger, config(accumulate=2), params={"reduction": "mixed"})
    with pytest.raises(mt.UsageError, match="is a sum over the batch and"):
        trainer.check(WORDS)
    with pytest.raises(mt.UsageError, match="one process and one device"):
        mt.Trainer(classifier, config(accumulate=2, devices=2)).check(blobs())


def test_each_of_several_updates_in_order_gets_the_large_batchs_gradient():
    def build():
        x = v1.placeholder(tf.float32, [None, 4])
        a, b = (v1.get_variable(name, initializer=1.0) for name in "ab")
        loss = tf.reduce_mean((x * a - b) ** 2)
        sgd = v1.train.GradientDescentOptimizer(0.1)
        updates = [sgd.minimize(loss, var_list=[each]) for each in (a, b)]
        return mt.Model(inputs={"x": x}, train_op=mt.InOrder(updates), loss=loss)

    data = {"x": blobs(32)["x"]}
    _, whole = train(build, data, batch_size=8)
    _, parts = train(build, data, batch_size=4, accumulate=2)
    assert whole["global_step"] == parts["global_step"] == 2
    np.testing.assert_allclose([parts["a"], parts["b"]], [whole["a"], whole["b"]], 1e-5)


@pytest.mark.parametrize("reduction", ["masked", "scaled mask"])
def test_a_masked_mean_over_several_devices_is_the_whole_batchs(reduction):
    runs = [train(tagger, WORDS, {"reduction": reduction}, devices=count) for count in (1, 3)]
    (one, weights), (three, shared) = runs
    np.testing.assert_allclose(three.history["train/loss"], one.history["train/loss"], 1e-5)
    for name in ("table", "w"):
        np.testing.assert_allclose(shared[name], weights[name], atol=1e-5)


@pytest.mark.parametrize("options", [{"batch_size": 6, "accumulate": 2}, {"devices": 2}])
def test_batches_are_combined_with_the_shapes_of_tensorflow_1(options):
    params, whole = {"reduction": "masked"}, {"batch_size": 12}
    v1.disable_v2_tensorshape()
    try:
        combined = train(tagger, WORDS, params, **whole | options)
    finally:
        v1.enable_v2_tensorshape()
    assert_alike(combined, train(tagger, WORDS, params, **whole))
