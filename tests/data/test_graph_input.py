import numpy as np
import pytest
import tensorflow as tf

from monitrain.data import RanOut, open_source
from tests.data.helpers import stored

v1 = tf.compat.v1
KINDS = [v1.data.make_initializable_iterator, v1.data.make_one_shot_iterator]


def shuffled():
    return tf.data.Dataset.range(10).shuffle(6, seed=1).batch(4)


def attached(fetches, feeds=(), *, data=None, epochs=1):
    source = open_source(data, batch_size=1, epochs=epochs)
    source.attach(v1.get_default_graph(), fetches, feeds)
    return source


def run(kind, *, epochs, state=None, limit=99, pipeline=shuffled, data=None, by_hook=False):
    """Read in a fresh graph and session, as the trainer does."""
    with tf.Graph().as_default() as graph:
        batch = kind(pipeline()).get_next()
        source = attached([tf.no_op() if by_hook else batch], data=data, epochs=epochs)
    graph.finalize()
    seen = []
    with v1.Session(graph=graph) as session:
        if state:
            source.load_state_dict(state)
        source.start(session)
        source.restore_iterators()
        while len(seen) < limit and source.peek(1):
            try:
                seen.append(session.run(batch).tolist())
                source.advance(1)
            except tf.errors.OutOfRangeError as error:
                if source.ran_out(error.op) is not RanOut.NEXT_EPOCH:
                    break
        return seen, stored(source.state_dict()), source


@pytest.mark.parametrize("by_hook", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_epochs_and_resume(kind, by_hook, caplog):
    whole, _, source = run(kind, epochs=3, by_hook=by_hook)
    assert (len(whole), source.epoch, source.finished_epochs, source.inexact) == (9, 3, True, None)
    for stop in ({"epochs": 2}, *({"epochs": 3, "limit": n} for n in (2, 3, 4))):
        first, state, _ = run(kind, by_hook=by_hook, **stop)
        assert first + run(kind, epochs=3, state=state, by_hook=by_hook)[0] == whole, stop
    assert "changed" not in caplog.text


def test_a_graph_that_is_fed_and_reads_too_resumes_both():
    options = {"epochs": 1, "data": {"x": np.arange(9)}}
    whole = run(KINDS[0], **options)[0]
    first, state, _ = run(KINDS[0], limit=2, **options)
    rest, _, source = run(KINDS[0], state=state, **options)
    assert (first + rest, source.consumed, source.finished_epochs) == (whole, 3, False)


@pytest.mark.parametrize("format_1", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_pipeline_goes_on_with_its_own_data(kind, format_1):
    def read(scale, **where):
        def pipeline():
            scaled = tf.data.Dataset.range(10).map(lambda n: n * scale)
            return scaled.cache().shuffle(6, seed=1).batch(4)

        return run(kind, epochs=3, pipeline=pipeline, **where)

    state = read(1, limit=4)[1]
    if format_1:
        state = {k: state[k] for k in ("version", "kind", "epoch", "iterators", "consumed")}
    for scale in (1, -1):
        assert read(scale, state=state)[0] == read(scale)[0][4:]


def test_a_repeated_shuffle_resumes_exactly_or_says_that_it_cannot(caplog):
    options = tf.data.Options()
    options.autotune.enabled = False  # No reading ahead, so each state is at a known batch.

    def read(**where):
        def pipeline():
            return shuffled().repeat().with_options(options)

        return run(KINDS[0], epochs=None, pipeline=pipeline, **where)

    whole = read(limit=12)[0]
    for stop, at_end_of_shuffle in [(5, False), (6, True)]:
        rest = read(limit=12 - stop, state=read(limit=stop)[1])[0]
        assert ("shuffle ran out" in caplog.text) == at_end_of_shuffle == (rest != whole[stop:])


def test_a_pipeline_that_cannot_be_saved_still_has_epochs():
    def generated():
        return tf.data.Dataset.from_generator(lambda: [1, 2], output_types=tf.int32)

    seen, _, source = run(KINDS[0], epochs=2, pipeline=generated)
    assert seen == [1, 2, 1, 2]
    assert "Python generator" in source.inexact


def test_an_iterator_that_a_hook_initialises_resumes_on_the_data_fed_now(graph, caplog):
    values = v1.placeholder(tf.int64, [None])
    dataset = tf.data.Dataset.from_tensor_slices(values).cache().prefetch(3)
    iterator = v1.data.make_initializable_iterator(dataset)
    value = iterator.get_next()
    source = attached([value], epochs=2)
    with v1.Session() as session:
        for fed, expected in ([1, 2, 3], 1), ([4, 5, 6], 5):
            source.start(session)
            session.run(iterator.initializer, {values: fed})
            source.restore_iterators()
            assert session.run(value) == expected
            source.advance(1)
            source.load_state_dict(source.state_dict())
        assert source.ran_out(value.op) is RanOut.END and not source.finished_epochs
    assert "cannot be started again" in caplog.text


def test_an_iterator_that_cannot_start_is_no_obstacle_if_nothing_reads_it(graph):
    v1.data.make_one_shot_iterator(tf.data.Dataset.range(1).shard(2, 5)).get_next()
    source = attached([tf.no_op()], data={"x": np.arange(3)})
    with v1.Session() as session:
        source.start(session)
        source.restore_iterators()
        assert not any(source.state_dict()["iterators"].values())


def test_a_state_that_tensorflow_rejects_is_made_up_for_by_reading():
    whole = run(KINDS[0], epochs=2)[0]
    state = run(KINDS[0], epochs=2, limit=4)[1]
    damaged = {name: [b"?"] * len(parts) for name, parts in state["iterators"].items()}
    assert run(KINDS[0], epochs=2, state=state | {"iterators": damaged})[0] == whole[4:]


def test_queues_are_found_and_inexact(graph):
    value = tf.queue.FIFOQueue(2, tf.int32).dequeue(name="take")
    source = attached([value + 1])
    assert source.readers == [value.op]
    assert "take (QueueDequeueV2)" in source.inexact
    assert source.ran_out((value + 1).op) is RanOut.NOT_INPUT
    assert attached([value + 1], [value]).readers == []


def test_reads_inside_control_flow_are_found(graph):
    iterator = v1.data.make_initializable_iterator(tf.data.Dataset.range(3))
    zero = tf.constant(0, tf.int64)
    value = tf.cond(v1.placeholder_with_default(True, []), iterator.get_next, lambda: zero)
    source = attached([value])
    with v1.Session() as session:
        source.start(session)
        assert session.run(value) == 0
