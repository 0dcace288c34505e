import concurrent.futures

import keras
import pytest
import tensorflow as tf
import tf_keras
from tf_keras.src import backend as keras_2

from monitrain._tf import model as private

v1 = tf.compat.v1


def test_an_existing_op_can_wait_and_start_from_another_value(graph):
    variable, first = tf.Variable(1), tf.no_op()
    private.set_initial_value(variable, tf.constant(2))
    for _ in range(2):
        private.add_control_inputs(variable.initializer, [first])
    assert variable.initializer.control_inputs == [first]
    assert private.creation_order(variable.op) < private.creation_order(first)
    with v1.Session() as session:
        session.run(variable.initializer)
        assert session.run(variable) == 2


def test_a_plain_graph_can_behave_as_a_function_for_a_while(graph):
    count, one = tf.Variable(0), tf.constant(1)

    def increment():
        count.assign_add(1)
        return one

    with private.as_in_tf_function(), concurrent.futures.ThreadPoolExecutor() as pool:
        result, unequal = tf.cond(one == 1, increment, lambda: one), one != 1
        assert pool.submit(lambda: one == 1).result() is False
    assert (one == 1) is False
    with v1.Session() as session:
        session.run(count.initializer)
        assert session.run([result, unequal]) == [1, False]
        assert session.run(count) == 1


def test_a_variable_can_be_made_untrainable(graph):
    for use_resource in (False, True):
        variable = v1.Variable(1.0, use_resource=use_resource)
        private.make_untrainable(variable)
        assert not variable.trainable
    assert v1.trainable_variables() == []


@pytest.mark.keras_3
def test_a_creator_finds_the_keras_variable(graph):
    owners = []

    def creator(create, **kwargs):
        owners.append(private.keras_owner(kwargs["initial_value"]))
        return create(**kwargs)

    with tf.variable_creator_scope(creator):
        tf.Variable(lambda: 1.0)
        variable = keras.Variable("zeros", shape=[1])
    assert owners[0] is None
    assert owners[1] is variable


@pytest.mark.keras_3
def test_who_made_an_op(graph):
    layer = keras.layers.Dropout(0.5)
    result = layer(tf.ones([2]), training=True)
    (generator,) = private.seed_generators(keras.Sequential([layer]))
    assert private.keras_method(result.op) == "call"
    assert private.keras_method(generator.state.value.op) == "other"
    assert private.keras_method(tf.no_op()) is None
    assert private.made_by_optimizer(keras.optimizers.SGD().iterations.value.initializer)
    assert not private.made_by_optimizer(generator.state.value.initializer)


def test_keras_keeps_masks_and_logits_on_the_tensor(graph):
    assert set(private.keras_notes(keras.layers.Masking()(tf.ones([1, 1, 1])))) == {"_keras_mask"}
    assert set(private.keras_notes(keras.activations.softmax(tf.ones([1, 2])))) == {"_keras_logits"}


@pytest.mark.keras_3
def test_both_versions_of_keras_get_fresh_state_and_their_own_back(monkeypatch):
    generator = object()
    monkeypatch.setattr(keras_2._SEED_GENERATOR, "generator", generator, raising=False)
    keras.layers.Flatten()
    name = tf_keras.layers.Flatten(name="seen").name
    with private.fresh_keras_state():
        assert keras.layers.Flatten().name == "flatten"
        assert not hasattr(keras_2._SEED_GENERATOR, "generator")
        assert name not in keras_2.OBSERVED_NAMES
    assert keras_2._SEED_GENERATOR.generator is generator
    assert name in keras_2.OBSERVED_NAMES


def test_tensor_info_is_the_public_one(graph):
    for tensor in (v1.placeholder(tf.int32, [None]), v1.sparse_placeholder(tf.float32)):
        assert private.tensor_info(tensor) == v1.saved_model.build_tensor_info(tensor)
