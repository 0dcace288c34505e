import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from monitrain.compiler.fused import CannotFuse, FusedLoop
from monitrain.compiler.plan import choose_plan
from monitrain.compiler.runner import Runner
from monitrain.graph import Signature
from tests.compiler import steps

STEPS = 6
both_loops = pytest.mark.parametrize("xla", [False, True])


def fuse(step, session, xla):
    return FusedLoop(
        session, step.runs, step.shapes, loss=step.net.loss, xla=xla, constants=step.constants
    )


def fill(loop, batches):
    for feed, buffer in loop.buffers.items():
        buffer[: len(batches)] = [batch[feed] for batch in batches]


def in_calls(step, session, loop, batches, cuts):
    step.reset(session)
    for count in cuts:
        rows = count * len(step.runs)
        fill(loop, batches[:rows])
        done, loss = loop.run(count)
        assert done == count
        batches = batches[rows:]
    return session.run(step.variables), loss


def assert_close(actual, expected):
    for ours, theirs in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", steps.CASES)
def test_every_path_trains_as_stock_does_however_the_steps_are_cut(name):
    case, options, path = steps.CASES[name]
    step = steps.build(case, **options)
    batches = step.batches(STEPS)
    expected = step.on_stock(batches)
    plan = choose_plan(step.runs, step.shapes)
    assert plan.path == path, plan.reason

    with step.session() as session:
        runner = Runner(session)
        for run, batch in zip(step.runs * STEPS, batches, strict=True):
            results = runner.run(run, [batch[feed] for feed in run.feeds])
        np.testing.assert_equal((session.run(step.variables), results[-1]), expected)

        loop = fuse(step, session, xla=False)
        np.testing.assert_equal(in_calls(step, session, loop, batches, [1, 2, 3]), expected)

        if path == "xla":
            loop = fuse(step, session, xla=True)
            whole = in_calls(step, session, loop, batches, [STEPS])
            assert_close(whole, expected)
            for cuts in ([1] * STEPS, [2, 3, 1]):
                np.testing.assert_equal(in_calls(step, session, loop, batches, cuts), whole)


@both_loops
def test_it_stops_after_the_first_loss_that_is_not_finite(xla):
    step = steps.build(steps.adam)
    batches = step.batches(STEPS)
    batches[3][step.net.x][0, 0] = np.nan
    with step.session() as session:
        loop = fuse(step, session, xla)
        fill(loop, batches)
        assert loop.run(0) == (0, None)
        done, loss = loop.run(STEPS)
        assert (done, session.run(step.net.step)) == (4, 4)
        assert np.isnan(loss) and loss.dtype == np.float32
        with pytest.raises(ValueError, match="steps must be"):
            loop.run(loop.capacity + 1)


def asserted(net):
    with tf.control_dependencies([tf.debugging.assert_less(net.x, 50.0, message="too large")]):
        net.hidden = tf.identity(net.hidden)
    return net.train()


def gathered(net):
    net.hidden *= tf.gather([1.0, 2.0], tf.cast(net.x[0, 0] / 20, tf.int32))
    return net.train()


def divided(net):
    net.hidden *= tf.cast(1 // tf.cast(net.x[0, 0] < 50, tf.int32), tf.float32)
    return net.train()


@pytest.mark.parametrize(
    ("case", "feed", "xla"),
    [(steps.adam, "y", False), (steps.adam, "y", True)]
    + [(case, "x", True) for case in (asserted, gathered, divided)],
)
def test_a_step_that_stock_refuses_raises_the_same_error_at_its_own_step(case, feed, xla):
    step = steps.build(case)
    batches = step.batches(STEPS)
    batches[2][getattr(step.net, feed)].flat[0] = 99
    with pytest.raises(tf.errors.InvalidArgumentError) as stock:
        step.on_stock(batches)
    assert choose_plan(step.runs, step.shapes).path == "xla"
    with step.session() as session:
        loop = fuse(step, session, xla)
        fill(loop, batches)
        with pytest.raises(tf.errors.InvalidArgumentError) as ours:
            loop.run(STEPS)
        assert ours.value.op is stock.value.op
        assert loop.completed == 2
        assert_close(session.run(step.variables), step.on_stock(batches[:2])[0])


def checked_after_the_update(net):
    with tf.control_dependencies(net.train()):
        return [tf.Assert(net.step.read_value() < 3, ["late"])]


@pytest.mark.parametrize("case", [steps.sparse, checked_after_the_update])
def test_what_xla_cannot_run_is_refused_before_anything_changes(case):
    step = steps.build(case)
    with step.session() as session:
        before = session.run(step.variables)
        with pytest.raises(CannotFuse, match="XLA cannot compile"):
            fuse(step, session, xla=True)
        np.testing.assert_equal(session.run(step.variables), before)
        session.run(step.runs[0].fetches, step.batches(1)[0])
        assert session.run(step.net.step) == 1
        assert session.graph.finalized


def test_compiling_leaves_the_users_graph_as_it_was():
    step = steps.build(steps.dropout)
    graph = step.net.x.graph

    def collections():
        return {
            k: items for k in graph.get_all_collection_keys() if (items := graph.get_collection(k))
        }

    nodes, before = [op.node_def for op in graph.get_operations()], collections()
    with step.session() as session:
        fuse(step, session, xla=True)
    assert [op.node_def for op in graph.get_operations()[: len(nodes)]] == nodes
    assert collections() == before
    assert graph.finalized


@pytest.mark.parametrize(
    ("kind", "tolerance"), [("StatelessRandomUniformV2", 0), ("StatelessRandomNormalV2", 1e-5)]
)
def test_random_draws_under_xla_are_those_of_the_cpu_kernels(graph, kind, tolerance):
    key = tf.placeholder(tf.uint64, [1])
    counter = np.array([2**64 - 9, 2**62 + 5], np.uint64)  # The low word carries.
    drawn = tf.Variable(tf.zeros([7, 33]), use_resource=True)
    draw = getattr(tf.raw_ops, kind)(shape=[7, 33], key=key, counter=counter, alg=1)
    with tf.Session() as session:
        session.run(drawn.initializer)
        run = Signature((key,), (drawn.assign(draw).op,))
        loop = FusedLoop(session, [run], {key: (1,)}, loss=None, xla=True)
        for value in np.random.default_rng(0).integers(2**64, size=5, dtype=np.uint64):
            loop.buffers[key][0] = value
            assert loop.run(1) == (1, None)
            expected = session.run(draw, {key: [value]})
            np.testing.assert_allclose(session.run(drawn), expected, rtol=0, atol=tolerance)


def test_buffers_hold_any_feed_and_stay_small(graph):
    text, large = tf.placeholder(tf.string, []), tf.placeholder(tf.float32, [None])
    total = tf.Variable(0, use_resource=True)
    run = Signature((text, large), (total.assign_add(tf.strings.length(text)).op,))
    with tf.Session() as session:
        session.run(total.initializer)
        loop = FusedLoop(session, [run], {text: (), large: (10**6,)}, loss=None, xla=False)
        assert loop.capacity == 2
        assert loop.buffers[large].ctypes.data % 64 == 0
        loop.buffers[text][:] = [b"four", b"three"]
        assert loop.run(2) == (2, None)
        assert session.run(total) == 9
