"""Merging, results, errors, modes, rules and caches."""

import collections
import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from monitrain.feeds import CALLER, FeedChecker, Request
from tests.feeds.cases import CASES, SPARSE, AttrsLike, FixedHook, Pair, one, ph
from tests.feeds.support import requests_of, run

v1 = tf.compat.v1


def plain(result):
    """A result with the type of every part spelled out, for comparing."""
    if isinstance(result, dict):
        parts = [(key, plain(value)) for key, value in result.items()]
    elif isinstance(result, list | tuple):
        parts = [plain(value) for value in result]
    else:
        parts = plain(result.item) if isinstance(result, AttrsLike) else repr(result)
    return type(result), getattr(result, "default_factory", None), parts


def test_results_are_those_of_session_run(graph):
    a, b, variable = one(), tf.constant([1, 2]), tf.Variable(3.0)
    tracked = tf.Module()
    tracked.items = [Pair(a, b), (a,)]
    structures = [
        a,
        a.op,
        [],
        [a, a, a.name, a.op.name.encode()],
        {1: a, "b": (b, [variable, {}])},
        {True: a, "c": [b, (variable, ())]},
        collections.OrderedDict(z=a, y=b),
        collections.defaultdict(list, k=a),
        Pair(AttrsLike([a, b]), tf.no_op()),
        tracked.items,
        [tf.SparseTensor([[0]], [1.0], [2]), a, tf.ragged.constant([[1], []]), b],
        tf.IndexedSlices(b, b),
    ]
    checker = FeedChecker(graph)
    with v1.Session() as session:
        session.run(variable.initializer)
        for fetches in structures * 2:
            requests = [Request(CALLER, fetches, None), Request("idle", None, None)]
            ours = run(session, checker, [*requests, Request("hook", [b, fetches], None)])
            mine, hooks = session.run([fetches, [b, fetches]])
            assert plain(ours) == plain([mine, None, hooks])


def test_the_signature_is_interned_and_has_each_fetch_once(graph):
    x, y = ph("x"), ph("y")
    total, check = x + y, tf.Assert(x > 0, [x])
    checker = FeedChecker(graph)
    first = checker.prepare([Request(CALLER, [total, check, total], {x: 1, y: 2})], 0)
    hook = Request("hook", {"t": total.name}, {"x:0": 3})
    second = checker.prepare([Request(CALLER, check.name, {y: 4}), hook], 1)
    assert second.signature is first.signature
    assert len(first.signature.fetches) == 2
    assert dict(zip(second.signature.feeds, second.values, strict=True)) == {x: 3, y: 4}


def test_ever_new_requests_do_not_accumulate(graph):
    checker = FeedChecker(graph)
    signatures, leaves = weakref.WeakSet(), weakref.WeakSet()
    for _ in range(400):
        fetch = tf.IndexedSlices(one(), one())
        leaves.add(fetch)
        assert checker.flatten(fetch) == (fetch.values, fetch.indices)
        signatures.add(checker.prepare([Request(CALLER, fetch, None)], 0).signature)
    gc.collect()
    assert len(signatures) < 200 and len(leaves) < 200


def test_a_name_may_become_valid(graph):
    checker, requests = FeedChecker(graph), [Request(CALLER, "late:0", None)]
    assert "nothing of that name" in str(checker.problems(requests))
    assert checker.flatten("late:0") == ()
    late = tf.constant(1, name="late")
    assert checker.problems(requests) is None
    assert checker.flatten("late:0") == (late,)


def test_defaults_give_way_and_the_first_wins(graph):
    x, y = ph("x"), ph("y")
    hooks = [Request("a", None, None, {x: 1, y: 1}), Request("b", None, None, {"y:0": "unused"})]
    checker = FeedChecker(graph)
    with v1.Session() as session:
        assert run(session, checker, [Request(CALLER, [x, y], None), *hooks])[0] == [1, 1]
        assert run(session, checker, [Request(CALLER, [x, y], {"x:0": 5}), *hooks])[0] == [5, 1]
        later = Request("c", None, {y: 7})
        assert run(session, checker, [Request(CALLER, [x, y], None), *hooks, later])[0] == [1, 7]


def test_resolve_and_owners_of(graph):
    x, s = ph("x"), v1.sparse_placeholder(tf.float32, name="s")
    hidden = x * 2
    checker = FeedChecker(graph)
    assert checker.resolve(("x:0", (s,))) == (x, s.indices, s.values, s.dense_shape)
    with pytest.raises(mt.FeedValueError, match="'z:0' is not a tensor"):
        checker.resolve("z:0")
    requests = [
        Request(CALLER, x, {x: 1}),
        Request("a", None, None),
        Request("b", hidden + 1, None),
    ]
    assert checker.prepare(requests, 0).owners_of(hidden.op) == [2]


def test_each_bad_key_is_one_problem_with_its_cause(graph):
    x, y, s = ph("images"), ph("y"), v1.sparse_placeholder(tf.float32, name="s")
    with tf.Graph().as_default():
        foreign = ph("foreign")
    for fetch, feeds, cause in [
        (x, {"images": 1}, "Its tensor is 'images:0'"),
        ([], {"imags:0": 1}, "Did you mean 'images:0'?"),
        ([], {foreign: 1}, "another graph"),
        ([], {3: 1}, "feeds the key 3"),
        ([], [(x, 1)], "feed_dict must be a dict"),
        (x + y, {(x, y): (1, 2, 3)}, "the key has 2 parts and the value has 3"),
        (s, {s: 1.0}, "s/indices:0, s/values:0 and s/shape:0 in the wrong form"),
        (None, None, "fetches None"),
        (np.float32(1), None, "must be a string or Tensor"),
    ]:
        error = FeedChecker(graph).problems([Request(CALLER, fetch, feeds)])
        assert type(error).__name__ == "FeedValueError"
        assert cause in error.details and "problems" not in error.details


def test_a_tensor_twice_in_one_key_is_a_conflict(graph):
    x, s = ph("x"), v1.sparse_placeholder(tf.float32, name="s")
    error = FeedChecker(graph).problems([Request(CALLER, x, {(x, x): (1, 2), s: SPARSE})])
    assert type(error) is mt.FeedConflictError


def test_a_fed_variable_is_fine_where_the_feed_takes_effect(graph):
    variable = v1.get_variable("v", initializer=1.0, use_resource=True)
    with v1.Session() as session:
        requests = [Request(CALLER, variable, {variable: 5.0})]
        assert run(session, FeedChecker(graph), requests) == [5.0]


def test_one_error_lists_every_problem_and_is_of_each_kind(graph):
    x, y, n = ph("x"), ph("y"), ph("n", (), tf.int32)
    requests = [Request(CALLER, x + y, {y: 1, n: one()}), Request("MyHook", None, {y: 2})]
    with pytest.raises(mt.FeedError, match=r"^step 7 was not run: 3 problems\.") as caught:
        FeedChecker(graph).prepare(requests, 7)
    kinds = [mt.MissingFeedError, mt.FeedConflictError, mt.FeedValueError]
    kinds += [tf.errors.InvalidArgumentError, RuntimeError, ValueError, TypeError]
    assert caught.value.op is x.op
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value)), copy.copy(caught.value)):
        assert all(isinstance(error, kind) for kind in kinds)
        assert error.names == ("x:0", "y:0", "n:0")
        assert str(error) == error.message == f"step 7 was not run: {caught.value.details}"
    with pytest.raises(mt.FeedError, match=r"^the step was not run"):
        FeedChecker(graph).prepare(requests, None)


def outcome(call):
    try:
        return plain(call())
    except Exception as error:
        return type(error)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", [c for c in CASES if c.verdict != "ok"], ids=lambda c: c.name)
def test_warn_and_off_do_what_stock_does(graph, case, caplog):
    step = case.build()
    initialise = v1.global_variables_initializer()
    with v1.train.MonitoredSession(hooks=[FixedHook(*hook) for hook in step.hooks]) as stock:
        expected = outcome(lambda: stock.run(step.fetches, step.feed_dict))
    for mode in ("off", "warn"):
        checker = FeedChecker(graph, mode=mode)
        with v1.Session() as session:
            session.run(initialise)
            for _ in range(2):
                assert outcome(lambda c=checker: run(session, c, requests_of(step))[0]) == expected
        logged = [record for record in caplog.records if record.name == "monitrain"]
        assert len(logged) == (mode == "warn") or (mode, case.verdict) == ("warn", "either")


def labels_below_ten(feeds):
    return f"a label is {feeds['y'].max()}" if feeds["y"].max() >= 10 else None


def test_a_rule_refuses_a_step_and_is_skipped_when_its_tensor_is_not_fed(graph):
    x, y = ph("x", (), tf.int32), ph("y", [None], tf.int32)
    checker = FeedChecker(graph, rules=[labels_below_ten])
    assert checker.rules == (labels_below_ten,)
    for feeds in ({y: [9]}, {x: 1}):
        assert len(checker.prepare([Request(CALLER, [], feeds)], 0).values) == 1
    with pytest.raises(
        mt.FeedValueError, match=r"rule labels_below_ten\.\n  a label is 12"
    ) as caught:
        checker.prepare([Request(CALLER, [], {y: [12]})], 0)
    assert caught.value.names == ("y:0",)
    assert checker.problems([Request(CALLER, [], {y: [12], x: 0.5})]).names == ("x:0", "y:0")


def test_a_rule_sees_cast_values_by_any_spelling(graph):
    y, seen = ph("y", (), tf.int32), []
    rules = [lambda feeds: seen.extend([feeds[y], feeds["y"], feeds["y:0"], dict(feeds)["y:0"]])]
    FeedChecker(graph, rules=rules).prepare([Request(CALLER, y, {y: 3.0})], 0)
    assert [(value.dtype, value) for value in seen] == [(np.int32, 3)] * 4


def test_a_broken_rule_only_warns_once_in_warn_mode(graph, caplog):
    y = ph("y", [None], tf.int32)
    for mode in ("warn", "off"):
        checker = FeedChecker(graph, mode=mode, rules=[labels_below_ten])
        for label in (11, 12):
            assert checker.prepare([Request(CALLER, y, {y: [label]})], 0).values[0] == [label]
    assert len(caplog.records) == 1


def test_mistakes_in_options_and_rules_are_named(graph):
    requests = [Request(CALLER, [], {ph("labels"): 1})]
    for options, message in [
        ({"mode": "warning"}, "Did you mean 'warn'"),
        ({"rules": labels_below_ten}, "list of functions"),
        ({"rules": [lambda feeds: feeds["label"]]}, "Did you mean 'labels'"),
        ({"rules": [lambda feeds: feeds["labels"] < 10]}, "Return None for good feeds"),
    ]:
        with pytest.raises(mt.UsageError, match=message):
            FeedChecker(graph, **options).prepare(requests, 0)
