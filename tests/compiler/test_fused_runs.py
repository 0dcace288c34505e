"""Fused runs give what the user's ops give, and start when that pays."""

import collections
import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import monitrain as mt
from monitrain.compiler import fusion
from monitrain.compiler.fusion import payoff, regions
from monitrain.compiler.passes import loop_gradients, sparse_adam
from monitrain.compiler.runner import Runner
from monitrain.graph import Signature
from tests.compiler.test_passes import control_flow
from tests.support import config, same_bits

TRACE = tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE)
UNITS, STEPS, CLASSES = 64, 5, 50
RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, STEPS, UNITS)).astype(np.float32)
Y = RNG.integers(CLASSES, size=6).astype(np.int32)


@pytest.fixture(autouse=True)
def small_models_at_once(monkeypatch, caplog):
    for name in ("FIRST_LOOK", "PATIENCE", "_LEAST_SECS", "_LEAST_SHARE", "_SECS_PER_COPIED"):
        monkeypatch.setattr(payoff, name, 0)
    monkeypatch.setattr(payoff, "_OPS_PER_FIRST_LOOK", 10**6)
    monkeypatch.setattr(regions, "_LEAST_SAVED", 30_000)
    monkeypatch.setattr(fusion, "free_cores", lambda config: 1)
    with control_flow(v2=False):
        yield
    assert not [r for r in caplog.get_records("call") if "as written" in r.getMessage()]


def weights(*shape, resource=False):
    values = np.random.default_rng(shape).normal(size=shape) / shape[0] ** 0.5
    return tf.Variable(values.astype(np.float32), use_resource=resource)


def block(x, resource=False):
    """A transformer's layer: GELU, seeded dropout, a residual and layer normalisation."""
    x = tf.reshape(x, [-1, UNITS])
    h = tf.nn.bias_add(x @ weights(UNITS, UNITS, resource=resource), weights(UNITS))
    h = 0.5 * h * (1 + tf.tanh(0.8 * (h + 0.044715 * tf.pow(h, 3))))
    h = x + tf.nn.dropout(h, rate=0.2, seed=1)
    mean, variance = tf.nn.moments(h, [1], keepdims=True)
    h = tf.nn.batch_normalization(h, mean, variance, weights(UNITS), 1 + weights(UNITS), 1e-6)
    return tf.reduce_max(tf.reshape(h * h, [-1, STEPS, UNITS]), 1)


def lstm():
    kernel, bias = weights(2 * UNITS, 4 * UNITS), weights(4 * UNITS)

    def cell(state, x):
        c, h = state
        i, j, f, o = tf.split(tf.nn.bias_add(tf.concat([x, h], 1) @ kernel, bias), 4, 1)
        c = c * tf.sigmoid(f + 1) + tf.sigmoid(i) * tf.tanh(j)
        return c, tf.tanh(c) * tf.sigmoid(o)

    return cell


def looped(x, length=None):
    start = tf.zeros([tf.shape(x)[0], UNITS])
    steps = tf.transpose(x * weights(UNITS), [1, 0, 2])[:length]
    return tf.reduce_sum(tf.scan(lstm(), steps, (start, start))[1], 0)


def unrolled(x):
    cell, state = lstm(), [tf.zeros([tf.shape(x)[0], UNITS])] * 2
    for step in tf.unstack(x * weights(UNITS), axis=1):
        state = cell(state, step)
    return state[1]


def in_a_branch(x):
    h, scale = block(x), weights(UNITS)
    return tf.cond(h[0, 0] > 0, lambda: tf.tanh(h * scale + 1) * h, lambda: tf.exp(-h * h) + scale)


def after_an_early_write(x):
    """The gradient must see the old `scale`, although it is computed after the write."""
    scale = tf.Variable(np.ones(UNITS, np.float32), trainable=False, use_resource=False)
    h = tf.tanh(block(x) + scale)
    with tf.control_dependencies([h]), tf.control_dependencies([scale.assign_add(scale)]):
        return tf.square(h * h + 1) / 4


def adam_by_hand(loss):
    variables, updates = tf.trainable_variables(), []
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 1.0)
    for variable, gradient in zip(variables, gradients, strict=True):
        m, v = (tf.Variable(tf.ones(variable.shape), False, use_resource=False) for _ in "mv")
        next_m, next_v = 0.9 * m + 0.1 * gradient, 0.99 * v + 0.01 * tf.square(gradient)
        change = 0.01 * (next_m / (tf.sqrt(next_v) + 1e-6) + 0.01 * variable)
        updates += [variable.assign(variable - change), m.assign(next_m), v.assign(next_v)]
    return tf.group(updates)


def descend(loss):
    return tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())


def build(body=block, optimise=descend):
    x, y = tf.placeholder(tf.float32, [None, STEPS, UNITS]), tf.placeholder(tf.int32, [None])
    logits = body(x) @ weights(UNITS, CLASSES)
    errors = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits)
    loss = tf.reduce_mean(errors * tf.cast(y + 1, tf.float32) / CLASSES)
    return (x, y), loss, optimise(loss)


def traced(runner, signature, values):
    """The results of a run, and how often each kind of kernel ran."""
    metadata = tf.RunMetadata()
    results = runner.run(signature, values, TRACE, metadata)
    labels = (n.timeline_label for d in metadata.step_stats.dev_stats for n in d.node_stats)
    kinds = (label.split(" = ")[-1].split("(")[0] for label in labels)
    return results, collections.Counter("MatMul" if "MatMul" in k else k for k in kinds)


def train(fast, *model, extra=lambda: (), x=X):
    with tf.Graph().as_default(), tf.Session() as session:
        feeds, loss, train_op = build(*model)
        signature, runner = Signature(feeds, (loss, train_op, *extra())), Runner(session, fast=fast)
        session.run(tf.global_variables_initializer())
        for _ in range(3):
            (loss, _, *others), ran = traced(runner, signature, [x, Y])
        return [loss, *session.run(tf.global_variables()), *others], ran


def assert_close(ours, expected):
    for value, wanted in zip(ours, expected, strict=True):
        np.testing.assert_allclose(value, wanted, rtol=2e-4, atol=2e-5)


MODELS = {
    "an optimiser written by hand": (block, adam_by_hand),
    "a log-softmax, resource variables": (
        lambda x: tf.nn.log_softmax(block(x, resource=True)) * x[:, 0] / 4,
        descend,
    ),
    "nested loops": (lambda x: block(x) + tf.map_fn(lambda r: looped(r[None])[0], x), descend),
    "a branch": (in_a_branch, descend),
    "an early write": (after_an_early_write, descend),
    "a loop whose length is data": (
        lambda x: block(x) + looped(x, tf.cast(x[0, 0, 0] < 9, tf.int32) + 3),
        descend,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_fused_training_gives_the_same_weights(name):
    (ours, ran), (expected, plain) = (train(fast, *MODELS[name]) for fast in (True, False))
    assert_close(ours, expected)
    assert ran["PartitionedCall"] > 0 == plain["PartitionedCall"]
    assert ran["Mul"] < plain["Mul"]


@pytest.mark.parametrize("body", [looped, unrolled])
def test_only_the_products_with_the_state_are_left_to_each_time_step(body):
    (ours, ran), (expected, plain) = (train(fast, body) for fast in (True, False))
    assert_close(ours, expected)
    assert not ran["Enter"]
    assert ran["MatMul"] <= 2 * STEPS + 7 < plain["MatMul"]


@pytest.mark.parametrize("value", [True, False])
def test_a_loop_in_a_branch_runs_only_if_the_flag_says_so(value):
    def body(x):
        h, start, cell = block(x), tf.zeros([len(X), UNITS]), lstm()
        steps, flag = tf.transpose(x, [1, 0, 2]), tf.placeholder_with_default(value, [])
        return tf.cond(flag, lambda: tf.scan(cell, steps, (start, h))[1][-1], lambda: h)

    (ours, ran), (expected, _) = (train(fast, body) for fast in (True, False))
    assert_close(ours, expected)
    assert ran["PartitionedCall"] and bool(ran["Enter"]) == value


def test_adam_on_an_embedding_stays_one_op(monkeypatch):
    def body(x):
        return block(x) + tf.gather(weights(CLASSES, UNITS), Y)

    def adam(loss):
        return tf.train.AdamOptimizer(epsilon=0.1).minimize(loss)

    monkeypatch.setattr(sparse_adam, "_LEAST", 0)
    (ours, ran), (expected, plain) = (train(fast, body, adam) for fast in (True, False))
    assert_close(ours, expected)
    assert ran["PartitionedCall"] and not ran["ScatterAdd"] and plain["ScatterAdd"]


def test_a_loop_of_any_length_leaves_its_weight_gradient_to_one_product(monkeypatch):
    def body(x):
        return looped(x, tf.placeholder_with_default(4, []))

    monkeypatch.setattr(payoff, "FIRST_LOOK", 99)
    monkeypatch.setattr(loop_gradients, "LEAST_WEIGHTS", UNITS**2)
    (ours, ran), (expected, plain) = (train(fast, body) for fast in (True, False))
    assert_close(ours, expected)
    assert ran["TensorListConcat"] == 2
    assert ran["MatMul"] == plain["MatMul"] - 3


def test_weights_change_only_after_the_loop_has_last_read_them(monkeypatch):
    def late(gradient):
        time.sleep(0.02)
        return gradient

    def body(x):
        kernel = tf.identity(weights(UNITS, UNITS))

        @tf.custom_gradient
        def multiply(h, kernel):
            def gradients(g):
                slow = tf.reshape(tf.py_func(late, [g], tf.float32, stateful=False), [-1, UNITS])
                return tf.matmul(slow, kernel, transpose_b=True), tf.matmul(h, g, transpose_a=True)

            return h @ kernel, gradients

        def step(i, h):
            return i + 1, multiply(h, kernel)

        length = tf.placeholder_with_default(1, [])
        return tf.while_loop(lambda i, _: i < length, step, (0, x[:, 0] * weights(UNITS)))[1]

    monkeypatch.setattr(payoff, "FIRST_LOOK", 99)
    monkeypatch.setattr(loop_gradients, "LEAST_WEIGHTS", UNITS**2)
    (ours, ran), (expected, _) = (train(fast, body) for fast in (True, False))
    assert ran["TensorListConcat"] == 2
    assert_close(ours, expected)


def inner_tensors():
    ops = tf.get_default_graph().get_operations()
    return [op.outputs[0] for op in ops if op.type in ("Tanh", "Rsqrt", "TanhGrad", "Pow")]


@pytest.mark.parametrize("body", [block, unrolled])
def test_fetching_from_inside_changes_no_bit_of_the_update(body):
    watched, alone = train(True, body, extra=inner_tensors)[0], train(True, body)[0]
    np.testing.assert_equal(watched[: len(alone)], alone)
    assert_close(watched, train(False, body, extra=inner_tensors)[0])


def test_nan_spreads_as_it_does_in_the_kernels():
    x = X.copy()
    x[0, 0, 0] = np.nan
    ours, expected = (train(fast, unrolled, x=x)[0] for fast in (True, False))
    assert np.isnan(ours[0])
    assert_close(ours, expected)


def test_a_label_out_of_range_is_the_kernels_error_and_changes_nothing(graph, monkeypatch):
    monkeypatch.setattr(regions, "_LEAST_SAVED", 0)
    feeds, loss, train_op = build(lambda x: x[:, 0])
    signature = Signature(feeds, (loss, train_op))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        runner = Runner(session)
        assert not traced(runner, signature, [X, Y])[1][regions.CROSS_ENTROPY]
        before = session.run(tf.global_variables())
        with pytest.raises(tf.errors.InvalidArgumentError, match="label value of 50") as caught:
            runner.run(signature, [X, np.full_like(Y, CLASSES)])
        np.testing.assert_equal(session.run(tf.global_variables()), before)
    assert caught.value.op.type == regions.CROSS_ENTROPY


def test_a_floor_of_the_data_stays_on_its_boundary(graph):
    x = tf.placeholder(tf.float32, [None, 64])
    powers = tf.floor(tf.log(x * 0.1 * 10) / tf.log(2.0))
    result = tf.tanh(powers * weights(64) + 1) * powers + 1
    values = np.resize(np.float32(2) ** np.arange(32, dtype=np.float32), [64, 64])
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        ours, ran = traced(Runner(session), Signature((x,), (result,)), [values])
        assert_close(ours, session.run([result], {x: values}))
    assert ran["PartitionedCall"] == ran["Log"] == 1


def test_uniform_numbers_are_the_same_with_a_key_and_fresh_with_no_seed(graph):
    key, shape = tf.placeholder(tf.uint64, [1]), [201, 199]
    counter = tf.constant([0, 7], tf.uint64)
    keyed = tf.raw_ops.StatelessRandomUniformV2(shape=shape, key=key, counter=counter, alg=1)
    signature = Signature((key,), (keyed, tf.random.uniform(shape), tf.random.uniform(shape)))
    with tf.Session() as session:
        runner, fed = Runner(session), [np.uint64([3])]
        (ours, *fresh), ran = traced(runner, signature, fed)
        fresh += traced(runner, signature, fed)[0][1:]
        np.testing.assert_equal(ours, session.run(keyed, {key: fed[0]}))
    assert ran["PartitionedCall"] == 3
    rows = np.reshape([*fresh, np.roll(fresh[0], 1)], [5, -1])
    assert rows.min() >= 0 and rows.max() < 1
    np.testing.assert_allclose(np.corrcoef(rows), np.eye(5), atol=0.03)
    np.testing.assert_allclose(np.histogram(rows, 10, (0, 1), density=True)[0], 1, atol=0.05)


def test_a_session_fuses_only_the_shapes_that_keep_coming(graph, monkeypatch):
    monkeypatch.setattr(payoff, "FIRST_LOOK", 3)
    feeds, loss, train_op = build()
    alone, watched = Signature(feeds, (train_op,)), Signature(feeds, (loss, train_op))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        runner = Runner(session)
        runs = [(alone, 6), (alone, 5), (alone, 6), (alone, 6), (watched, 6), (watched, 5)]
        ran = [traced(runner, run, [X[:rows], Y[:rows]])[1] for run, rows in runs]
    assert [bool(kinds["PartitionedCall"]) for kinds in ran] == [0, 0, 0, 0, 1, 0]


def test_a_quick_step_is_not_fused_because_one_of_its_feeds_is_long(graph, monkeypatch):
    monkeypatch.setattr(payoff, "_LEAST_SECS", 1e-3)
    x, long = tf.placeholder(tf.float32, [None, 256]), tf.placeholder(tf.int8, [None])
    result = tf.tanh(x * x + 1) * x + tf.cast(long[0], tf.float32)
    values = [np.ones([64, 256], np.float32), np.ones(10**6, np.int8)]
    with tf.Session() as session:
        ran = traced(Runner(session), Signature((x, long), (result,)), values)[1]
    assert not ran["PartitionedCall"]


def test_the_trainer_fuses_from_a_step_that_a_resume_keeps(tmp_path, monkeypatch):
    def model():
        tf.train.get_or_create_global_step()
        (x, y), loss, train_op = build(lambda x: block(x) + looped(x))
        return mt.Model(inputs={"x": x, "y": y}, train_op=train_op, loss=loss)

    def trained(name, *last_steps):
        for last_step in last_steps:
            options = config(tmp_path / name, last_step=last_step, batch_size=6)
            (trainer := mt.Trainer(model, options)).train({"x": X, "y": Y})
        return trainer

    monkeypatch.setattr(payoff, "FIRST_LOOK", 4)
    straight = trained("straight", 7)
    assert straight.check({"x": X, "y": Y}).plan.passes[-2:] == (fusion.JOINED, fusion.FUSED)
    assert same_bits(straight.variables(), trained("resumed", 2, 7).variables())
    monkeypatch.setattr(payoff, "FIRST_LOOK", 7)
    ours, plain = straight.variables(), trained("never fused", 7).variables()
    assert_close(ours.values(), plain.values())
    assert any((ours[name] != plain[name]).any() for name in plain)
