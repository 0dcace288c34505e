"""The verdict on missing feeds, against what a real session does."""

import collections

import pytest
import tensorflow as tf

from monitrain.feeds import CALLER, FeedChecker, MissingFeedError, Request
from tests.feeds.cases import control_flow, ph
from tests.feeds.random_steps import random_steps
from tests.feeds.support import requests_of, run

v1 = tf.compat.v1


def lacks_a_feed(session, fetches, feeds):
    try:
        session.run(fetches, feeds)
    except tf.errors.InvalidArgumentError as error:
        assert "You must feed" in error.message
        return True
    return False


def optimisers(on):
    config = v1.ConfigProto()
    if not on:
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    return config


@pytest.mark.parametrize("optimise", [True, False])
def test_a_step_fails_exactly_when_a_real_session_does(optimise):
    outcomes = collections.Counter()
    for seed in range(40):
        with tf.Graph().as_default() as graph, v1.Session(config=optimisers(optimise)) as session:
            steps = random_steps(seed + 1000 * optimise, 10)
            inputs = [op.outputs[0] for op in graph.get_operations() if op.type == "Placeholder"]
            session.run(v1.global_variables_initializer())
            checker = FeedChecker(graph)
            for step in steps:
                if refused := checker.problems(requests_of(step)):
                    # Each placeholder it names is needed, even if all the others are fed.
                    for name in refused.names:
                        others = {tensor: 1.0 for tensor in inputs if tensor.name != name}
                        assert lacks_a_feed(session, step.fetches, others | step.feed_dict), seed
                    outcomes["refused"] += 1
                elif lacks_a_feed(session, step.fetches, step.feed_dict):
                    with pytest.raises(MissingFeedError, match="Needed by your run"):
                        run(session, checker, requests_of(step))
                    outcomes["explained"] += 1
                else:
                    assert len(run(session, checker, requests_of(step))[0]) == len(step.fetches)
                    outcomes["ran"] += 1
    assert min(outcomes[kind] for kind in ("refused", "explained", "ran")) > 30


def refused_names(graph, fetches, feeds=None):
    error = FeedChecker(graph).problems([Request(CALLER, fetches, feeds)])
    return error and error.names


@pytest.mark.parametrize("version", [1, 2])
def test_a_branch_on_a_fed_flag_is_certain(graph, version):
    x, training = ph("x"), v1.placeholder_with_default(False, ())
    with control_flow(version):
        out = tf.cond(training, lambda: x * 2, lambda: tf.constant(0.0))
    assert refused_names(graph, out + 1, {training: True}) == ("x:0",)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("length", "names"), [(5, ("x:0",)), (None, ("x:0",)), (0, None)])
def test_a_loop_over_a_sequence_is_certain_unless_it_is_empty(graph, version, length, names):
    x, sequence = ph("x"), ph("sequence", [None, length])
    steps = tf.minimum(tf.shape(sequence)[1], tf.reduce_max([100]))
    with control_flow(version):
        _, total = tf.while_loop(
            lambda i, _: i < steps, lambda i, t: (i + 1, t + x), (0, 0.0), maximum_iterations=9
        )
    assert refused_names(graph, total + 1, {sequence: [[1.0] * (length or 0)]}) == names


def test_an_unfed_output_still_needs_its_op(graph):
    a, b = tf.split(ph("x", [2]), 2)
    assert refused_names(graph, b + 1, {a: [1.0]}) == ("x:0",)


def test_a_train_op_is_refused_though_a_recurrent_state_is_fed(graph):
    weight = v1.get_variable("w", initializer=1.0)
    state = tf.tanh(ph("start"))
    train = v1.train.AdamOptimizer().minimize((weight * state - ph("y")) ** 2)
    assert refused_names(graph, train, {state: 0.5}) == ("y:0",)


def test_a_custom_gradient_hides_nothing(graph):
    doubled = tf.custom_gradient(lambda x: (x * 2, lambda dy: dy))(ph("x"))
    assert refused_names(graph, doubled + 1) == ("x:0",)


@pytest.mark.parametrize("fold", [lambda t: tf.raw_ops.Size(input=t), lambda t: t * 0])
def test_a_path_through_a_folded_op_is_not_certain_beside_a_feed(graph, fold):
    x, y = ph("x"), ph("y")
    hidden, pair = tf.tanh(x), tf.identity_n([y, x])
    assert refused_names(graph, tf.cast(fold(x), tf.float32) + hidden, {hidden: 1.0}) is None
    assert refused_names(graph, [fold(pair[1]), pair[0] + 1], {y: 1.0}) is None


def test_a_doubtful_need_is_logged_once_and_the_step_runs(graph, caplog):
    out = tf.stack([ph("y"), ph("x")])[0] + 1
    checker = FeedChecker(graph)
    with v1.Session() as session:
        for _ in range(3):
            assert run(session, checker, [Request(CALLER, out, {"y:0": 1.0})]) == [2.0]
    (record,) = caplog.records
    assert "may fail" in record.message and "x:0" in record.message


def test_other_errors_are_not_explained(graph):
    prepared = FeedChecker(graph).prepare([Request(CALLER, tf.constant(1), None)], 0)
    error = tf.errors.InvalidArgumentError(None, None, "Incompatible shapes")
    assert prepared.explain(error) is error


def test_a_deep_graph_with_many_holes_gives_a_short_message(graph):
    definition = v1.GraphDef()
    last = None
    for i in range(10_000):
        hole = definition.node.add(name=f"p{i}", op="Placeholder")
        hole.attr["dtype"].type = tf.float32.as_datatype_enum
        last = definition.node.add(name=f"n{i}", op="AddV2", input=[hole.name, last or hole.name])
        last.attr["T"].type = tf.float32.as_datatype_enum
        last = last.name
    tf.import_graph_def(definition, name="")
    error = FeedChecker(graph).problems([Request(CALLER, f"{last}:0", None)])
    assert len(error.names) == 10_000
    assert "... and 9,990 more" in str(error)
    assert len(str(error)) < 1000
