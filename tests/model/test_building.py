import gc
import random
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from monitrain.model import call_layer
from monitrain.model.building import build_model

v1 = tf.compat.v1


def finish(result, step=None, var_list=None):
    loss = tf.reduce_sum(result)
    train_op = v1.train.GradientDescentOptimizer(0.1).minimize(loss, step, var_list)
    return mt.Model(inputs={}, train_op=train_op, loss=loss)


def built(build, params=None, *, seed=0, facts=None, freeze=()):
    return build_model(build, params or {}, seed=seed, facts=facts or {}, freeze=freeze)


def values(model, steps=0):
    with model.graph.as_default(), v1.Session() as session:
        session.run(v1.global_variables_initializer())
        for _ in range(steps):
            session.run(model.train_op)
        return session.run({v.op.name: v for v in v1.global_variables()})


def sized(input_shape, hidden=4, num_classes=2):
    return finish(v1.get_variable("w", [*input_shape, hidden]))


def test_parameters_come_from_the_user_then_the_data_then_the_defaults():
    facts = {"input_shape": lambda: (3,), "num_classes": lambda: 1 / 0, "specs": lambda: 1 / 0}
    result = built(sized, {"num_classes": 7}, facts=facts)
    assert result.params == {"input_shape": (3,), "hidden": 4, "num_classes": 7}
    assert values(result.model)["w"].shape == (3, 4)


def test_positional_and_open_ended_parameters():
    def build(size, /, **rest):
        return finish(v1.get_variable(rest["name"], [size]))

    assert values(built(build, {"size": 2, "name": "q"}).model)["q"].shape == (2,)


def in_another_graph():
    with tf.Graph().as_default():
        return finish(tf.Variable(1.0))


@pytest.mark.parametrize(
    ("build", "params", "message"),
    [
        (sized, {"hiden": 1}, "Did you mean 'hidden'.*hidden, input_shape, num_classes"),
        (sized, {}, "sized needs a value for input_shape. There is no data"),
        (lambda: None, {}, "returned None.*return mt.Model"),
        (lambda: keras.Sequential(), {}, "returned a Sequential.*from_keras"),
        (in_another_graph, {}, "another graph"),
        (lambda: v1.get_variable("global_step", []), {}, "float32, and must be an integer"),
    ],
)
def test_mistakes_are_named(build, params, message):
    with pytest.raises(mt.UsageError, match=message):
        built(build, params)


@pytest.mark.keras_3
@pytest.mark.parametrize(
    "build", [lambda: v1.layers.dense(tf.ones([1, 1]), 1), lambda: v1.nn.rnn_cell.GRUCell(1)]
)
def test_v1_layers_name_their_extra(build):
    with pytest.raises(mt.UsageError, match=r"legacy.*TF_USE_LEGACY_KERAS=1"):
        built(build)


def collected(name):
    step = tf.Variable(0, name=name, trainable=False)
    v1.add_to_collection(v1.GraphKeys.GLOBAL_STEP, step)
    return step


@pytest.mark.parametrize(
    "make_step",
    [
        v1.train.get_global_step,
        v1.train.get_or_create_global_step,
        v1.train.create_global_step,
        lambda: tf.Variable(0, name="global_step", trainable=False),
        lambda: v1.get_variable("global_step", initializer=0, trainable=False, use_resource=False),
        lambda: collected("global_step"),
        lambda: collected("counter"),
    ],
)
def test_every_way_to_get_a_global_step_gives_the_one_step(make_step):
    model = built(lambda: finish(tf.Variable(1.0, name="w"), make_step())).model
    step = v1.train.get_global_step(model.graph).op.name
    assert values(model, steps=3) == {step: 3, "w": pytest.approx(0.7)}


def random_everywhere():
    hidden = call_layer(keras.layers.Dropout(0.5), tf.ones([4, 3]), training=True)
    drawn = [np.random.normal(), random.random(), tf.random.normal([])]
    scalars = [tf.Variable(tf.cast(value, tf.float32)) for value in drawn]
    scalars += [keras.Variable(keras.random.normal, shape=[], name=name).value for name in "ab"]
    return finish(keras.layers.Dense(2)(hidden) + tf.add_n(scalars))


@pytest.mark.parametrize("seed", [0, 2**32, 2**63 - 1])
@pytest.mark.keras_3
def test_one_seed_gives_one_model_with_the_same_names(seed):
    first, again, other = (
        values(built(random_everywhere, seed=s).model, steps=2) for s in (seed, seed, seed ^ 5)
    )
    np.testing.assert_equal(first, again)
    assert first.keys() == other.keys()
    assert first["a"] != first["b"]
    for name in ("dense/kernel", "Variable", "Variable_1", "Variable_2", "a"):
        assert np.all(first[name] != other[name])


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.keras_3
def test_the_callers_generators_and_names_are_untouched(fails):
    def build():
        keras.config.set_dtype_policy("float64")
        keras.config.set_dtype_policy("float64" if fails else "float32")
        return None if fails else random_everywhere()

    def draws(between):
        keras.utils.set_random_seed(1)
        keras.random.normal([])
        number = int(keras.layers.Dense(1).name.partition("_")[2] or 0)
        between()
        layer = keras.layers.Dense(1)
        assert (layer.name, layer.dtype) == (f"dense_{number + 1}", "float32")
        tensors = keras.random.normal([]), tf.random.normal([])
        return random.random(), np.random.normal(), *map(float, tensors)

    def attempt():
        with pytest.raises(mt.UsageError) if fails else tf.name_scope("fine"):
            built(build)

    try:
        assert draws(attempt) == draws(lambda: None)
    finally:
        tf.random.set_seed(None)


@pytest.mark.keras_3
def test_nothing_keeps_the_graph_alive():
    def make():
        return keras.Sequential(
            [keras.Input([2]), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
        )

    builds = [
        random_everywhere,
        mt.Model.from_keras(make, loss="mse", optimizer=keras.optimizers.Adam(), metrics=["mae"]),
        mt.Model.from_keras(make, loss="mse", optimizer=v1.train.AdamOptimizer()),
    ]
    graphs = [weakref.ref(built(build).model.graph) for build in builds]
    gc.collect()
    assert [graph() for graph in graphs] == [None] * 3


def two_parts(listed=None):
    with v1.variable_scope("body"):
        weights = [v1.get_variable("w", [1, 1]), tf.Variable([[1.0]], name="v")]
    layer, head = keras.layers.Dense(1, name="body_dense"), keras.layers.Dense(1, name="head")
    result = head(layer(weights[0] + weights[1]))
    var_list = {None: None, "keras": layer.trainable_weights + head.weights, "all": weights}[listed]
    return finish(result, var_list=var_list and [getattr(v, "_value", v) for v in var_list])


@pytest.mark.parametrize("listed", [None, pytest.param("keras", marks=pytest.mark.keras_3)])
def test_frozen_variables_do_not_move(listed):
    model = built(two_parts, {"listed": listed}, freeze=["^body"]).model
    before, after = values(model), values(model, steps=1)
    assert {name for name in before if before[name] != after[name]} == {"head/kernel", "head/bias"}


@pytest.mark.parametrize(
    ("pattern", "listed", "message"),
    [
        ("bdy", None, "'bdy' matches no variable. Valid choices: body/w, body/v"),
        ("*body", None, "not a regular expression"),
        (".", None, "none is left to train"),
        ("body/w", "all", "body/w matches a freeze pattern, but the train op still changes it"),
    ],
)
def test_freezing_that_cannot_work_is_refused(pattern, listed, message):
    with pytest.raises(mt.UsageError, match=message):
        built(two_parts, {"listed": listed}, freeze=[pattern])
