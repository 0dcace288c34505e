"""A small step runs on one thread, whatever hooks add to it."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import monitrain as mt
from monitrain.compiler import serial
from monitrain.compiler.step import Step
from monitrain.graph import Signature
from tests.support import Sees, config, same_bits


def over_time(x):
    return tf.reshape(tf.tile(x[:, None], [1, 50, 1]), [-1, 4]) @ tf.ones([4, 4])


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda x: x @ tf.ones([4, 4]), True),
        (lambda x: x @ tf.ones([4, 10**7]), False),
        (lambda x: tf.tile(x, [1000, 1]), False),
        (lambda x: tf.svd(x)[0], False),
        (over_time, False),
    ],
)
def test_only_a_step_that_is_sure_to_be_small_suits(graph, make, expected):
    x = tf.placeholder(tf.float32, [None, 4])
    step = Step((Signature((x,), (make(x),)),), {x: (8, 4)})
    assert serial.suits(step, tf.ConfigProto()) == expected


def test_every_step_is_on_one_thread_so_hooks_and_a_resume_change_no_bit(tmp_path, monkeypatch):
    limits, limit = [], serial.limit_threads
    monkeypatch.setattr(serial, "limit_threads", lambda n: limits.append(n) or limit(n))
    rows = np.float32(np.random.default_rng(0).random((300, 784)))

    def build():
        batches = tf.data.Dataset.from_tensor_slices(rows).batch(64).repeat()
        x = tf.data.make_one_shot_iterator(batches).get_next()
        loss = tf.nn.l2_loss(tf.tanh(x @ tf.get_variable("w", [784, 128])), name="loss")
        return mt.Model(inputs={}, train_op=tf.train.AdamOptimizer().minimize(loss), loss=loss)

    def train(run_dir=None, last_step=30, every_steps=10, **options):
        hook = Sees(every_steps=every_steps, fetches="loss:0")
        trainer = mt.Trainer(build, config(run_dir, last_step=last_step, **options), hooks=[hook])
        return trainer.train().path, trainer.variables()

    train(tmp_path, 13)
    (path, resumed), (watched_path, watched) = train(tmp_path), train(every_steps=1)
    assert (path, watched_path, limits.count(1)) == ("loop", "step", 60)
    assert same_bits(resumed, watched)
    np.testing.assert_allclose(resumed["w"], train(fast=False)[1]["w"], atol=1e-4)
