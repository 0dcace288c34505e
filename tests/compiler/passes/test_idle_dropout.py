import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from monitrain.compiler.runner import Runner
from monitrain.graph import Signature
from tests.compiler.passes.comparing import TRACE, tensorflow_1_shapes

ONES = np.ones([500, 500], np.float32)


@pytest.fixture
def session():
    with tensorflow_1_shapes(), tf.Graph().as_default(), tf.Session() as session:
        yield session


def dropout(rows=None, **arguments):
    x, rate = tf.placeholder(tf.float32, [rows, 500]), tf.placeholder(tf.float32)
    return x, rate, tf.nn.dropout(x, rate=rate, **arguments)


def traced(runner, signature, *values):
    """The results, and whether a mask was drawn."""
    metadata = tf.RunMetadata()
    found = runner.run(signature, [ONES, *map(np.array, values)], TRACE, metadata)
    nodes = metadata.step_stats.dev_stats[0].node_stats
    return found, any("= RandomUniform(" in n.timeline_label and n.output for n in nodes)


@pytest.mark.parametrize("rows", [None, 500])
def test_nothing_is_drawn_at_rate_zero(session, rows):
    x, rate, result = dropout(rows)
    runner, signature = Runner(session), Signature((x, rate), (result + 0,))
    (whole,), drew = traced(runner, signature, np.float32(0))
    assert not drew
    np.testing.assert_array_equal(whole, ONES)
    ((first,), drew), ((second,), _) = (traced(runner, signature, np.float32(0.75)) for _ in "12")
    assert drew
    assert set(np.unique(first)) == {0, 4}
    assert first.mean() == pytest.approx(1, abs=0.03)
    assert (first != second).any()


def test_the_gradient_has_the_same_mask(session):
    x, rate, result = dropout()
    signature = Signature((x, rate), (result, *tf.gradients(result, x)))
    (value, gradient), _ = traced(Runner(session), signature, np.float32(0.5))
    np.testing.assert_array_equal(value, gradient)


def test_a_seeded_op_keeps_its_numbers(session):
    x, rate, result = dropout(seed=1)
    runner, signature = Runner(session), Signature((x, rate), (result,))
    with tf.Session() as stock:
        for value in np.float32([0, 0.5]):
            (ours,), _ = traced(runner, signature, value)
            np.testing.assert_array_equal(ours, stock.run(result, {x: ONES, rate: value}))


@pytest.mark.parametrize("taken", [False, True])
def test_in_a_branch(session, taken):
    x, rate, _ = dropout()
    flag, was_on = tf.placeholder(tf.bool, []), tf.control_flow_v2_enabled()
    tf.disable_control_flow_v2()
    try:
        result = tf.cond(flag, lambda: tf.nn.dropout(x, rate=rate), lambda: -x)
    finally:
        if was_on:
            tf.enable_control_flow_v2()
    signature = Signature((x, rate, flag), (result,))
    (found,), drew = traced(Runner(session), signature, np.float32(0), taken)
    assert not drew
    np.testing.assert_array_equal(found, ONES if taken else -ONES)
