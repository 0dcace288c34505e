import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorflow.python.training.moving_averages import assign_moving_average
from tf_keras.src.legacy_tf_layers.normalization import batch_normalization

from monitrain.diagnostics.findings import Findings
from monitrain.diagnostics.mistakes import find_mistakes
from monitrain.model import call_layer

v1 = tf.compat.v1
BATCH = np.full((8, 2, 2, 3), 2.0, np.float32)


@pytest.fixture(params=["control flow v2", "control flow v1"])
def x(request, graph):
    if request.param.endswith("v1"):
        v1.disable_control_flow_v2()
    yield v1.placeholder(tf.float32, [None, 2, 2, 3], name="x")
    v1.enable_control_flow_v2()


@pytest.fixture
def training(graph):
    return v1.placeholder(tf.bool, [], name="training")


def minimize(result, var_list=None):
    loss = tf.reduce_mean(tf.square(result * tf.Variable(1.0, name="scale")))
    return v1.train.GradientDescentOptimizer(0.0).minimize(loss, var_list=var_list), loss


def examine(result, *feeds):
    train_op, loss = minimize(result)
    return train_op, find_mistakes([train_op], feeds, loss)


def run(fetches, feed, steps):
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        results = [session.run(fetches, feed) for _ in range(steps)]
        return results, session.run({v.op.name: v for v in v1.global_variables()})


NORMS = {
    "v1": lambda x, t: batch_normalization(x, training=True, momentum=0.5),
    "v1 switched": lambda x, t: batch_normalization(x, training=t, momentum=0.5),
    "v1 unfused": lambda x, t: batch_normalization(x, training=t, momentum=0.5, fused=False),
    "keras 2": lambda x, t: tf_keras.layers.BatchNormalization(momentum=0.5)(x, training=True),
    "keras 2 switched": lambda x, t: tf_keras.layers.BatchNormalization(momentum=0.5)(x, t),
    "keras 3": lambda x, t: keras.layers.BatchNormalization(momentum=0.5)(x, training=True),
}


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_forgotten_statistics_are_updated_for_the_trained_tower_only(x, training, norm):
    with v1.variable_scope("trained"):
        result = norm(x, training)
    with v1.variable_scope("copy"):
        tf.nn.relu(norm(x, training))
        tf.nn.relu(norm(v1.placeholder(tf.float32, x.shape), training))
    train_op, findings = examine(result, x, training)
    assert findings.errors == []
    assert "now run with each step: trained/" in findings.notes[0]
    _, values = run([train_op, findings.updates], {x: BATCH, training: True}, steps=2)
    means = [value[0] for name, value in values.items() if "moving_mean" in name]
    assert means == pytest.approx([1.5, 0, 0])


@pytest.mark.keras_3
def test_a_second_call_finds_the_same_and_changes_nothing(x, graph):
    hidden = keras.layers.BatchNormalization()(x, training=True)
    train_op, loss = minimize(keras.layers.Dropout(0.5)(hidden, training=True))
    first = find_mistakes([train_op], [x], loss)
    definition = graph.as_graph_def()
    assert find_mistakes([train_op], [x], loss) == first
    assert (len(first.updates), graph.as_graph_def()) == (3, definition)


@pytest.mark.keras_3
def test_dropout_draws_the_masks_that_keras_would(x):
    layer = keras.layers.Dropout(0.5, seed=1)
    layer(v1.placeholder(tf.float32, x.shape), training=True)
    result = layer(x, training=True)
    train_op, findings = examine(result, x)
    steps, _ = run([result, train_op, findings.updates], {x: BATCH}, steps=30)
    with tf.__internal__.eager_context.eager_mode():
        layer = keras.layers.Dropout(0.5, seed=1)
        expected = [layer(BATCH, training=True).numpy() for _ in steps]
    np.testing.assert_equal([step[0] for step in steps], expected)


@pytest.mark.keras_3
def test_keras_noise_drawn_outside_a_layer_changes_too(x):
    noise = keras.random.normal([], seed=keras.random.SeedGenerator(1))
    train_op, findings = examine(x + noise, x)
    steps, _ = run([noise, train_op, findings.updates], {x: BATCH}, steps=3)
    assert len({step[0] for step in steps}) == 3


def collect(*updates):
    for update in updates:
        v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, update)


@pytest.mark.parametrize("resource", [True, False])
def test_other_collected_updates_are_named_and_left(x, resource):
    def state(name, value=0.0):
        return v1.Variable(value, trainable=False, name=name, use_resource=resource)

    hidden = batch_normalization(x, training=True, fused=False, name="online")
    online = v1.global_variables("online/moving_mean")[0]
    error = tf.reduce_mean(x**2)
    collect(
        state("target/moving_mean", [0.0] * 3).assign(online),
        state("count").assign_add(1),
        state("average_error").assign_add(0.1 * error),
        state("last_output", BATCH).assign(hidden),
        tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, 0.0, "seen").insert(
            "a", 1.0
        ),
    )
    train_op, findings = examine(hidden + tf.sqrt(error), x)
    assert findings.errors == []
    for name in ("target/moving_mean", "count", "average_error", "last_output", "seen"):
        assert f"{name} (test_mistakes.py:" in findings.notes[-1]
    _, before = run([], {}, steps=0)
    _, after = run([train_op, findings.updates], {x: BATCH}, steps=2)
    changed = {name for name in after if np.any(after[name] != before[name])}
    assert changed == {"online/moving_mean", "online/moving_variance"}


@pytest.mark.parametrize("resource", [True, False])
@pytest.mark.parametrize("debias", [True, False])
def test_a_hand_written_normalisation_is_recognised_under_any_name(x, resource, debias):
    mean, variance = tf.nn.moments(x, [0, 1, 2])
    with v1.variable_scope("own", use_resource=resource):
        for name, moment in (("mu", mean), ("sigma", variance)):
            average = v1.get_variable(name, initializer=[0.0] * 3, trainable=False)
            collect(assign_moving_average(average, moment, 0.5, zero_debias=debias))
    train_op, findings = examine((x - mean) / (tf.sqrt(variance) + 1e-3), x)
    assert (findings.errors, len(findings.notes)) == ([], 1)
    _, values = run([train_op, findings.updates], {x: BATCH}, steps=2)
    assert values["own/mu"] == pytest.approx([2 if debias else 1.5] * 3)


@pytest.mark.parametrize("kind", ["statistic", "waited for", "counter"])
def test_a_collected_update_inside_a_loop(x, kind):
    average = v1.Variable([0.0] * 3, trainable=False, name="average")

    def body(i, h):
        mean, variance = tf.nn.moments(h, [0, 1, 2])
        update = average.assign_add([1.0] * 3 if kind == "counter" else 0.1 * (mean - average))
        collect(update)
        with tf.control_dependencies([update] if kind == "waited for" else []):
            return i + 1, (h - mean) * tf.math.rsqrt(variance + 1)

    _, findings = examine(tf.while_loop(lambda i, h: i < 2, body, [0, x])[1], x)
    said = {"statistic": findings.errors, "counter": findings.notes}.get(kind, [])
    assert [*findings.errors, *findings.notes, *findings.updates] == said
    assert kind == "waited for" or "average (test_mistakes.py:" in said[0]


def test_variables_that_a_hook_may_train_are_not_called_idle(x):
    _, loss = minimize(x)
    tf.Variable(1.0, name="unused")
    v1.train.Saver()
    count = v1.train.get_or_create_global_step().assign_add(1).op
    assert "them: unused." in find_mistakes([count], [x], loss, hooked=True).notes[0]
    assert "them: scale, unused." in find_mistakes([count], [x], loss, hooked=False).notes[0]


def test_mirrored_variables_are_examined_too(graph):
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        weight = v1.get_variable("w", initializer=1.0, use_resource=True)
        assert find_mistakes([weight.assign(2.0).op], [], None) == Findings()


def twice(layer, x):
    return layer(layer(x, training=True), training=True)


def in_cond(x, training, layers=keras.layers):
    layer = layers.BatchNormalization()
    layer.build(x.shape)
    return tf.cond(training, lambda: layer(x, training=True), lambda: layer(x, training=False))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x, t: twice(keras.layers.BatchNormalization(), x), "overwrite one another"),
        (lambda x, t: twice(keras.layers.Dropout(0.5), x), "overwrite one another"),
        (in_cond, "is inside"),
        (lambda x, t: keras.random.dropout(x, 0.5, seed=1), "constant seed"),
        (
            lambda x, t: keras.layers.SpectralNormalization(keras.layers.Dense(2))(
                x, training=True
            ),
            "before or after the optimiser",
        ),
    ],
)
@pytest.mark.keras_3
def test_what_is_unclear_is_refused(x, training, forward, message):
    _, findings = examine(forward(x, training), x, training)
    assert any(message in error and "test_mistakes.py:" in error for error in findings.errors)


def test_keras_2_is_not_sent_to_call_layer(x, training):
    errors = examine(in_cond(x, training, tf_keras.layers), x, training)[1].errors
    assert errors and all("outside the cond" in e and "call_layer" not in e for e in errors)


def frozen(x):
    layer = keras.layers.BatchNormalization(trainable=False)
    return layer(x, training=True)


def wired(x):
    result = batch_normalization(x, training=True)
    with tf.control_dependencies(v1.get_collection(v1.GraphKeys.UPDATE_OPS)):
        return tf.identity(result)


def with_manual_assigns(x):
    target = tf.Variable(0.0, trainable=False)
    target.assign(tf.reduce_mean(x))
    v1.train.Saver()
    return x + target + v1.metrics.mean(x)[0]


RIGHT = {
    "frozen": lambda x, t: frozen(x),
    "inference": lambda x, t: keras.layers.BatchNormalization()(x, training=False),
    "v1 inference": lambda x, t: batch_normalization(x, training=False),
    "wired": lambda x, t: wired(x),
    "call_layer": pytest.param(
        lambda x, t: call_layer(keras.layers.BatchNormalization(), x, training=t),
        marks=pytest.mark.keras_3,
    ),
    "manual assigns": lambda x, t: with_manual_assigns(x),
    "stateful dropout": lambda x, t: tf.nn.dropout(x, 0.5, seed=1),
    "fixed noise": lambda x, t: x + tf.random.stateless_normal([3], [1, 2]),
    "seed from the step": lambda x, t: tf.nn.experimental.stateless_dropout(
        x, 0.5, [v1.train.get_or_create_global_step(), 0]
    ),
}


@pytest.mark.parametrize("forward", RIGHT.values(), ids=RIGHT)
def test_a_right_graph_has_no_findings(x, training, forward):
    assert examine(forward(x, training), x, training)[1] == Findings()


def test_keras_2_in_its_default_inference_mode_is_not_reported(x):
    _, findings = examine(tf_keras.layers.BatchNormalization()(x), x)
    assert (findings.errors, findings.notes) == ([], [])


def test_the_other_half_of_a_gan_keeps_its_own_updates(x):
    with v1.variable_scope("generator"):
        fake = batch_normalization(x, training=True)
    generator_updates = v1.get_collection(v1.GraphKeys.UPDATE_OPS)
    with v1.variable_scope("critic"):
        score = fake * v1.get_variable("w", [])
    loss, optimizer = tf.reduce_mean(score), v1.train.GradientDescentOptimizer(0.1)
    generator_op, critic_op = (
        optimizer.minimize(loss, var_list=v1.trainable_variables(half))
        for half in ("generator", "critic")
    )
    tf.group(generator_op, generator_updates)
    assert find_mistakes([critic_op], [x], loss) == Findings()


def test_only_variables_that_no_gradient_can_reach_are_listed(x):
    names = ("used", "left_out", "stopped", "cast", "unused")
    used, left_out, stopped, cast, unused = (tf.Variable(1.0, name=name) for name in names)
    tf.Variable(1.0, trainable=False)
    result = x * used * left_out * tf.stop_gradient(stopped) * tf.cast(cast > 0, tf.float32)
    train_op, loss = minimize(result, [used, stopped, cast, unused])
    for given in (loss, None):
        (note,) = find_mistakes([train_op], [x], given).notes
        assert "does not change them: stopped, cast, unused." in note
