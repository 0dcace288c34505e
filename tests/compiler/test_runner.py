import concurrent.futures
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from hypothesis import given
from hypothesis import strategies as st

from monitrain.compiler import runner as runner_module
from monitrain.compiler.backends import session_call
from monitrain.compiler.runner import Runner
from monitrain.graph import Signature

ONES = np.ones(3, np.float32)


@pytest.fixture
def session(graph):
    with tf.Session() as opened:
        yield opened


@pytest.fixture
def x(graph):
    return tf.placeholder(tf.float32, [None], name="x")


@pytest.fixture
def prepared(monkeypatch):
    """The runs that have been prepared and not yet released."""
    alive = weakref.WeakSet()

    class Counted(session_call.PreparedRun):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            alive.add(self)

    monkeypatch.setattr(session_call, "PreparedRun", Counted)
    return alive


@given(st.lists(st.integers(0, 7), max_size=6), st.booleans())
def test_results_are_those_of_session_run(picks, fast):
    with tf.Graph().as_default(), tf.Session() as session:
        x, text = tf.placeholder(tf.float32, [None]), tf.placeholder(tf.string, [])
        choices = [
            x,
            tf.ones([600, 600]),
            x * 1e-10,
            tf.reduce_sum(x),
            x[:0],
            text,
            text + "!",
            tf.no_op(),
        ]
        fetches = [choices[pick] for pick in picks]
        values = [np.float32([1e-30, 2]), np.array(b"a\0b", object)]
        expected = session.run(fetches, {x: values[0], text: values[1]})
        actual = Runner(session, fast=fast).run(Signature((x, text), tuple(fetches)), values)
    np.testing.assert_equal(actual, expected)
    assert list(map(type, actual)) == list(map(type, expected))


@pytest.mark.parametrize("resource", [False, True])
def test_results_own_their_memory(session, x, resource):
    variable = tf.Variable(tf.zeros([3]), use_resource=resource)
    session.run(variable.initializer)
    runner, batch = Runner(session), ONES.copy()
    fetches = tf.identity(variable.assign_add(x)), tf.identity(x), tf.ones([3])
    signature = Signature((x,), fetches)
    first, echo, constant = runner.run(signature, [batch])
    echo[:] = constant[:] = -1
    second, _, constant = runner.run(signature, [batch])
    second[:] = -1
    np.testing.assert_equal(constant, ONES)
    np.testing.assert_equal([first, batch, session.run(variable)], [ONES, ONES, 2 * ONES])


def test_errors_are_stocks_and_the_step_runs_once(session, x):
    count = tf.Variable(0, use_resource=True)
    with tf.control_dependencies([count.assign_add(1)]):
        checked = tf.check_numerics(x, "bad batch")
    session.run(count.initializer)
    with pytest.raises(tf.errors.InvalidArgumentError) as stock:
        session.run(checked, {x: ONES * np.nan})
    with pytest.raises(tf.errors.InvalidArgumentError) as ours:
        Runner(session).run(Signature((x,), (checked,)), [ONES * np.nan])
    assert (ours.value.op, ours.value.node_def) == (checked.op, checked.op.node_def)
    assert ours.value.message == stock.value.message
    assert session.run(count) == 2


def test_stocks_refusals_hold(graph, session, x):
    runner, doubled, hidden = Runner(session), x * 2, x * 3
    signature = Signature((x,), (doubled,))
    runner.run(signature, [ONES])
    graph.prevent_fetching(hidden.op)
    graph.prevent_feeding(hidden)
    with pytest.raises(ValueError, match="not fetchable"):
        runner.run(Signature((x,), (hidden,)), [ONES])
    with pytest.raises(ValueError, match="may not be fed"):
        runner.run(Signature((hidden,), (hidden + 1,)), [ONES])
    session.close()
    for closed in (signature, Signature((x,), (doubled + 1,))):
        with pytest.raises(RuntimeError, match="closed Session"):
            runner.run(closed, [ONES])


def test_session_handles_are_fetched_and_fed(session, x):
    runner = Runner(session)
    (handle,) = runner.run(Signature((x,), (tf.get_session_handle(x * 2),)), [ONES])
    np.testing.assert_equal(runner.run(Signature((x,), (x + 1,)), [handle]), [3 * ONES])
    holder, stored = tf.get_session_tensor(handle.handle, tf.float32)
    name = np.array(handle.handle, object)
    np.testing.assert_equal(runner.run(Signature((holder,), (stored,)), [name]), [2 * ONES])


def test_options_apply_to_their_own_run_only(session, x):
    runner, signature, metadata = Runner(session), Signature((x,), (x * x,)), tf.RunMetadata()
    runner.run(signature, [ONES], tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE), metadata)
    assert metadata.step_stats.dev_stats
    runner.run(signature, [ONES], tf.RunOptions(), metadata)
    assert not metadata.step_stats.dev_stats


@pytest.mark.parametrize("in_config", [False, True])
def test_a_timeout_ends_a_run_that_waits(graph, in_config):
    waits = Signature((), (tf.FIFOQueue(1, tf.int32).dequeue(),))
    config = tf.ConfigProto(operation_timeout_in_ms=50 if in_config else 0)
    options = None if in_config else tf.RunOptions(timeout_in_ms=50)
    with tf.Session(config=config) as session, pytest.raises(tf.errors.DeadlineExceededError):
        Runner(session).run(waits, [], options)


def test_threads_share_a_runner_with_queue_runners(session):
    queue = tf.FIFOQueue(2, tf.int32, shapes=[()])
    source = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices(tf.range(200)))
    feeder = tf.train.QueueRunner(queue, [queue.enqueue(source.get_next())])
    runner, signature = Runner(session), Signature((), (queue.dequeue(),))
    threads = feeder.create_threads(session, start=True)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        taken = list(pool.map(lambda _: runner.run(signature, [])[0], range(200)))
    assert sorted(taken) == list(range(200))
    with pytest.raises(tf.errors.OutOfRangeError):
        runner.run(signature, [])
    for thread in threads:
        thread.join()


def test_seeded_random_ops_go_on_from_stocks_runs(graph):
    draw = tf.random.uniform([], seed=1)
    with tf.Session() as session:
        expected = [session.run(draw) for _ in range(3)]
    with tf.Session() as session:
        first, (second,) = session.run(draw), Runner(session).run(Signature((), (draw,)), [])
        assert [first, second, session.run(draw)] == expected


def test_equal_signatures_are_prepared_once_and_released(session, x, prepared):
    runners, doubled = [Runner(session), Runner(session)], x * 2
    for runner in runners * 3:
        runner.run(Signature((x,), (doubled,)), [ONES])
    assert len(prepared) == 1
    for runner in runners:
        runner.close()
    assert not prepared


def test_only_so_many_runs_stay_prepared(session, x, prepared, monkeypatch):
    monkeypatch.setattr(runner_module, "MAX_PREPARED", 3)
    runner = Runner(session)
    signatures = [Signature((x,), (x + number,)) for number in range(6)]
    for number, signature in [*enumerate(signatures)] * 2:
        np.testing.assert_equal(runner.run(signature, [ONES]), [ONES + number])
    assert len(prepared) == 3


def test_runs_that_are_not_prepared_go_to_plain_run(session, x):
    runner = Runner(session, plain_run=lambda *arguments: "plain")
    assert runner.run(Signature((x,), (x,)), [ONES]) == "plain"
    np.testing.assert_equal(runner.run(Signature((x,), (-x,)), [ONES]), [-ONES])


@pytest.mark.parametrize("size", [3, 10**6])
def test_a_run_of_unknown_size_is_prepared_once_its_results_prove_small(session, size):
    signal, count = tf.placeholder(tf.float32, [None]), tf.placeholder(tf.int32, [])
    signature, plain = Signature((signal, count), (signal[:count] + 1,)), []
    runner = Runner(session, plain_run=lambda *given: plain.append(1) or session.run(*given))
    values = [np.zeros(10**6, np.float32), np.int32(size)]
    assert all(runner.run(signature, values)[0].sum() == size for _ in range(60))
    assert len(plain) == (50 if size == 3 else 60)


OVER_GRPC = """
import numpy as np, tensorflow.compat.v1 as tf
from monitrain.compiler.runner import Runner
from monitrain.graph import Signature
server = tf.train.Server.create_local_server()
with tf.Graph().as_default(), tf.Session(server.target) as session:
    x, total = tf.placeholder(tf.float32, []), tf.Variable(0.0)
    session.run(total.initializer)
    runner = Runner(session)
    signature = Signature((x,), (total.assign_add(tf.check_numerics(x, "")),))
    print([float(runner.run(signature, [np.array(2, np.float32)])[0]) for _ in range(2)])
    try:
        runner.run(signature, [np.array(np.nan, np.float32)])
    except tf.errors.InvalidArgumentError as error:
        print(error.op.type)
    runner.close()
"""


def test_it_works_over_grpc():
    offline = ["unshare", "--map-root-user", "--net"]  # The server listens on every interface.
    if not shutil.which("unshare") or subprocess.run([*offline, "true"]).returncode:
        pytest.skip("needs a network namespace")
    command = [*offline, sys.executable, "-c", OVER_GRPC]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.splitlines() == ["[2.0, 4.0]", "CheckNumerics"], done.stderr
