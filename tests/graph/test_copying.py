import numpy as np
import pytest
import tensorflow as tf

from monitrain import graph as tools

v1 = tf.compat.v1


@pytest.fixture
def looped(graph, control_flow):
    """An input, and the gradient of a loop with a cond in it."""
    x = v1.placeholder(tf.float32, [None])

    def body(i, h):
        return i + 1, tf.cond(i > 0, lambda: tf.tanh(h) * x, lambda: h + 1)

    y = tf.while_loop(lambda i, h: i < 3, body, [0, tf.tanh(x)])[1]
    return x, tf.gradients(y, x)[0]


def value(y, x):
    with v1.Session(graph=y.graph) as session:
        return session.run(y, {x: [0.5, -2.0]})


def test_a_copy_in_another_graph_computes_the_same(looped):
    x, y = looped
    with tf.Graph().as_default():
        copies = tools.copy_ops(tools.upstream([y]))
    assert copies[y].name == y.name
    assert copies[y].graph is not y.graph
    np.testing.assert_array_equal(value(copies[y], copies[x]), value(y, x))


def test_a_rewrite_replaces_ops_and_leaves_the_originals(looped):
    x, y = looped
    before = value(y, x)

    def rewrite(op, inputs):
        return [2 * tf.sigmoid(2 * inputs[0]) - 1] if op.type == "Tanh" else None

    needed = tools.upstream([y], [x])
    affected = tools.affected_by([op for op in needed if op.type == "Tanh"], needed, [x])
    copies = tools.copy_ops(affected, rewrite=rewrite)
    assert "Tanh" not in {op.type for op in tools.upstream([copies[y]])}
    np.testing.assert_allclose(value(copies[y], x), before, rtol=1e-5)
    np.testing.assert_array_equal(value(y, x), before)


def test_a_rewritten_op_keeps_its_control_dependencies(graph):
    count = v1.Variable(0)
    with tf.control_dependencies([count.assign_add(1)]):
        y = tf.negative(tf.constant(0.0))
    group = tf.group(y)
    copies = tools.copy_ops(
        [y.op, group], rewrite=lambda op, inputs: inputs if op is y.op else None
    )
    with v1.Session() as session:
        session.run(count.initializer)
        session.run(copies[group])
        assert session.run(count) == 1


def test_ops_can_be_copied_into_a_function(graph):
    x = v1.placeholder(tf.float32, [None])
    y = tf.square(x) + 1
    twice = tf.function(lambda t: tools.copy_ops(tools.upstream([y], [x]), {x: t})[y])
    np.testing.assert_array_equal(value(twice(2 * x), x), [2, 17])


def test_downstream_follows_values_and_control_within_bounds(graph):
    x = tf.constant(1.0)
    y = -x
    z = -y
    waiter = tf.group(y)
    assert set(tools.downstream([x])) == {y.op, z.op, waiter}
    assert set(tools.downstream([x.op], control=False)) == {x.op, y.op, z.op}
    assert set(tools.downstream([x], {z.op})) == set()
    assert set(tools.downstream([x], feeds=[y])) == {y.op, waiter}
