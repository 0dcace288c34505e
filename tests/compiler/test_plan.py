import pytest
import tensorflow.compat.v1 as tf

from benchmarks.workloads import WORKLOADS
from monitrain.compiler.costs import runs_inline
from monitrain.compiler.plan import choose_plan
from monitrain.graph import Signature


def on_parameter_server(x):
    with tf.device("/job:ps/task:0"):
        return x * 2


def indices(x):
    return tf.cast(x[0], tf.int32)


CASES = [
    (lambda x: x[tf.shape(x)[0] - 1], "xla", "dense"),
    (lambda x: x[indices(x)[0]], "loop", "StridedSlice"),
    (lambda x: indices(x) ** 2, "loop", "Pow"),
    (lambda x: tf.check_numerics(x, ""), "loop", "CheckNumerics"),
    (lambda x: tf.cast(x, tf.float16) * 2, "loop", "slowly or differently"),
    (lambda x: x + tf.random.uniform([]), "loop", "RandomUniform"),
    (lambda x: tf.summary.histogram("x", x), "loop", "HistogramSummary"),
    (lambda x: tf.Variable(1.0, use_resource=False, name="old") * x, "loop", "old is a reference"),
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
    plan = choose_plan([Signature((x,), (make(x),))], {x: (8, 4)})
    assert plan.path == path
    assert mentions in plan.reason
    assert (plan.first_step > 0) == (path == "xla")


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
    assert choose_plan([run], shapes).path == path
    assert runs_inline(run, shapes, tf.ConfigProto()) == inline


def test_waiting_ops_and_the_users_settings_keep_a_run_in_the_pool(graph):
    small = Signature((), (tf.constant(1) + 1,))
    assert runs_inline(small, {}, tf.ConfigProto())
    assert not runs_inline(small, {}, tf.ConfigProto(inter_op_parallelism_threads=4))
    assert not runs_inline(small, {}, tf.ConfigProto(operation_timeout_in_ms=10))
    waits = Signature((), (tf.FIFOQueue(1, tf.int32).dequeue(),))
    assert not runs_inline(waits, {}, tf.ConfigProto())
