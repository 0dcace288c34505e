"""A graph that reads its own input takes the fast paths, and loses or repeats no batch."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import monitrain as mt
from monitrain.compiler import plan
from tests.support import Asks, Sees, blobs, classifier, config, same_bits

ROWS, BATCH = 103, 4  # An epoch is 25 whole batches, and one of 3.


@pytest.fixture(autouse=True)
def compiles_from_step_100(monkeypatch):
    monkeypatch.setattr(plan, "_SECS_SAVED_PER_STEP", 1.0)
    monkeypatch.setattr(plan, "_SECS_SAVED_PER_OP", 1.0)  # Compiles single steps too.


def tally(pipeline=lambda rows: rows, check=tf.identity, one_shot=False):
    """A model whose one variable is a hash of the examples that it has seen, in their order."""

    def build():
        rows = pipeline(tf.data.Dataset.range(ROWS).shuffle(20, seed=1)).batch(BATCH).prefetch(2)
        make = tf.data.make_one_shot_iterator if one_shot else tf.data.make_initializable_iterator
        batch = tf.identity(check(make(rows).get_next()), name="batch")
        seen = tf.Variable(0, dtype=tf.int64, name="seen", use_resource=False)
        train_op = seen.assign((31 * seen + tf.reduce_sum(batch * batch)) % 1_000_003)
        return mt.Model(inputs={}, train_op=train_op, loss=tf.cast(batch[0], tf.float32))

    return build


def train(build, run_dir=None, hooks=(), **options):
    trainer = mt.Trainer(build, config(run_dir, **options), hooks=hooks)
    return trainer.train(), trainer.variables()


@pytest.mark.parametrize("one_shot", [False, True])
def test_epochs_uneven_batches_and_a_resume_give_the_plain_order(tmp_path, one_shot):
    build = tally(one_shot=one_shot)
    plain, expected = train(build, epochs=8, fast=False)
    train(build, tmp_path, last_step=141, epochs=8)
    result, resumed = train(build, tmp_path, epochs=8)
    assert (result.path, result.step, result.stop_reason) == ("xla", 208, "epochs")
    assert same_bits(resumed, expected)
    assert result.metrics == plain.metrics
    assert mt.Trainer(build, config(epochs=8)).check().plan.path == "xla"


def test_hooks_see_the_batch_of_their_step_and_the_variable_after_it():
    def seen_by_hooks(fast):
        rarely, always = Sees(every_steps=13, fetches="batch:0"), Asks(["batch:0", "seen:0"])
        for hook in (rarely, always):
            result, _ = train(tally(), hooks=[hook], epochs=6, fast=fast)
            assert result.path == ("xla" if fast else "step")
        return rarely.seen, always.results

    np.testing.assert_equal(seen_by_hooks(True), seen_by_hooks(False))


def test_an_error_in_the_pipeline_comes_at_its_own_step(tmp_path):
    def spoil(number, row):
        with tf.control_dependencies([tf.assert_none_equal(number, np.int64(130 * BATCH))]):
            return tf.identity(row)

    build = tally(lambda rows: rows.repeat().enumerate().map(spoil))
    with pytest.raises(tf.errors.InvalidArgumentError):
        train(build, tmp_path, last_step=200)
    expected = train(build, last_step=130, fast=False)[1]
    assert same_bits(mt.Trainer(build, config(tmp_path)).variables(), expected)


def test_batches_that_were_read_ahead_of_a_failed_step_are_not_lost(tmp_path):
    def until(last):
        def check(batch):
            step = tf.train.get_or_create_global_step()
            with tf.control_dependencies([tf.assert_less(step, np.int64(last))]):
                return tf.identity(batch)

        return tally(lambda rows: rows.repeat(), check)

    with pytest.raises(tf.errors.InvalidArgumentError):
        train(until(150), tmp_path, last_step=200)
    result, resumed = train(until(999), tmp_path, last_step=200)
    assert result.path == "xla"
    assert same_bits(resumed, train(until(999), last_step=200, fast=False)[1])


def test_a_pipeline_that_runs_python_is_read_with_each_step():
    def in_python(rows):
        return rows.map(lambda n: tf.ensure_shape(tf.py_func(abs, [n], tf.int64), []))

    trainer = mt.Trainer(tally(in_python), config(epochs=1))
    assert "runs Python" in str(trainer.check())
    assert trainer.train().path == "step"


def test_a_function_or_a_generator_that_gives_the_data_may_build_ops():
    def dataset():
        return tf.data.Dataset.from_tensor_slices(blobs(12)).batch(4)

    def generator():
        yield from dataset().as_numpy_iterator()

    for data in (dataset, generator):
        assert mt.Trainer(classifier, config(epochs=2)).train(data).step == 6
