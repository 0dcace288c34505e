import dataclasses

import pytest
import tensorflow as tf

import monitrain as mt
from tests.support import Asks, counter

v1 = tf.compat.v1
stock = v1.train.MonitoredTrainingSession


def test_two_hooks_that_each_need_a_placeholder_are_both_named(graph, checking_host):
    step = v1.train.get_or_create_global_step()
    hooks = [Asks(v1.placeholder(tf.float32, (), name=name) + 1) for name in ("first", "second")]
    with checking_host(hooks) as sess, pytest.raises(mt.MissingFeedError) as caught:
        sess.run(step)
    for part in ("first:0", "second:0", "Asks #1", "Asks #2", "test_validator.py"):
        assert part in str(caught.value)


def test_the_caller_feeding_what_a_hook_feeds(graph, checking_host):
    net = counter()
    with checking_host([Asks(None, {net.x: 1.0})]) as sess:
        with pytest.raises(mt.FeedConflictError, match=r"(?s)your run\(\) call.*Asks"):
            sess.run(net.train_op, {"x:0": 2.0})
        assert sess.run(net.total) == 0


def test_two_hooks_feeding_one_tensor(graph, checking_host):
    net = counter()
    hooks = [Asks(None, {net.x: 1.0}), mt.hooks.FeedHook({net.x: 1.0})]
    with checking_host(hooks) as sess, pytest.raises(RuntimeError, match=r"(?s)Asks.*FeedHook"):
        sess.run(net.train_op)


def test_a_summary_that_needs_what_the_caller_does_not(graph, checking_host, tmp_path):
    net = counter()
    v1.summary.scalar("input", net.x)
    with checking_host([], checkpoint_dir=str(tmp_path)) as sess:
        with pytest.raises(mt.MissingFeedError, match="SummarySaverHook"):
            sess.run(net.step)
        sess.run(net.train_op, {net.x: 1.0})
        assert sess.run(net.total) == 1


def test_every_hook_is_asked_once_and_gets_its_own_results(graph):
    net = counter()
    hooks = [Asks(net.x * factor) for factor in (1, 2, 3, 4)]
    validators = [
        mt.hooks.FeedValidatorHook([mt.hooks.FeedValidatorHook(hooks[:1]), hooks[1]]),
        mt.hooks.FeedValidatorHook([hooks[2]]),
    ]
    with stock(hooks=[validators[0], hooks[3], validators[1], Asks(None, {net.x: 1.0})]) as sess:
        assert sess.run({"caller": net.x}) == {"caller": 1.0}
    assert [(hook.asked, hook.results) for hook in hooks] == [(1, [n]) for n in (1, 2, 3, 4)]


def test_duck_typed_and_unhashable_hooks_work(graph, checking_host):
    net = counter()

    @dataclasses.dataclass
    class Duck:
        result: float = 0

        def before_run(self, run_context):
            return v1.train.SessionRunArgs(net.x)

        def after_run(self, run_context, run_values):
            self.result = run_values.results
            run_context.request_stop()

    duck = Duck()
    with checking_host([duck]) as sess:
        sess.run(net.train_op, {net.x: 3.0})
        assert sess.should_stop()
    assert duck.result == 3


def test_a_hooks_run_options_take_effect(graph, checking_host):
    net = counter()
    hook = Asks(options=v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE))
    with checking_host([hook]) as sess:
        sess.run(net.train_op, {net.x: 1.0})
    assert hook.values.run_metadata.step_stats.dev_stats


def test_feed_rules_hold_in_any_session(graph):
    net = counter()

    def small(feeds):
        return "x must be below 10" if feeds["x"] >= 10 else None

    for session in (stock, mt.MonitoredTrainingSession):
        with session(hooks=[mt.hooks.FeedValidatorHook(feed_rules=[small])]) as sess:
            sess.run(net.train_op, {net.x: 9.0})
            with pytest.raises(mt.FeedValueError, match="below 10"):
                sess.run(net.train_op, {net.x: 10.0})
