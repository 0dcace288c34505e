"""What the frame promises to every pass, shown with one whose work can be seen."""

import contextlib

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import monitrain as mt
from monitrain.compiler import costs, passes
from monitrain.compiler.passes.base import Pass
from monitrain.compiler.runner import Runner
from monitrain.graph import Signature
from tests.support import blobs, classifier, config

ROWS = np.float32([[0.1, 0.2], [0.3, 0.4]])


class SineForTanh(Pass):
    """Changes results on purpose, in batches of more than one row."""

    name = "sine for tanh"
    op_types = ("Tanh",)

    def wants(self, op, shapes):
        return costs.sizes(op.inputs[0], shapes)[0] > 1

    def rewrite(self, draft, ops):
        for op in ops:
            with draft.beside(op):
                result = tf.sin(op.inputs[0] * 2) * 0.5
            draft.replace(op, [result])


def sine(x):
    return tf.sin(x * 2) * 0.5


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(passes, "PASSES", [SineForTanh()])


@pytest.fixture
def x(graph):
    return tf.placeholder(tf.float32, [None, 2], name="x")


def test_a_pass_follows_the_fed_shapes_and_leaves_the_graph_alone(graph, x):
    signature = Signature((x,), (tf.tanh(x), tf.tanh(x) + 1))
    graph.finalize()
    before = graph.as_graph_def()
    with tf.Session() as session:
        runner = Runner(session)
        for rows in (2, 1, 5, 1):
            batch = np.resize(ROWS, [rows, 2])
            expected = np.sin(2 * batch) / 2 if rows > 1 else np.tanh(batch)
            np.testing.assert_allclose(
                runner.run(signature, [batch]), [expected, expected + 1], 1e-5
            )
        plain, _ = Runner(session, fast=False).run(signature, [ROWS])
        np.testing.assert_equal(plain, session.run(signature.fetches[0], {x: ROWS}))
    np.testing.assert_allclose(plain, np.tanh(ROWS), 1e-5)
    assert graph.as_graph_def() == before


def test_a_traced_run_shows_the_new_ops_and_not_the_old(x):
    count, hidden = tf.Variable(0, use_resource=False), tf.tanh(x)
    with tf.control_dependencies([hidden]):
        signature = Signature((x,), (count.assign_add(1), hidden))
    options, metadata = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE), tf.RunMetadata()
    unoptimised = tf.ConfigProto()
    unoptimised.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Session(config=unoptimised) as session:
        session.run(count.initializer)
        assert Runner(session).run(signature, [ROWS], options, metadata)[0] == 1
    ran = {node.node_name.split("/")[-1] for node in metadata.step_stats.dev_stats[0].node_stats}
    assert "Sin" in ran
    assert "Tanh" not in ran


@contextlib.contextmanager
def control_flow(v2):
    was_v2 = tf.control_flow_v2_enabled()
    (tf.enable_control_flow_v2 if v2 else tf.disable_control_flow_v2)()
    try:
        yield
    finally:
        (tf.enable_control_flow_v2 if was_v2 else tf.disable_control_flow_v2)()


def noisy(h):
    return h + tf.random.uniform(tf.shape(h), seed=3)


def repeated(body, h):
    def advance(i, h):
        return i + 1, body(h)

    return tf.while_loop(lambda i, h: i < 3, advance, (0, h), parallel_iterations=1)[1]


PLACES = {
    "before noise": (lambda f, h: noisy(f(h)), True),
    "before a v2 loop": (lambda f, h: repeated(noisy, f(h)), True),
    "in a v1 loop": (lambda f, h: repeated(lambda h: f(h) + noisy(ROWS), h), False),
    "after a v1 loop": (lambda f, h: f(repeated(lambda h: noisy(tf.tanh(h)), h)), False),
    "in a v1 cond": (lambda f, h: tf.cond(h[0, 0] > 0, lambda: noisy(f(h)), lambda: h), False),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_seeded_program_keeps_its_random_numbers_across_signatures(place, caplog):
    make, v2 = PLACES[place]

    def outcomes(activation):
        with control_flow(v2), tf.Graph().as_default(), tf.Session() as session:
            x = tf.placeholder(tf.float32, [2, 2] if place == "in a v1 loop" else [None, 2])
            weight = tf.Variable(1.0, use_resource=False)
            result = make(activation, x * weight)
            update = weight.assign_sub(0.01 * tf.reduce_sum(result))
            session.run(weight.initializer)
            runner = Runner(session, fast=activation is tf.tanh)
            runs = [Signature((x,), (result,)), Signature((x,), (update, result))] * 2
            return [runner.run(run, [rows]) for run in runs for rows in (ROWS, ROWS[::-1])]

    ours, expected = (tf.nest.flatten(outcomes(activation)) for activation in (tf.tanh, sine))
    for value, wanted in zip(ours, expected, strict=True):
        np.testing.assert_allclose(value, wanted, 1e-5)
    assert "as written" not in caplog.text


def test_an_error_after_a_new_op_names_the_users_op(x):
    checked = tf.check_numerics(tf.tanh(x), "bad")
    with tf.Session() as session, pytest.raises(tf.errors.InvalidArgumentError) as caught:
        Runner(session).run(Signature((x,), (checked,)), [ROWS * np.inf])
    assert caught.value.op is checked.op


def test_a_pass_that_fails_leaves_the_run_as_written(x, monkeypatch, caplog):
    def adds_noise(self, draft, ops):
        draft.replace(ops[0], [noisy(ops[0].inputs[0])])

    monkeypatch.setattr(SineForTanh, "rewrite", adds_noise)
    with tf.Session() as session:
        (result,) = Runner(session).run(Signature((x,), (tf.tanh(x),)), [ROWS])
    np.testing.assert_allclose(result, np.tanh(ROWS), 1e-5)
    assert "sine for tanh" in caplog.text


def test_a_plain_session_applies_the_pass_as_its_graph_grows(x):
    with mt.Session() as session:
        for factor in (1, 2):
            result = session.run(tf.tanh(x * factor), {x: ROWS})
            np.testing.assert_allclose(result, np.sin(2 * factor * ROWS) / 2, 1e-5)


def test_the_trainer_names_and_applies_the_pass():
    data = blobs(32)
    trainer = mt.Trainer(classifier, config(last_step=3))
    assert trainer.check(data).plan.passes == ("sine for tanh",)
    trainer.train(data)
    weights = trainer.variables()
    expected = np.sin(2 * data["x"] @ weights["net/w1"]) / 2 @ weights["net/w2"]
    np.testing.assert_allclose(trainer.predict(data)["logits"], expected, atol=1e-5)
