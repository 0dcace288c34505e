"""Random training graphs give what a plain `Session.run` loop gives, on every path."""

import functools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import monitrain as mt
from monitrain.compiler import plan, repeats
from tests.support import config, same_bits

WIDTH, BATCH, BATCHES, STEPS = 6, 8, 5, 130


class Graph:
    """A model under construction, with every choice taken from `random`."""

    def __init__(self, seed, style, data):
        self.random = np.random.default_rng(seed)
        self.resource = "references" not in style
        if "iterator" in style:
            batches = tf.data.Dataset.from_tensor_slices(data).batch(BATCH).repeat()
            self.inputs, found = {}, tf.data.make_one_shot_iterator(batches).get_next()
        else:
            self.inputs = found = {
                "x": tf.placeholder(tf.float32, [None, WIDTH]),
                "n": tf.placeholder(tf.int32, [None]),
            }
        self.x, self.n = found["x"], found["n"]
        tf.get_variable_scope().set_use_resource(self.resource)
        self.training = tf.placeholder_with_default(False, [])
        self.step = tf.train.get_or_create_global_step()

    def weights(self, *shape):
        value = np.float32(self.random.normal(scale=0.4, size=shape))
        return tf.Variable(value, use_resource=self.resource)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]


def dense(g, h):
    activation = g.pick(tf.tanh, tf.nn.elu, tf.nn.softplus, tf.sigmoid)
    return activation(h @ g.weights(WIDTH, WIDTH) + g.weights(WIDTH))


def masked(g, h):
    return h * tf.sequence_mask(g.n, WIDTH, tf.float32) + 0.1 * h


def unused_distances(g, h):
    return h + 0.0 * tf.reduce_mean(tf.sqrt(tf.reduce_sum(tf.square(h[:, None] - h), 2)))


def moving_mean(g, h):
    mean = tf.Variable(tf.zeros([WIDTH]), trainable=False, use_resource=g.resource)
    return h - mean.assign(0.9 * mean + 0.1 * tf.reduce_mean(h, 0))


def counted(g, h):
    seen = tf.Variable(0, trainable=False, use_resource=g.resource).assign_add(tf.reduce_sum(g.n))
    return h * (1 + 0.1 * tf.floor(tf.cast(seen, tf.float32) / g.pick(41, 49, 97)) % 0.25)


def training_only(g, h):
    return tf.cond(g.training, lambda: tf.sin(h) * h + h, lambda: h)


def scaled_by_the_step(g, h):
    return h * tf.cond(tf.equal(g.step % 3, 0), lambda: 0.5, lambda: 1.0)


def largest_removed(g, h):
    return h - 0.5 * tf.reduce_max(h, 1, keepdims=True)


def trimmed(g, h):
    return h + 0.1 * tf.reduce_sum(h[:, : tf.reduce_max(g.n)], 1, keepdims=True)


def chosen_rows(g, h):
    return h + 0.1 * tf.reduce_sum(tf.boolean_mask(h, g.n > 2), 0)


def branch_on_data(g, h):
    return tf.cond(g.n[0] > 2, lambda: tf.sin(h) * h, lambda: h)


def loop_on_data(g, h):
    kernel = g.weights(WIDTH, WIDTH)
    body = lambda i, h: (i + 1, tf.tanh(h @ kernel))  # noqa: E731
    return tf.while_loop(lambda i, h: i < g.n[0], body, (0, h))[1]


def embedded(g, h):
    return h + tf.nn.embedding_lookup(g.weights(7, WIDTH), g.n)


def normalised(g, h):
    image, scale = tf.reshape(h, [-1, 1, 1, WIDTH]), 1 + g.weights(WIDTH)
    return h + tf.nn.fused_batch_norm(image, scale, g.weights(WIDTH), epsilon=0.1)[0][:, 0, 0]


def counted_sometimes(g, h):
    count = tf.Variable(0.0, trainable=False, use_resource=g.resource)
    now = tf.cond(g.n[0] > 2, lambda: count.assign_add(1.0) + 0, lambda: count + 0)
    return h + 0.001 * now


def weighted_loss(g, h):
    return h + 0.1 * tf.losses.mean_squared_error(g.x[:, 0], h[:, 0], tf.cast(g.n, tf.float32))


def python_code(g, h):
    return h + tf.ensure_shape(tf.py_func(np.cos, [g.x], tf.float32), g.x.shape)


COMPILABLE = [
    *(dense, masked, unused_distances, moving_mean),
    *(counted, training_only, scaled_by_the_step, largest_removed),
    *(branch_on_data, embedded, normalised, counted_sometimes, weighted_loss),
]
OPTIMISERS = [
    tf.train.GradientDescentOptimizer,
    tf.train.AdamOptimizer,
    tf.train.AdagradOptimizer,
    tf.train.RMSPropOptimizer,
    functools.partial(tf.train.MomentumOptimizer, momentum=0.5, use_nesterov=True),
]


def build(seed, extra, style, data):
    g = Graph(seed, style, data)
    layers = [COMPILABLE[i] for i in g.random.permutation(len(COMPILABLE))]
    layers = layers if extra is dense else layers[:2]  # XLA is where ops could go wrong.
    layers.insert(g.random.integers(len(layers)), extra)
    h = functools.reduce(lambda h, layer: layer(g, h), layers, dense(g, g.x))
    loss = tf.reduce_mean(tf.square(h @ g.weights(WIDTH, 1) - g.x[:, :1] * g.x[:, 1:2]))
    rate = tf.train.exponential_decay(0.003, g.step, g.pick(41, 55), 0.7, staircase=True)
    train_op = OPTIMISERS[seed % len(OPTIMISERS)](rate).minimize(loss, g.step)
    return mt.Model(
        inputs=g.inputs,
        train_op=train_op,
        loss=loss,
        metrics={"size": tf.reduce_mean(abs(h))},
        training=g.training,
    )


def in_a_session(make, data, kind=tf.Session):
    with tf.Graph().as_default(), kind() as session:
        model = make()
        session.run(tf.global_variables_initializer())
        for step in range(STEPS):
            rows = slice(step % BATCHES * BATCH, (step % BATCHES + 1) * BATCH)
            feeds = {tensor: data[name][rows] for name, tensor in model.inputs.items()}
            session.run(model.train_op, {**feeds, model.training: True})
        return session.run({v.op.name: v for v in tf.global_variables()})


CASES = [
    (dense, "iterator", "xla"),
    (dense, "references, v1 conds", "xla"),
    (python_code, "", "step"),
    (trimmed, "references, v1 conds, iterator", "loop"),
    (chosen_rows, "", "loop"),
    (loop_on_data, "v1 conds", "loop"),
]


@pytest.mark.parametrize("seed", range(len(CASES)))
def test_every_path_and_a_resume_give_a_plain_loops_weights(seed, tmp_path, monkeypatch, request):
    monkeypatch.setattr(plan, "_SECS_SAVED_PER_STEP", 1.0)  # Compiles from step 100.
    extra, style, path = CASES[seed % len(CASES)]
    if "v1 conds" in style and tf.control_flow_v2_enabled():
        tf.disable_control_flow_v2()
        request.addfinalizer(tf.enable_control_flow_v2)
    random = np.random.default_rng(seed)
    rows = BATCH * BATCHES - 3 * ("iterator" in style)  # Then the last batch is uneven.
    data = {"x": np.float32(random.normal(size=(rows, WIDTH))), "n": random.integers(1, 6, rows)}
    data["n"] = np.int32(data["n"])
    given = None if "iterator" in style else data

    def make():
        return build(seed, extra, style, data)

    def train(run_dir=None, last_step=STEPS, **options):
        options |= {"log_every_steps": int(random.integers(2, 40)), "batch_size": BATCH}
        trainer = mt.Trainer(make, config(run_dir, last_step=last_step, shuffle=False, **options))
        return trainer.train(given).path, trainer.variables()

    expected = in_a_session(make, data)
    train(tmp_path, int(random.integers(101, STEPS)))
    taken, resumed = train(tmp_path)
    assert (
        taken
        == mt.Trainer(make, config(batch_size=BATCH, last_step=STEPS)).check(given).plan.path
        == path
    )
    assert resumed.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(resumed[name], value, rtol=1e-3, atol=1e-5, err_msg=name)
    assert same_bits(resumed, train()[1] if path == "xla" else expected)
    if path == "xla" and given:
        made, compile_run = [], repeats.XlaRun
        monkeypatch.setattr(repeats, "XlaRun", lambda *a: made.append(compile_run(*a)) or made[-1])
        monkeypatch.setattr(repeats, "_FIRST_LOOK", 1)
        monkeypatch.setattr(plan, "_SECS_SAVED_PER_CALL", 1.0)
        monkeypatch.setattr(plan, "_SECS_SAVED_PER_OP", 1.0)
        for name, value in in_a_session(make, data, mt.Session).items():
            np.testing.assert_allclose(value, expected[name], rtol=1e-3, atol=1e-5, err_msg=name)
        assert max(run.compiled_runs for run in made) > 100
    if seed % 4 == 0:
        assert same_bits(train(fast=False)[1], expected)
