"""A session compiles a small run that keeps coming back, and it goes on meaning the same."""

import concurrent.futures

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import monitrain as mt
from monitrain.compiler import plan, repeats
from monitrain.compiler.backends.xla import forms
from tests.compiler import steps

CALLS, FIRST = 12, 3


@pytest.fixture
def compiled(monkeypatch):
    """The runs that sessions compile, which they now do from call `FIRST` on."""
    made, make = [], repeats.XlaRun
    monkeypatch.setattr(repeats, "_FIRST_LOOK", 1)
    monkeypatch.setattr(plan, "calls_to_pay", lambda run: FIRST)
    monkeypatch.setattr(repeats, "XlaRun", lambda *args: made.append(make(*args)) or made[-1])
    monkeypatch.setattr(plan, "_SECS_SAVED_PER_OP", 1.0)  # Compiles single steps too.
    was_v2 = tf.control_flow_v2_enabled()
    tf.disable_control_flow_v2()
    yield made
    if was_v2:
        tf.enable_control_flow_v2()


def results_of(make_session, bad_call=None, call=lambda run, *args: run(*args)):
    """What each call of a seeded program with dropout gives."""
    with tf.Graph().as_default():
        tf.set_random_seed(1)
        net = steps.Net(resource=False)
        hidden, noise = net.hidden, tf.random.normal([3])
        net.hidden = tf.cond(net.training, lambda: tf.nn.dropout(hidden, rate=0.3), lambda: hidden)
        tf.add_to_collection(tf.GraphKeys.GLOBAL_STEP, net.step)
        fetches = [*steps.adam(net), net.loss, noise, net.step, tf.trainable_variables()[1]]
        initialise, random, found = tf.global_variables_initializer(), np.random.default_rng(0), []
        with make_session() as session:
            session.run(initialise)
            for number in range(CALLS):
                size = 5 if number == 7 else steps.BATCH
                x, y = random.normal(size=(size, steps.WIDTH)), random.integers(3, size=size)
                y[0] += 9 * (number == bad_call)
                feeds = {net.x: x, net.y: y, net.training: number != 5}
                try:
                    found += call(session.run, fetches, feeds)
                except tf.errors.InvalidArgumentError as error:
                    found.append(len(error.op.name))
    return found


def assert_alike(actual, expected):
    assert list(map(type, actual)) == list(map(type, expected))
    for ours, theirs in zip(actual, expected, strict=True):
        if theirs is not None:
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("make", [mt.Session, mt.MonitoredTrainingSession])
def test_a_compiled_run_gives_stocks_results_and_random_numbers(compiled, make):
    assert_alike(results_of(make), results_of(tf.Session))
    # Two calls have another shape or flag.
    assert [(run.fallback, run.compiled_runs) for run in compiled] == [(None, CALLS - FIRST - 2)]


def test_a_bad_label_raises_stocks_error_and_changes_nothing(compiled):
    assert_alike(results_of(mt.Session, bad_call=6), results_of(tf.Session, bad_call=6))
    assert compiled[0].compiled_runs == 2


def test_a_run_that_xla_gets_wrong_stays_plain(compiled, monkeypatch):
    build = forms.build

    def wrong(node, inputs):
        return [value * 1.1 if node.kind == "TanhGrad" else value for value in build(node, inputs)]

    monkeypatch.setattr(forms, "build", wrong)
    np.testing.assert_equal(results_of(mt.Session), results_of(tf.Session))
    assert "different values" in compiled[0].fallback


def test_nothing_is_compiled_without_fast_or_with_a_second_thread(compiled):
    results_of(lambda: mt.Session(fast=False))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        results_of(mt.Session, call=lambda *args: pool.submit(*args).result())
    assert compiled == []
