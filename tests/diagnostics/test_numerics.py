import inspect
import io
import re

import numpy as np
import pytest
import tensorflow as tf

from monitrain.compiler.randomness import key_random_ops
from monitrain.diagnostics.numerics import NumericsWatch, diverged_error
from monitrain.errors import DivergedError
from monitrain.graph import Signature
from tests.compiler.random_places import control_flow, true

v1 = tf.compat.v1
pytestmark = pytest.mark.usefixtures("graph")


@pytest.fixture
def watch(graph, tmp_path):
    """Runs steps under a watch, in a finalized graph, and returns the last one's results."""

    def run(fetches, feeds=None, *, steps=1, directory=str(tmp_path), **options):
        feeds = feeds or {}
        start = [v1.global_variables_initializer(), v1.local_variables_initializer()]
        start.append(v1.tables_initializer())
        signature = Signature(tuple(feeds), tuple(fetches))
        values = [np.asarray(value, t.dtype.as_numpy_dtype) for t, value in feeds.items()]
        graph.finalize()
        with v1.Session() as session:
            session.run(start)
            watcher = NumericsWatch(session, directory, **options)
            return [watcher.run(signature, values, step) for step in range(1, steps + 1)][-1]

    return run


@pytest.fixture
def failure(watch):
    def run(*args, **options):
        with pytest.raises(DivergedError) as caught:
            watch(*args, **options)
        return str(caught.value)

    return run


def minimise(loss, rate=0.1):
    return v1.train.GradientDescentOptimizer(rate).minimize(loss)


def weight(value=(1.0, 1.0), resource=True):
    return v1.Variable(value, name="w", use_resource=resource)


def blamed(message):
    return re.search(r"made by \S+ \((\w+)\)", message)[1]


def line_of(function):
    return f"test_numerics.py:{inspect.getsourcelines(function)[1] + 1}"


def logarithm(x):
    return tf.math.log(x)


def root(x):
    return tf.sqrt(x)


def in_loop(f, x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y + f(x)), (0, 0 * x))[1]


PLACES = {
    "plain": lambda f, x: f(x),
    "cond": lambda f, x: tf.cond(true(), lambda: f(x), lambda: x),
    "while": in_loop,
    "map": tf.map_fn,
    "nested": lambda f, x: tf.map_fn(
        lambda y: tf.cond(true(), lambda: in_loop(f, y), lambda: y), x
    ),
    "function": lambda f, x: tf.function(f, autograph=False)(x),
    "compiled": lambda f, x: tf.function(f, autograph=False, jit_compile=True)(x),
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("forward", [True, False])
def test_the_op_and_its_line_are_named(failure, place, version, forward):
    x = v1.placeholder(tf.float32, [2], name="x")
    with control_flow(version):
        f = logarithm if forward else root
        loss = tf.reduce_sum(PLACES[place](f, weight(resource=version == 2) * x))
        train_op = minimise(loss)
    message = failure([train_op, loss], {x: [4, -3 if forward else 0]})
    assert message.startswith("Training diverged at step 1")
    assert blamed(message) == ("Log" if forward else "SqrtGrad")
    assert f"({'Log' if forward else 'Sqrt'}) at {line_of(f)}:" in message
    assert ("in the gradient of" in message) != forward
    assert ("not finite: w\n" in message) != forward


@pytest.mark.parametrize("resource", [False, True])
def test_ranges_come_from_the_weights_before_the_update(failure, resource):
    w = weight([2.5, 7.0], resource)
    loss = tf.reduce_sum(w + 1e-30 * root(w))  # TensorFlow may fold a product with 0 away.
    message = failure([minimise(loss, rate=1.0), loss], steps=9)
    assert "step 4: Sum:0 is nan" in message
    assert "float32[2] from -0.5 to 4\n" in message


def test_a_healthy_run_is_a_plain_run(graph, watch):
    graph.seed = 1
    w = weight()
    loss = tf.reduce_sum(tf.nn.dropout(w * tf.random.normal([2]), 0.3) ** 2)
    fetches = [minimise(loss), loss]
    with v1.Session() as session:
        session.run(w.initializer)
        expected = [session.run(fetches) for _ in range(5)][-1]
    assert watch(fetches, steps=5) == expected


MASKS = {
    "constant": lambda x: x + tf.constant([0, -np.inf]),
    "where": lambda x: tf.where([True, False], x, -np.inf),
    "log": lambda x: x + tf.math.log([1.0, 0.0]),
    "variable": lambda x: x + tf.Variable([0, -np.inf], trainable=False),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("x", "culprit"), [(1, None), (200, "Exp"), (-200, "Rsqrt")])
def test_a_mask_is_not_blamed(watch, failure, mask, x, culprit):
    scale = tf.exp(weight() * x)
    loss = tf.nn.softmax(MASKS[mask](scale))[0] + tf.math.rsqrt(scale[0])
    fetches = [minimise(loss), loss]
    if culprit:
        assert blamed(failure(fetches)) == culprit
    else:
        assert np.isfinite(watch(fetches, steps=2)[1])


def test_a_row_that_is_all_mask_blames_the_softmax(failure):
    loss = tf.nn.softmax(weight() - np.inf)[0]
    message = failure([minimise(loss), loss])
    assert blamed(message) == "Softmax"
    assert "with 2 -inf" in message


@pytest.mark.parametrize("place", ["plain", "cond", "while", "function"])
@pytest.mark.parametrize("where", [tf.where, v1.where])
def test_a_nan_that_is_discarded_is_not_blamed(failure, where, place):
    def both(x):
        early = logarithm(x)
        with tf.control_dependencies([early]):
            late = root(x)
        with tf.control_dependencies([late]):
            return where(x > 0, early, late) + where(x > 0, tf.math.rsqrt(x), x)

    loss = PLACES[place](both, weight(-1.0) * 1)
    assert blamed(failure([loss], loss=loss)) == "Sqrt"


def test_causes_are_told_apart_within_one_tensor(failure):
    loss = tf.reduce_sum(tf.where([False, True], root(logarithm(weight([-1.0, 0.5]))), 0))
    assert blamed(failure([loss], loss=loss)) == "Sqrt"


def test_best_losses_and_empty_metrics_are_no_alarm(watch):
    w = weight()
    loss = tf.reduce_sum(w**2)
    never_set, best, reset = (tf.Variable(v, trainable=False) for v in (np.inf, np.inf, 1.0))
    chosen = tf.cast(w > 9, tf.float32)
    metric = tf.reduce_sum(w * chosen) / tf.reduce_sum(chosen)
    updates = [best.assign(tf.minimum(best, loss)), reset.assign(np.inf), never_set + 0]
    fetches = [metric, minimise(loss), loss, *updates, v1.metrics.mean(metric)[1]]
    assert np.isnan(watch(fetches, steps=3)[0])


@pytest.mark.parametrize("resource", [False, True])
def test_an_overflow_inside_the_optimiser(failure, resource):
    train_op = v1.train.AdamOptimizer().minimize(tf.reduce_sum(weight(resource=resource) * 1e30))
    message = failure([train_op])
    assert "not finite: w/Adam_1\n" in message
    assert blamed(message).endswith("ApplyAdam")


@pytest.mark.parametrize("resource", [False, True])
def test_a_sparse_update(failure, resource):
    loss = tf.reduce_sum(root(tf.gather(weight([[1.0], [0.0], [2.0]], resource), [1, 2])))
    assert blamed(failure([minimise(loss)])) == "SqrtGrad"


def test_a_gradient_from_a_tape(failure):
    w = weight([0.0, 1.0])
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(root(w))
    message = failure([w.assign_sub(tape.gradient(loss, w)), loss])
    assert f"in a gradient next to Sqrt at {line_of(root)}" in message


def test_a_gradient_penalty_names_the_users_op(failure):
    w = weight([0.0, 1.0])
    (slope,) = tf.gradients(tf.pow(w, 1.5), w)
    assert "in the gradient of Pow (Pow) at test_numerics.py" in failure([minimise(slope)])


@pytest.mark.parametrize("directory", [None, "ram://numerics/run"])
def test_a_bad_input_is_named_and_the_batch_saved(failure, directory, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    x = v1.placeholder(tf.bfloat16, [2], name="x")
    text = v1.placeholder(tf.string, [1], name="text")
    loss = tf.reduce_sum(weight() * tf.cast(x, tf.float32) * tf.strings.to_number(text))
    message = failure([minimise(loss)], {x: [2, np.nan], text: ["3"]}, directory=directory)
    assert "Input x:0 is not finite: bfloat16[2] = 2, with 1 NaN" in message
    assert "there from the start, in x (Placeholder) at test_numerics.py" in message
    with tf.io.gfile.GFile(message.rpartition("saved in ")[2], "rb") as file:
        batch = np.load(io.BytesIO(file.read()), allow_pickle=False)
    np.testing.assert_array_equal(batch["x:0"], [2, np.nan])
    assert batch["text:0"].tolist() == [b"3"]


def test_a_directory_that_cannot_be_made_does_not_hide_the_cause(failure, tmp_path):
    (tmp_path / "file").touch()
    x = v1.placeholder(tf.float32)
    message = failure([minimise(root(weight() * x))], {x: 0}, directory=str(tmp_path / "file/run"))
    assert blamed(message) == "SqrtGrad"
    assert "could not be saved" in message


@pytest.mark.parametrize("version", [None, 1, 2])
def test_a_batch_read_in_the_graph_is_replayed(failure, tmp_path, version):
    iterator = v1.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices([4.0, 9, -7, 1]))
    with control_flow(version):
        x = tf.cond(true(), iterator.get_next, lambda: 0.0) if version else iterator.get_next()
    message = failure([minimise(weight() * root(x))], steps=4)
    assert "step 3" in message
    assert "float32[] = -7\n" in message
    assert list(np.load(tmp_path / "diverged-step-3.npz").values()) == [-7]


def test_a_batch_read_out_of_reach_is_reported(failure):
    iterator = v1.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices([4.0, -7]))
    w = weight(1.0)
    step = tf.function(lambda: w.assign(root(iterator.get_next())), autograph=False)()
    assert "reads its batch inside a function" in failure([step.op], steps=2)


@pytest.mark.parametrize("keyed", [False, True])
def test_the_replay_has_the_same_random_draws(graph, failure, keyed):
    graph.seed = 4

    def rarely_negative(x):
        return root(x + 3 + tf.random.normal([2]))

    w = weight([0.0, 0.0])
    loss = tf.reduce_sum(in_loop(rarely_negative, w) if keyed else rarely_negative(w))
    if keyed:
        key_random_ops([loss])
    message = failure([loss], steps=5000, loss=loss)
    assert f"(Sqrt) at {line_of(root)}" in message
    assert "new numbers" not in message


def test_draws_out_of_reach_are_owned_up_to(failure):
    loss = in_loop(lambda x: root(x - tf.random.uniform([])), weight(0.0))
    message = failure([loss], loss=loss)
    assert blamed(message) == "Sqrt"
    assert "drew new numbers" in message


def test_a_keyed_sampler_hides_no_draws(failure):
    def sampled(w):
        return tf.nn.sampled_softmax_loss(w, tf.zeros(9), tf.ones([1, 1], tf.int64), w[:1], 3, 9)[0]

    loss = tf.function(sampled, autograph=False)(root(-weight([[1.0]] * 9))) + 0
    key_random_ops([loss])
    message = failure([loss], loss=loss)
    assert blamed(message) == "Sqrt"
    assert "new numbers" not in message


def test_python_functions_run_once_and_tables_are_there(failure):
    calls = []
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0], [-5.0]), 1.0)
    looked_up = tf.map_fn(table.lookup, tf.constant([0, 1]), fn_output_signature=tf.float32)
    same = tf.numpy_function(lambda x: calls.append(x) or x, [root(looked_up)], tf.float32)
    assert blamed(failure([minimise(weight() * same)])) == "Sqrt"
    assert len(calls) == 1


def test_the_cheap_report():
    x, y = v1.placeholder(tf.float32, name="x"), v1.placeholder(tf.string, name="y")
    feeds = {x: np.float32([1, np.inf, 3]), y: np.array([b"a"], object)}
    assert str(diverged_error(7, loss=np.nan, variables=["a/w", "b"], feeds=feeds)).split("\n") == [
        "Training diverged at step 7: the loss is nan.",
        "  Variables that are not finite: a/w, b",
        "  Input x:0 is not finite: float32[3] from 1 to 3, with 1 +inf",
        "  To find the op that caused it, run again with debug_numerics or MONITRAIN_DEBUG=1.",
    ]
