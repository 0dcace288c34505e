"""Every recorded case gets its verdict, and the commonest mistakes read well, in both sessions."""

import re

import pytest
import tensorflow as tf

import monitrain as mt
from tests.feeds.cases import CASES, FixedHook

v1 = tf.compat.v1

ERRORS = {
    "missing": mt.MissingFeedError,
    "conflict": mt.FeedConflictError,
    "bad_value": mt.FeedValueError,
}


def in_stock_session(*, hooks=(), **options):
    return v1.train.MonitoredTrainingSession(hooks=[mt.hooks.FeedValidatorHook(hooks)], **options)


@pytest.fixture(params=["monitrain", "stock"])
def open_session(request):
    return in_stock_session if request.param == "stock" else mt.MonitoredTrainingSession


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_verdict(graph, open_session, case):
    step = case.build()
    counter = v1.get_variable("counter", initializer=0)
    count = FixedHook(counter.assign_add(1), None)
    with open_session(hooks=[count, *(FixedHook(*hook) for hook in step.hooks)]) as session:
        error = None
        try:
            session.run(step.fetches, step.feed_dict)
        except mt.FeedError as raised:
            error = raised
        counted = session.run_step_fn(lambda step_context: step_context.session.run(counter))

    if case.verdict == "ok" or (case.verdict == "either" and error is None):
        assert (error, counted) == (None, 1)
        return
    assert error.names == tuple(name if ":" in name else f"{name}:0" for name in case.names)
    if case.verdict == "either":
        assert isinstance(error, mt.MissingFeedError)
        assert "failed" in str(error) and "Needed by your run() call" in str(error)
    else:
        assert [v for v, kind in ERRORS.items() if isinstance(error, kind)] == [case.verdict]
        assert "was not run" in str(error) and counted == 0


def message(open_session, fetches, feeds=None, **options):
    """The error's text, less what depends on this file's layout or on the kind of session."""
    with open_session(**options) as session, pytest.raises(mt.FeedError) as caught:
        session.run(fetches, feeds)
    text = re.sub(r"test_cases\.py:\d+", "model.py:14", str(caught.value))
    if open_session is in_stock_session:
        assert "run_without_hooks" not in text
    text = text.replace("change what the hooks fetch", "call run_without_hooks()")
    return re.sub(r"^(the step|step \d+) was not run: ", "", text).splitlines()


def test_two_hooks_each_fetch_their_own_placeholder(graph, open_session):
    step = v1.train.get_or_create_global_step()
    a, b = v1.placeholder(tf.float32, [], "a"), v1.placeholder(tf.int32, [None], "b")
    assert message(open_session, step, hooks=[FixedHook(a, None), FixedHook(b, None)]) == [
        "2 placeholders have no value.",
        "  a:0  float32[]  defined at model.py:14",
        "  Needed by FixedHook #1: it fetches a",
        "  b:0  int32[?]   defined at model.py:14",
        "  Needed by FixedHook #2: it fetches b",
        "  Your own fetch, global_step, needs neither. Feed them, or call run_without_hooks().",
    ]


def test_the_caller_feeds_what_a_hook_feeds(graph, open_session):
    rate = v1.placeholder(tf.float32, [], "rate")
    assert message(open_session, rate, {"rate:0": 0.1}, hooks=[mt.hooks.FeedHook({rate: 0.5})]) == [
        "rate:0 is fed twice.",
        "  rate:0  float32[]  defined at model.py:14",
        "  Fed by your run() call (as 'rate:0') and by FeedHook.",
        "  Keep one of these feeds, or let a hook's give way: FeedHook(feeds, default=True).",
    ]


def test_two_hooks_feed_one_tensor(graph, open_session):
    rate = v1.placeholder(tf.float32, [], "rate")
    hooks = [mt.hooks.FeedHook({rate: 0.5}), mt.hooks.FeedHook({rate: 0.1})]
    assert "  Fed by FeedHook #1 and by FeedHook #2." in message(open_session, rate, hooks=hooks)


def test_a_summary_needs_what_the_caller_does_not(graph, open_session, tmp_path):
    step = v1.train.get_or_create_global_step()
    x = v1.placeholder(tf.float32, [None, 784], "x")
    v1.summary.scalar("loss", tf.reduce_mean(tf.nn.relu(tf.matmul(x, tf.ones([784, 1]))) ** 2))
    lines = message(open_session, step, checkpoint_dir=str(tmp_path))
    assert lines.pop(2).replace(" (added because checkpoint_dir is set)", "") == (
        "  Needed by SummarySaverHook: x -> MatMul -> ... -> loss -> Merge/MergeSummary"
    )
    assert lines == [
        "1 placeholder has no value.",
        "  x:0  float32[?, 784]  defined at model.py:14",
        "  Your own fetch, global_step, does not need it. Feed it, or call run_without_hooks().",
    ]
