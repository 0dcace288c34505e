import numpy as np
import pytest
import tensorflow as tf

from monitrain.compiler.isolation import isolate
from monitrain.compiler.randomness import key_random_ops
from tests.compiler import random_places as places

v1 = tf.compat.v1
pytestmark = pytest.mark.usefixtures("graph")


def stream(values, feeds, between=None):
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        first = session.run(values, feeds)
        if between is not None:
            session.run(between, feeds)
        return first, session.run(values, feeds)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("place", places.PLACES)
def test_evaluation_leaves_the_training_stream_alone(graph, place, version):
    graph.seed = 3
    rate = v1.placeholder(tf.float32, [])
    weight = tf.Variable(np.ones(50, np.float32))
    with places.control_flow(version):
        values = place(lambda: tf.nn.dropout(weight, rate))
    (copy,) = isolate([values], [rate])
    assert copy.shape.as_list() == values.shape.as_list()
    # Iterations that run side by side take their numbers in any order.
    expected = np.sum(stream(values, {rate: 0.5})[1].reshape(-1, 50), 0)
    actual = np.sum(stream(values, {rate: 0.5}, between=copy)[1].reshape(-1, 50), 0)
    np.testing.assert_array_equal(actual, expected)
    with v1.Session() as session:
        session.run(weight.assign(np.full(50, 7)))
        assert (session.run(copy, {rate: 0}) == 7).all()


def test_stock_evaluation_does_shift_the_stream():
    values = tf.random.uniform([4], seed=1)
    assert not np.array_equal(stream(values, {})[1], stream(values, {}, values + 1)[1])


def test_fetches_without_randomness_are_returned_as_they_are(graph):
    noise = tf.random.normal([2])
    fetches = [noise + 1, tf.no_op(), noise]
    version = graph.version
    assert all(a is b for a, b in zip(isolate(fetches, [noise]), fetches, strict=True))
    assert graph.version == version


@pytest.mark.parametrize("resource", [False, True])
def test_copies_share_variables_tables_and_feeds(resource):
    total = v1.Variable(0.0, use_resource=resource)
    visits = v1.Variable(0, use_resource=resource)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0], [5.0]), -1.0)
    zero = tf.random.uniform([], 0, 1, tf.int32)
    fed = tf.cast(zero, tf.float32)
    with tf.control_dependencies([visits.assign_add(1)]):
        update = tf.group(total.assign_add(table.lookup(zero) + fed))
    copy, same = isolate([update, fed], [fed])
    assert copy is not update
    assert same is fed
    with v1.Session() as session:
        session.run([v1.global_variables_initializer(), v1.tables_initializer()])
        session.run(copy, {fed: 2})
        assert session.run([total, visits]) == [7, 1]


@pytest.mark.parametrize("version", [1, 2])
def test_gradients_through_a_loop_and_repeated_copies(version):
    x = v1.placeholder(tf.float32, [])
    with places.control_flow(version):
        total = tf.reduce_sum(places.nested_loops(lambda: x * tf.random.uniform([])))
        fetches = [total, *tf.gradients(total, x)]
    with v1.Session() as session:
        for _ in range(2):
            value, slope = session.run(isolate(fetches, [x]), {x: 1})
            assert value == pytest.approx(slope)


def test_a_keyed_graph_needs_no_copies_while_its_key_is_fed():
    values = places.loop(lambda: tf.random.uniform([]))
    assert isolate([values], [key_random_ops([values]).key])[0] is values
