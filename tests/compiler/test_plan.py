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


def embedded(x, rows):
    table = tf.Variable(tf.zeros([rows, 4]))
    return tf.train.AdagradOptimizer(1).minimize(tf.gather(table, indices(x)))


def reshaped_then_updated(x):
    old = tf.Variable(tf.zeros([4]), use_resource=False)
    square = tf.reshape(old, [2, 2])
    with tf.control_dependencies([old.assign_add(x[0])]):
        return square + 1


def reading(change):
    def read(x):
        iterator = tf.data.make_one_shot_iterator(change(tf.data.Dataset.range(9)))
        return tf.identity(iterator.get_next())

    return read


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
    (lambda x: tf.unique(indices(x)).y, "loop", "Unique"),
    (lambda x: embedded(x, 10), "xla", "dense"),
    (lambda x: embedded(x, 10**6), "loop", "table"),
    (
        lambda x: tf.cond(x[0, 0] > 0, lambda: tf.tile(x, [1, 10**4])[0], lambda: tf.ones(40000)),
        "loop",
        "large branch",
    ),
    (lambda x: tf.cast(x, tf.float16) * 2, "loop", "Use float32"),
    (lambda x: x + tf.random.uniform([]), "loop", "RandomUniform"),
    (lambda x: tf.summary.histogram("x", x), "loop", "HistogramSummary"),
    (lambda x: tf.Variable(1.0, use_resource=False, name="old") * x, "xla", "dense"),
    (reshaped_then_updated, "loop", "use_resource"),
    (reading(lambda rows: rows.batch(2)), "xla", "dense"),
    (reading(lambda rows: rows.map(tf.as_string)), "loop", "gives strings"),
    (reading(lambda rows: rows.map(tf.range).padded_batch(2)), "loop", "size may vary"),
    (reading(lambda rows: rows.batch(2).unbatch().batch(3)), "loop", "unknown size"),
    (reading(lambda rows: rows.map(lambda n: tf.py_func(abs, [n], tf.int64))), "step", "Python"),
    (lambda x: tf.function(lambda: tf.math.cumprod(x))(), "loop", "Cumprod"),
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
    result = tf.tan(tf.tan(tf.tan(tf.cumprod(tf.cumprod(x[: indices(x)[0]])))))
    plan = plan_step(Step((Signature((x,), (result,)),), {x: (8, 4)}))
    assert plan.reason == plan.obstacles[0]
    expected = ["like 1 more, is a Cumprod", "like 2 more, is a Tan", "takes a size"]
    for obstacle, words in zip(plan.obstacles, expected, strict=True):
        assert words in obstacle
        assert "test_plan.py:" in obstacle


@pytest.mark.parametrize(
    ("name", "path", "inline"),
    [
        ("softmax", "xla", True),
        ("mlp-batch-8", "xla", True),
        ("mlp", "loop", True),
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
