import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from monitrain.model import call_layer

pytestmark = pytest.mark.keras_3
v1 = tf.compat.v1
BATCH = np.full((50, 2), 2.0, np.float32)


@pytest.fixture(params=["control flow v2", "control flow v1"])
def x(request, graph):
    if request.param.endswith("v1"):
        v1.disable_control_flow_v2()
    yield v1.placeholder(tf.float32, [None, 2])
    assert v1.control_flow_v2_enabled() == request.param.endswith("v2")
    v1.enable_control_flow_v2()


def started():
    session = v1.Session()
    session.run(v1.global_variables_initializer())
    return session


def test_a_tensor_switches_statistics_and_dropout(x):
    training = v1.placeholder(tf.bool, [])
    norm = layers.BatchNormalization(momentum=0.5, beta_initializer="ones")
    result = call_layer(keras.Sequential([norm, layers.Dropout(0.5)]), x, training=training)
    train_op = v1.train.GradientDescentOptimizer(1e-9).minimize(tf.reduce_sum(result))
    with started() as session:
        masks = [session.run([result, train_op], {x: BATCH, training: True})[0] for _ in range(2)]
        inferred = session.run(result, {x: BATCH, training: False})
        assert session.run(norm.moving_mean.value) == pytest.approx([1.5, 1.5])
    assert np.any((masks[0] == 0) != (masks[1] == 0))
    np.testing.assert_allclose(inferred, 1 + 0.5 / np.sqrt(0.25 + 1e-3), rtol=1e-4)


def test_each_call_of_a_shared_layer_has_its_own_masks(x):
    layer = layers.Dropout(0.5)
    results = [call_layer(layer, x, training=True) for _ in range(2)]
    with started() as session:
        masks = [mask for _ in range(3) for mask in session.run(results, {x: BATCH})]
    assert len({mask.tobytes() for mask in masks}) == 6


@pytest.mark.parametrize("switched", [False, True])
def test_weights_are_penalised_once_and_activity_for_each_call(x, switched):
    penalty = keras.regularizers.L1(1.0)
    layer = layers.Dense(
        1, kernel_initializer="ones", kernel_regularizer=penalty, activity_regularizer=penalty
    )
    training = v1.placeholder_with_default(True, []) if switched else True
    for _ in range(2):
        call_layer(layer, x, training=training)
    with started() as session:
        assert session.run(v1.losses.get_regularization_loss(), {x: BATCH[:1]}) == 2 + 4 + 4


def test_a_mask_passes_from_one_call_to_the_next(x):
    training = v1.placeholder_with_default(True, [])
    embedding = layers.Embedding(3, 1, mask_zero=True, weights=[np.array([[9.0], [1.0], [2.0]])])
    words = call_layer(embedding, x, training=training)
    mean = call_layer(layers.GlobalAveragePooling1D(), words, training=training)
    with started() as session:
        assert session.run(mean, {x: [[2, 0]]}) == 2


def test_a_frozen_layer_is_not_among_the_trainable_variables(x):
    frozen, head = layers.Dense(2), layers.Dense(1)
    frozen.build([None, 2])
    frozen.trainable = False
    call_layer(head, call_layer(frozen, x, training=True), training=True)
    assert [v.name for v in v1.trainable_variables()] == [w.value.name for w in head.weights]


def test_variables_are_named_by_scope_and_keras_path(x):
    parts = [layers.Dense(1, use_bias=False, name=name) for name in ("a", "a_1")]
    network = keras.Sequential(parts, name="net")
    with v1.variable_scope("critic"):
        call_layer(network, x, training=True)
    names = [variable.op.name for variable in v1.trainable_variables("critic")]
    assert names == ["critic/net/a/kernel", "critic/net/a_1/kernel"]
