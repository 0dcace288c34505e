import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from monitrain.compiler.backends.xla import forms
from monitrain.compiler.block import Block
from monitrain.compiler.plan import plan_step
from monitrain.compiler.runner import Runner
from monitrain.compiler.step import Step
from monitrain.graph import Signature
from tests.compiler import steps

STEPS = 6
both_loops = pytest.mark.parametrize("xla", [False, True])


def fuse(step, session, xla, verify=False):
    return Block(session, step.step, compiled=xla, verify=verify)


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
    plan = plan_step(step.step)
    assert plan.path == path, plan.reason

    with step.session() as session:
        runner = Runner(session)
        for run, batch in zip(step.runs * STEPS, batches, strict=True):
            results = runner.run(run, [batch[feed] for feed in run.feeds])
        plain = session.run(step.variables), results[-1]
        (assert_close if plan.passes else np.testing.assert_equal)(plain, expected)

        loop = fuse(step, session, xla=False)
        np.testing.assert_equal(in_calls(step, session, loop, batches, [1, 2, 3]), plain)

        if path == "xla":
            loop = fuse(step, session, xla=True, verify=True)
            whole = in_calls(step, session, loop, batches, [STEPS])
            assert (loop.fallback, loop.compiled_steps) == (None, STEPS)
            if case is not steps.bias_before_normalisation:
                assert_close(whole, expected)
            assert_close(whole[1], expected[1])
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
        assert (loop.fallback, loop.compiled_steps) == (None, 4 * xla)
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
    assert plan_step(step.step).path == "xla"
    with step.session() as session:
        loop = fuse(step, session, xla)
        fill(loop, batches)
        with pytest.raises(tf.errors.InvalidArgumentError) as ours:
            loop.run(STEPS)
        assert ours.value.op is stock.value.op
        assert (loop.completed, loop.compiled_steps) == (2, 2 * xla)
        assert_close(session.run(step.variables), step.on_stock(batches[:2])[0])


def test_a_check_may_follow_the_update():
    def checked(net):
        with tf.control_dependencies(net.train()):
            return [tf.Assert(net.step.read_value() < 3, ["late"])]

    step = steps.build(checked)
    with step.session() as session:
        loop = fuse(step, session, xla=True)
        with pytest.raises(tf.errors.InvalidArgumentError, match="late"):
            loop.run(STEPS)
        assert (loop.compiled_steps, session.run(step.net.step)) == (2, 3)


def spoil(monkeypatch, kind, change):
    """Make XLA get one type of op wrong."""
    build = forms.build

    def wrong(node, inputs):
        outputs = build(node, inputs)
        return [change(outputs[0], inputs)] if node.op.type == kind else outputs

    monkeypatch.setattr(forms, "build", wrong)


@pytest.mark.parametrize(
    ("change", "reason"),
    [(lambda value, _: value * 1.01, "different values"), (lambda *_: 1 / 0, "cannot compile")],
)
def test_a_step_that_xla_gets_wrong_is_run_plainly_from_the_start(monkeypatch, change, reason):
    spoil(monkeypatch, "TanhGrad", change)
    step = steps.build(steps.decayed_momentum)
    batches = step.batches(STEPS)
    with step.session() as session:
        loop = fuse(step, session, xla=True, verify=True)
        actual = in_calls(step, session, loop, batches, [STEPS])
    np.testing.assert_equal(actual, step.on_stock(batches))
    assert reason in loop.fallback
    assert loop.compiled_steps == 0


@pytest.mark.parametrize("cuts", [[STEPS], [1] * STEPS])
def test_a_nan_that_only_xla_makes_reaches_no_variable(monkeypatch, cuts):
    # It arises in a gradient, so the loss of its own step is finite.
    spoil(monkeypatch, "TanhGrad", lambda value, i: value * (0 / (1 - i[0][0, 0] ** 2) + 1))
    step = steps.build(steps.adam)
    batches = step.batches(STEPS)
    batches[3][step.net.x][0, 0] = 1e6
    with step.session() as session:
        loop = fuse(step, session, xla=True, verify=True)
        actual = in_calls(step, session, loop, batches, cuts)
    assert_close(actual, step.on_stock(batches))
    assert "different values" in loop.fallback
    assert loop.compiled_steps == 3


def test_an_infinity_that_the_program_stores_keeps_steps_compiled():
    def stores(net):
        last = tf.Variable(0.0, trainable=False, use_resource=True)
        return [tf.group(net.train(), last.assign(1 / tf.cast(net.y[0], tf.float32)))]

    step = steps.build(stores)
    batches = step.batches(STEPS)
    for batch, label in zip(batches, [1, 0, 0, 2, 0, 1], strict=True):
        batch[step.net.y][0] = label
    with step.session() as session:
        loop = fuse(step, session, xla=True)
        whole = in_calls(step, session, loop, batches, [STEPS])
        np.testing.assert_equal(in_calls(step, session, loop, batches, [1] * STEPS), whole)
    assert (loop.fallback, loop.compiled_steps) == (None, 2 * STEPS)


@pytest.mark.parametrize("resource", [False, True])
def test_undoing_puts_back_what_steps_wrote(resource):
    step = steps.build(steps.adam, resource=resource)
    with step.session() as session:
        loop = fuse(step, session, xla=False)
        with loop.undoing():
            loop.run(2)
            assert session.run(step.net.step) == 2
        np.testing.assert_equal(session.run(step.variables), step.initial)


def test_compiling_adds_nothing_to_the_users_graph():
    step = steps.build(steps.dropout)
    before = step.net.x.graph.as_graph_def()
    with step.session() as session:
        loop = fuse(step, session, xla=True, verify=True)
        loop.run(1)
    assert loop.compiled_steps == 1
    assert step.net.x.graph.as_graph_def() == before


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
        loop = Block(session, Step((run,), {key: (1,)}), compiled=True, verify=False)
        for value in np.random.default_rng(0).integers(2**64, size=5, dtype=np.uint64):
            loop.buffers[key][0] = value
            assert loop.run(1) == (1, None)
            expected = session.run(draw, {key: [value]})
            np.testing.assert_allclose(session.run(drawn), expected, rtol=0, atol=tolerance)
        assert loop.compiled_steps == 5


def test_buffers_hold_any_feed_and_stay_small(graph):
    text, large = tf.placeholder(tf.string, []), tf.placeholder(tf.float32, [None])
    total = tf.Variable(0, use_resource=True)
    run = Signature((text, large), (total.assign_add(tf.strings.length(text)).op,))
    with tf.Session() as session:
        session.run(total.initializer)
        step = Step((run,), {text: (), large: (10**6,)})
        loop = Block(session, step, compiled=False, verify=False)
        assert loop.capacity == 2
        assert loop.buffers[large].ctypes.data % 64 == 0
        loop.buffers[text][:] = [b"four", b"three"]
        assert loop.run(2) == (2, None)
        assert session.run(total) == 9
