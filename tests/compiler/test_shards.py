"""A batch that is divided among the cores gives what the whole batch gives."""

import gc
import os

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from hypothesis import given
from hypothesis import strategies as st

import monitrain as mt
from monitrain.compiler import fusion
from monitrain.compiler.fusion import payoff, regions, shards
from monitrain.compiler.runner import Runner
from monitrain.graph import Signature
from tests.compiler import test_fused_runs as fused
from tests.compiler.test_fused_runs import TRACE, assert_close, descend, weights
from tests.compiler.test_passes import control_flow
from tests.support import config, same_bits

N = 6  # Every axis has this size, so that mistaking one for another fails by value.
X = np.random.default_rng(0).normal(size=(N, N, N, N)).astype(np.float32)
Y = np.int32([0, 5, 1, 4, 2, 2])
ONES = [1, 1, 1, 1]
REAL_CORES = fusion.free_cores


@pytest.fixture(autouse=True)
def small_models_at_once(monkeypatch, caplog):
    for name in ("FIRST_LOOK", "PATIENCE", "_LEAST_SECS", "_SECS_PER_COPIED"):
        monkeypatch.setattr(payoff, name, 0)
    monkeypatch.setattr(payoff, "_LEAST_SAVED_SHARE", -np.inf)
    monkeypatch.setattr(payoff, "_OPS_PER_FIRST_LOOK", 10**6)
    monkeypatch.setattr(shards, "_MOST_WHOLE", 100)
    monkeypatch.setattr(regions, "_LEAST_SAVED", np.inf)  # Compiling is slow.
    monkeypatch.setattr(fusion, "free_cores", lambda config: 2)
    with control_flow(v2=False):
        yield
    assert not [r for r in caplog.get_records("call") if "as written" in r.getMessage()]


def convolved(h):
    return tf.tanh(tf.nn.conv2d(h, weights(3, 3, N, N) / 4, ONES, "SAME"))


def build(layer=convolved, optimise=descend, inputs=None):
    x, y = inputs or (tf.placeholder(tf.float32, [None, N, N, N]), tf.placeholder(tf.int32, [None]))
    first = convolved(x)
    with tf.name_scope("layer"):
        h = layer(first)
    h = tf.reshape(h, [N, -1])
    logits = h @ weights(h.shape.as_list()[1] or N**3, N)
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits))
    return (x, y), loss, optimise(loss)


def traced(runner, signature, values):
    """The results of a run, and the names of the ops that ran as a second shard."""
    metadata = tf.RunMetadata()
    results = runner.run(signature, values, TRACE, metadata)
    (device,) = metadata.step_stats.dev_stats
    return results, [node.node_name for node in device.node_stats if "/shard_1" in node.node_name]


def train(fast, *model, extra=lambda: (), settings=None):
    with tf.Graph().as_default(), tf.Session(config=settings) as session:
        feeds, loss, train_op = build(*model)
        signature, runner = Signature(feeds, (loss, train_op, *extra())), Runner(session, fast=fast)
        session.run(tf.global_variables_initializer())
        for _ in range(2):
            (loss, _, *others), divided = traced(runner, signature, [X, Y])
        return [loss, *session.run(tf.global_variables()), *others], divided


def compare(*model, **options):
    """Check against plain runs. Returns the ops that were divided."""
    (ours, divided), (expected, _) = (train(fast, *model, **options) for fast in (True, False))
    assert_close(ours, expected)
    return divided


def normalised(h, *, training=True):
    """The averages change before the result is used, as with `updates_collections=None`."""
    with tf.init_scope():
        mean, variance = (tf.Variable(np.ones(N, "f"), False, use_resource=False) for _ in "mv")
        scale, offset = 1 + weights(N), weights(N)
    h, *found = tf.nn.fused_batch_norm(h, scale, offset, mean, variance, is_training=training)
    pairs = zip((mean, variance), found, strict=True)
    with tf.control_dependencies(
        [old.assign_sub((old - new) / 2) for old, new in pairs] * training
    ):
        return tf.identity(h)


def swapped(h):
    return tf.transpose(h, [1, 0, 2, 3])


# Each gives a result of the same shape, and treats every example apart.
BY_EXAMPLE = {
    "transposed convolution": lambda h: tf.nn.conv2d_transpose(
        h[:, ::2, ::2], weights(3, 3, N, N), tf.shape(h), [1, 2, 2, 1]
    ),
    "depthwise": lambda h: tf.nn.depthwise_conv2d(h, weights(3, 3, N, 1), ONES, "SAME"),
    "3-D": lambda h: tf.nn.conv3d(h[..., None], weights(2, 2, 2, 1, 1), [1] * 5, "SAME")[..., 0],
    "pools": lambda h: tf.nn.max_pool2d(h, 2, 1, "SAME") + tf.nn.avg_pool2d(h, 3, 1, "SAME"),
    "LRN": lambda h: tf.nn.lrn(h, 2),
    "resizing": lambda h: tf.image.resize_bilinear(
        tf.image.resize_nearest_neighbor(h, [4, 4]), [N, N]
    ),
    "bias": lambda h: tf.nn.bias_add(h, weights(N)) * weights(N, 1),
    "a weight for each example": lambda h: h * weights(N, 1, 1, 1),
    "softmax": lambda h: tf.nn.softmax(h, 1) + tf.nn.log_softmax(h),
    "attention": lambda h: tf.matmul(tf.matmul(h, h, transpose_b=True), h, transpose_a=True) / N,
    "einsum": lambda h: tf.einsum("abcd,de->abec", h, weights(N, N)),
    "moments": lambda h: h - tf.reduce_mean(h, [1, -1], True) * tf.reduce_max(h, 2, True),
    "stacking": lambda h: tf.stack(tf.unstack(h, axis=1)[::-1], 2),
    "joining": lambda h: tf.concat(tf.split(h, [2, 4], 3)[::-1], 3),
    "padding": lambda h: tf.pad(h[:, 1:, :-1], [[0, 0], [0, 1], [1, 0], [0, 0]], "REFLECT"),
    "slicing": lambda h: tf.tile(tf.slice(h, [0, 1, 0, 0], [-1, 2, -1, -1]), [1, 3, 1, 1]),
    "selecting": lambda h: tf.where(Y > 1, h, -h * h) + tf.where_v2(h > 0, h, 0.5),
    "one-hot": lambda h: h * tf.one_hot(tf.argmax(h, 3), N, axis=1),
    "time first": lambda h: swapped(
        tf.reshape(tf.reshape(swapped(h), [-1, N]) @ weights(N, N), tf.shape(h))
    ),
}
# Each mixes the examples.
ACROSS_EXAMPLES = {
    "batch norm": normalised,
    "batch norm in inference": lambda h: normalised(h, training=False),
    "batch norm by hand": lambda h: tf.nn.batch_normalization(
        h, *tf.nn.moments(h, [0, 1, 2]), None, None, 1e-3
    ),
    "the batch's maximum": lambda h: h - tf.reduce_max(h, 0),
    "a softmax over the batch": lambda h: tf.nn.softmax(h, 0),
    "reversed": lambda h: h[::-1] + tf.reverse(h, [0]) * h,
    "rotated": lambda h: tf.concat([h[1:], h[:1]], 0) * h,
    "halves": lambda h: tf.tile(tf.add(*tf.split(h, 2)), [2, 1, 1, 1]),
    "transposed": lambda h: swapped(h) * h,
    "pairs": lambda h: tf.einsum("abcd,ebcd->aecd", h, h) / N,
    "similarities": lambda h: tf.reshape(
        tf.matmul(rows := tf.reshape(h, [N, -1]), rows, transpose_b=True) @ rows / 50, tf.shape(h)
    ),
    "regrouped": lambda h: tf.reshape(tf.nn.softmax(tf.reshape(h, [9, -1])), tf.shape(h)),
    "gathered": lambda h: tf.gather(h, Y) + tf.cumsum(h) / N,
    "a norm": lambda h: h / tf.sqrt(tf.nn.l2_loss(h)) + tf.reduce_mean(h) + 1,
    "seeded noise": lambda h: tf.nn.dropout(h, rate=0.3, seed=1),
    "a seeded choice": lambda h: h * tf.cast(tf.multinomial(h[:, 0, 0], N, seed=1), h.dtype) / N,
}
LAYERS = BY_EXAMPLE | ACROSS_EXAMPLES


@pytest.mark.parametrize("name", BY_EXAMPLE)
def test_a_layer_that_treats_examples_apart_is_divided(name):
    divided = compare(lambda h: convolved(LAYERS[name](h)))
    assert any("gradients/layer/" in op for op in divided)
    assert any("gradients/Conv2D_grad/" in op for op in divided)


@pytest.mark.parametrize("name", ACROSS_EXAMPLES)
def test_a_layer_that_mixes_examples_sees_them_all(name):
    assert compare(lambda h: convolved(LAYERS[name](h)))


@given(st.lists(st.sampled_from(list(LAYERS)), min_size=2, max_size=3), st.sampled_from([2, 3]))
def test_any_chain_of_layers_in_any_number_of_shards(names, cores):
    def chain(h):
        for name in names:
            h = tf.ensure_shape(tf.tanh(LAYERS[name](h)), X.shape) + h
        return h

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fusion, "free_cores", lambda config: cores)
        assert compare(chain)


@pytest.mark.parametrize("name", ["an optimiser written by hand", "a branch", "an early write"])
def test_shards_are_fused(name, monkeypatch):
    monkeypatch.setattr(regions, "_LEAST_SAVED", 30_000)
    (ours, ran), (expected, plain) = (fused.train(f, *fused.MODELS[name]) for f in (True, False))
    assert_close(ours, expected)
    assert ran["PartitionedCall"] and ran["MatMul"] > plain["MatMul"]


def test_each_shard_goes_through_a_loop_alone():
    (ours, ran), (expected, _) = (fused.train(fast, fused.looped) for fast in (True, False))
    assert_close(ours, expected)
    assert not ran["Enter"] and ran["Sigmoid"] == 2 * 3 * fused.STEPS


def test_a_read_after_a_write_sees_the_new_value():
    def layer(h):
        scale = tf.Variable(np.ones(N, np.float32), trainable=False, use_resource=False)
        with tf.control_dependencies([scale.assign_add(tf.reduce_mean(h * h, [0, 1, 2]))]):
            return convolved(h * scale)

    assert compare(layer)


def with_a_flag(training):
    """Layers as `tf.layers` and Keras write them for a `training` that is a tensor."""

    def layer(h):
        scale = 1 + weights(N)
        h = tf.cond(training, lambda: normalised(h), lambda: normalised(h * 2, training=False))
        noise = tf.random.uniform(X.shape, seed=2)
        h = tf.cond(~training, lambda: h + noise, lambda: tf.nn.dropout(h, rate=0.3, seed=1))

        def inner():
            return tf.cond(training, lambda: h * scale, lambda: tf.tanh(h))

        return convolved(tf.cond(training, inner, lambda: h / scale))

    return layer


def after_updates(loss):
    calls = tf.Variable(0.0, trainable=False, use_resource=False)
    with tf.control_dependencies([calls.assign_add(loss)]):
        return descend(loss)


@pytest.mark.parametrize("default", [None, True])
def test_a_flag_settles_its_branches_for_each_of_its_values(default):
    def trained(fast):
        with tf.Graph().as_default(), tf.Session() as session:
            flag = tf.placeholder_with_default(True, []) if default else tf.placeholder(tf.bool)
            feeds, loss, train_op = build(with_a_flag(flag), after_updates)
            session.run(tf.global_variables_initializer())
            runner, divided = Runner(session, fast=fast), []
            for value in (True, False, default or True, False):
                fed = {} if value is default else {flag: np.array(value)}
                signature = Signature((*feeds, *fed), (loss, train_op))
                divided.append(traced(runner, signature, [X, Y, *fed.values()])[1])
            return session.run(tf.global_variables()), divided

    (ours, divided), (expected, _) = trained(True), trained(False)
    assert_close(ours, expected)
    assert all(any("gradients/Conv2D_grad/" in op for op in ops) for ops in divided[::2])
    assert all(any("layer/Conv2D" in op for op in ops) for ops in divided[::2])


def test_resource_variables_and_a_gradient_of_a_gradient():
    def penalised(loss):
        (slope,) = tf.gradients(loss, tf.get_default_graph().get_tensor_by_name("Tanh:0"))
        return tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss + tf.reduce_sum(slope**2))

    assert compare(lambda h: convolved(h) * weights(N, resource=True), penalised)


def test_what_hooks_fetch_changes_no_bit():
    def inner():
        ops = tf.get_default_graph().get_operations()
        kinds = ("Tanh", "TanhGrad", "FusedBatchNormV3", "Conv2DBackpropFilter")
        return [tf.reduce_sum(op.outputs[0], 0) for op in ops if op.type in kinds]

    watched, alone = train(True, normalised, extra=inner)[0], train(True, normalised)[0]
    np.testing.assert_equal(watched[: len(alone)], alone)
    assert compare(normalised, extra=inner)


def test_each_shard_draws_its_own_unseeded_numbers(graph):
    x = tf.placeholder(tf.float32, [2, 8])
    h = x @ tf.Variable(tf.zeros([8, 4096]))
    noisy = h + tf.random.uniform(tf.shape(h))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        (rows,), divided = traced(
            Runner(session), Signature((x,), (noisy,)), [np.ones([2, 8], "f")]
        )
    assert any("RandomUniform" in op for op in divided)
    assert abs(np.corrcoef(rows)[0, 1]) < 0.1


def test_a_batch_is_read_once_and_its_text_arrives_whole(graph):
    batches = tf.data.Dataset.from_tensor_slices(
        (np.stack([X, -X]), np.stack([Y, Y]), [b"a\0", b"b\0"])
    )
    x, y, name = tf.data.make_one_shot_iterator(batches).get_next()
    _, loss, train_op = build(inputs=(x, y))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        runner, signature = Runner(session), Signature((), (name, loss, train_op))
        for expected in (b"a\0", b"b\0"):
            results, divided = traced(runner, signature, [])
            assert divided and results[0] == expected
        with pytest.raises(tf.errors.OutOfRangeError):
            runner.run(signature, [])


def test_an_error_in_a_shard_names_the_users_op_and_changes_nothing(graph):
    feeds, loss, train_op = build()
    signature = Signature(feeds, (loss, train_op))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        runner = Runner(session)
        assert any(regions.CROSS_ENTROPY in op for op in traced(runner, signature, [X, Y])[1])
        before = session.run(tf.global_variables())
        with pytest.raises(tf.errors.InvalidArgumentError, match="label value of 6") as caught:
            runner.run(signature, [X, np.int32([0, 0, 0, 0, 0, N])])
        np.testing.assert_equal(session.run(tf.global_variables()), before)
    assert caught.value.op.type == regions.CROSS_ENTROPY and caught.value.op.graph is graph


def test_a_batch_that_does_not_divide_stays_whole(monkeypatch):
    monkeypatch.setattr(fusion, "free_cores", lambda config: 4)
    assert not compare()


@pytest.mark.skipif(REAL_CORES(tf.ConfigProto()) not in (2, 3), reason="needs 2 or 3 cores")
@pytest.mark.parametrize(
    "setting", ["intra_op_parallelism_threads", "inter_op_parallelism_threads"]
)
def test_a_session_that_asks_for_one_thread_gets_no_shards(setting, monkeypatch):
    monkeypatch.setattr(fusion, "free_cores", REAL_CORES)
    assert compare()
    assert not compare(settings=tf.ConfigProto(**{setting: 1}))


@pytest.mark.skipif(
    not os.path.isdir("/proc/self/task"), reason="counts threads as Linux lists them"
)
def test_the_shards_threads_end_with_the_session():
    def threads_after_training():
        assert train(True)[1]
        gc.collect()
        return len(os.listdir("/proc/self/task"))

    first = threads_after_training()
    assert min(threads_after_training() for _ in range(3)) <= first


def test_the_trainer_names_the_shards_and_resumes_exactly(tmp_path, monkeypatch):
    def model():
        tf.train.get_or_create_global_step()
        (x, y), loss, train_op = build(lambda h: tf.nn.dropout(normalised(h), rate=0.2))
        return mt.Model(inputs={"x": x, "y": y}, train_op=train_op, loss=loss)

    def trained(name, *last_steps):
        for last_step in last_steps:
            options = config(tmp_path / name, last_step=last_step, batch_size=N)
            (trainer := mt.Trainer(model, options)).train({"x": X, "y": Y})
        return trainer

    monkeypatch.setattr(payoff, "FIRST_LOOK", 3)
    straight = trained("straight", 7)
    assert fusion.SHARDED in straight.check({"x": X, "y": Y}).plan.passes
    assert same_bits(straight.variables(), trained("resumed", 2, 5, 7).variables())
    monkeypatch.setattr(fusion, "free_cores", lambda config: 1)
    ours, whole = straight.variables(), trained("whole", 7).variables()
    assert_close(ours.values(), whole.values())
    assert not same_bits(ours, whole)
