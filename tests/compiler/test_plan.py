import pytest
import tensorflow.compat.v1 as tf

from benchmarks.workloads import WORKLOADS
from monitrain.compiler.costs import runs_inline
from monitrain.compiler.plan import plan_step
from monitrain.compiler.step import Step
from monitrain.graph import Signature


def on_parameter_server(x):
    with tf.device("/job:ps/task:0"):
        return x * 2


def indices(x):
    return tf.cast(x[0], tf.int32)


def count(dtype=tf.int64):
    """A counter that the step advances."""
    variable = tf.Variable(0, dtype=dtype, use_resource=True)
    return tf.cast(variable.assign_add(1), tf.float32)


def learned(x):
    weights = tf.Variable(tf.ones([4]), use_resource=True)
    with tf.control_dependencies([weights.assign_sub(tf.reduce_mean(tf.tanh(x * weights), 0))]):
        return tf.tanh(x * weights)


def shapes_differ(x):
    return tf.cond(x[0, 0] > 0, lambda: x[0, :2], lambda: x[0, :3])


CASES = [
    (lambda x: x[:, : tf.reduce_max(indices(x))], "loop", "StridedSlice op that takes a size"),
    (lambda x: x[:, : tf.cast(count(), tf.int32)], "loop", "takes a size"),
    (lambda x: tf.function(lambda n: x[:n])(indices(x)[0]), "loop", "takes a size"),
    (lambda x: tf.slice(x, [0, 0], indices(x)[:2]), "loop", "takes a size"),
    (lambda x: tf.range(x[0, 0]), "loop", "takes a size"),
    (lambda x: tf.reduce_sum(x, indices(x)[0]), "loop", "takes a size"),
    (lambda x: tf.sequence_mask(indices(x)), "loop", "takes a size"),
    (lambda x: tf.sequence_mask(indices(x), tf.shape(x)[1]), "xla", "dense"),
    (lambda x: tf.gather(x, indices(x)), "xla", "dense"),
    (shapes_differ, "loop", "branch"),
    (lambda x: tf.floor(count() / 49), "xla", "dense"),
    (lambda x: tf.floor(count(tf.float32) / x), "xla", "dense"),
    (lambda x: tf.floor(count() / tf.cast(tf.size(x), tf.float32)), "loop", "last bit"),
    (lambda x: tf.floor(tf.log(count()) / tf.log(2.0)), "loop", "last bit"),
    (lambda x: tf.cast(x * 0.1 + 0.3, tf.int32), "loop", "last bit"),
    (lambda x: x > tf.reduce_mean(x), "loop", "last bit"),
    (lambda x: tf.function(lambda y: y > 1)(tf.exp(x)), "loop", "last bit"),
    (lambda x: x / 255 > 0.5, "xla", "dense"),
    (lambda x: tf.cast(tf.reduce_sum(tf.sign(abs(x)), 1), tf.int32), "xla", "dense"),
    (lambda x: tf.floor(tf.exp(x) + tf.random.stateless_uniform([4], [1, 2])), "xla", "dense"),
    (lambda x: tf.argmax(learned(x)), "xla", "dense"),
    (lambda x: tf.floor(tf.round(learned(x)) / 3 * 3), "loop", "last bit"),
    (lambda x: x[tf.shape(x)[0] - 1], "xla", "dense"),
    (lambda x: x[indices(x)[0]], "loop", "StridedSlice"),
    (lambda x: indices(x) ** 2, "loop", "Pow"),
    (lambda x: tf.check_numerics(x, ""), "loop", "CheckNumerics"),
    (lambda x: tf.cast(x, tf.float16) * 2, "loop", "Use float32"),
    (lambda x: x + tf.random.uniform([]), "loop", "RandomUniform"),
    (lambda x: tf.summary.histogram("x", x), "loop", "HistogramSummary"),
    (lambda x: tf.Variable(1.0, use_resource=False, name="old") * x, "loop", "is a reference"),
    (lambda x: tf.function(lambda: tf.check_numerics(x, ""))(), "loop", "CheckNumerics"),
    (lambda x: x @ tf.Variable(tf.ones([4, 10**7]), use_resource=True), "loop", "large ops"),
    (lambda x: x @ tf.constant(1.0, shape=[4, 10**5]), "loop", "Const"),
    (lambda x: tf.py_func(abs, [x], tf.float32), "step", "PyFunc"),
    (lambda x: tf.function(lambda: tf.py_func(abs, [x], tf.float32))(), "step", "PyFunc"),
    (lambda x: tf.FIFOQueue(1, tf.float32).dequeue(), "step", "Queue"),
    (on_parameter_server, "step", "'ps'"),
]


@pytest.mark.parametrize(("make", "path", "mentions"), CASES)
def test_the_plan_names_what_decides_it(graph, make, path, mentions):
    x = tf.placeholder(tf.float32, [None, 4])
    plan = plan_step(Step((Signature((x,), (make(x),)),), {x: (8, 4)}))
    assert plan.path == path
    assert mentions in plan.reason
    assert (plan.first_step > 0) == (path == "xla")


def test_the_plan_lists_each_kind_of_obstacle_once(graph):
    x = tf.placeholder(tf.float32, [None, 4])
    old = [tf.Variable(1.0, use_resource=False) for _ in range(3)]
    result = tf.cumsum(tf.cumsum(x[: indices(x)[0]])) * sum(old)
    plan = plan_step(Step((Signature((x,), (result,)),), {x: (8, 4)}))
    assert plan.reason == plan.obstacles[0]
    expected = ["like 2 more, is a reference", "like 1 more, is a Cumsum", "takes a size"]
    for obstacle, words in zip(plan.obstacles, expected, strict=True):
        assert words in obstacle
        assert "test_plan.py:" in obstacle


@pytest.mark.parametrize(
    ("name", "path", "inline"),
    [
        ("softmax", "xla", True),
        ("mlp", "xla", True),
        ("mlp-batch-1024", "loop", False),
        ("cnn", "loop", False),
        ("lstm", "loop", False),
    ],
)
def test_measured_workloads_take_their_fastest_path(graph, name, path, inline):
    workload = WORKLOADS[name]
    model, batch = workload.build(), workload.data(workload.batch_size)
    shapes = {tensor: batch[key].shape for key, tensor in model.inputs.items()}
    run = Signature(tuple(shapes), (model.train_op, model.loss))
    assert plan_step(Step((run,), shapes)).path == path
    assert runs_inline(run, shapes, tf.ConfigProto()) == inline


def test_waiting_ops_and_the_users_settings_keep_a_run_in_the_pool(graph):
    small = Signature((), (tf.constant(1) + 1,))
    assert runs_inline(small, {}, tf.ConfigProto())
    assert not runs_inline(small, {}, tf.ConfigProto(inter_op_parallelism_threads=4))
    assert not runs_inline(small, {}, tf.ConfigProto(operation_timeout_in_ms=10))
    waits = Signature((), (tf.FIFOQueue(1, tf.int32).dequeue(),))
    assert not runs_inline(waits, {}, tf.ConfigProto())
