import pytest
import tensorflow as tf

from monitrain._tf import cluster

v1 = tf.compat.v1


def test_a_built_op_can_be_placed(graph):
    op = tf.constant(1).op
    cluster.set_device(op, "/job:ps/task:1")
    assert graph.as_graph_def().node[0].device == "/job:ps/task:1"


def test_each_way_to_take_a_gradient_passes_through_once(graph):
    w, seen = v1.get_variable("w", initializer=1.0), []

    def through(ys, xs, gradients):
        seen.append((ys, len(xs), len(gradients)))
        return [tf.identity(gradient, name="passed") for gradient in gradients]

    with tf.GradientTape() as tape:
        loss = tf.recompute_grad(lambda x: x * x)(w * 2)
    with cluster.passing_gradients(through):
        optimizer = v1.train.GradientDescentOptimizer(1.0)
        taken = [tf.gradients(loss, w)[0], tape.gradient(loss, w)]
        optimizer.minimize(loss)
    assert all("passed" in gradient.name for gradient in taken)
    assert "passed" not in tf.gradients(loss, w)[0].name
    assert seen == [([loss], 1, 1)] * 3


@pytest.mark.parametrize(("needed", "given", "tokens"), [(2, -1, 0), (5, -1, 3), (2, 7, 7)])
def test_only_the_default_number_of_tokens_is_changed(needed, given, tokens):
    descent = v1.train.GradientDescentOptimizer(1.0)
    hook = v1.train.SyncReplicasOptimizer(descent, needed, 2).make_session_run_hook(True, given)
    cluster.withhold_spare_tokens(hook)
    assert hook._num_tokens == tokens


def test_only_the_chiefs_hook_has_an_aggregator(graph):
    optimizer = v1.train.SyncReplicasOptimizer(v1.train.GradientDescentOptimizer(1.0), 2)
    optimizer.minimize(v1.get_variable("w", ()) * 2, v1.train.create_global_step())
    optimizer.ready_for_local_init_op.mark_used()
    found = [
        cluster.aggregator_of(optimizer.make_session_run_hook(is_chief)) for is_chief in (1, 0)
    ]
    assert found == [optimizer.get_chief_queue_runner(), None]
