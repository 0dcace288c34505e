import pytest
import tensorflow as tf

from monitrain._tf import rewiring
from monitrain.graph import callees, is_call, open_function, rename_functions
from tests.compiler.random_places import control_flow, true

v1 = tf.compat.v1
pytestmark = pytest.mark.usefixtures("graph")


def run(fetches, feeds=None):
    with v1.Session() as session:
        return session.run(fetches, feeds)


def test_consumers_and_waiters_move():
    old, new = tf.constant(1), tf.constant(5)
    moved, kept = old + old, -old
    with tf.control_dependencies([old]):
        waiter = tf.no_op()
    rewiring.move_consumers(old, new, keep=[kept.op])
    rewiring.move_waiters(old.op, new.op)
    rewiring.add_control_input(waiter, kept.op)
    assert run([moved, kept]) == [10, -1]
    assert set(waiter.control_inputs) == {new.op, kept.op}


def test_sessions_follow_aliases(graph):
    old, new = tf.constant(1), tf.constant(5)
    rewiring.aliases(graph)[old] = new
    assert rewiring.aliases(graph) == {old: new}
    assert run([old, old.name]) == [5, 5]
    assert run(-new, {old: 3}) == -3


def test_ops_can_be_added_inside_a_v1_loop():
    with control_flow(1):
        (result,) = tf.while_loop(lambda i: i < 3, lambda i: [tf.add(i, 1, name="next")], [0])
    inside = result.graph.get_tensor_by_name("while/next:0")
    with rewiring.unchecked([inside.op]):
        doubled = inside + inside
    rewiring.take_place(inside.op, [doubled])
    rewiring.move_consumers(inside, doubled, keep=[doubled.op])
    assert run(result) == 6
    for tensor in (inside, doubled):
        with pytest.raises(ValueError, match="while loop"):
            tf.negative(tensor)


def test_a_function_is_edited_as_a_copy(graph):
    inner = tf.function(lambda x: x + 1, autograph=False)
    x = tf.constant(2)
    result = tf.function(lambda x: tf.cond(x > 0, lambda: inner(x), lambda: x), autograph=False)(x)
    node = result.op.node_def
    assert is_call(result.op)
    assert not is_call(x.op)
    (name,) = callees(node)
    body = open_function(graph, name)
    with body.as_default():
        body.outputs = [10 * body.outputs[0]]
    edited = rewiring.close_function(graph, body, without=[])
    rename_functions(node, {name: edited})
    assert run([result, rewiring.add_node(graph, node, [x]).outputs[0]]) == [3, 30]
    assert rewiring.traced_op(graph, edited, "Greater").traceback
    assert rewiring.traced_op(graph, edited, "absent") is None


def test_a_gradient_branch_knows_its_forward_branch(graph):
    x = tf.constant(2.0)
    with control_flow(2):
        tf.gradients(tf.cond(true(), lambda: tf.sqrt(x), lambda: x), x)
    forward, backward = (
        rewiring.traced_graph(graph, op.get_attr("then_branch").name)
        for op in graph.get_operations()
        if is_call(op)
    )
    assert rewiring.forward_graphs(backward)[0] is forward
