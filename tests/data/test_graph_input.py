import pytest
import tensorflow as tf

from monitrain.data import GraphInput, input_ops
from tests.data.helpers import stored

v1 = tf.compat.v1


def shuffled():
    return tf.data.Dataset.range(10).shuffle(6, seed=1).batch(4)


def run(make_iterator, *, epochs, state=None, limit=99, pipeline=shuffled):
    """Read in a fresh graph and session, as the trainer does."""
    with tf.Graph().as_default() as graph:
        batch = make_iterator(pipeline()).get_next()
        source = GraphInput([batch], [])
    graph.finalize()
    seen = []
    with v1.Session(graph=graph) as session:
        source.start(session, state, epochs=epochs)
        while len(seen) < limit and not source.finished_epochs:
            try:
                seen.append(session.run(batch).tolist())
            except tf.errors.OutOfRangeError:
                if not source.next_epoch(session):
                    break
        return seen, stored(source.state_dict(session)), source


@pytest.mark.parametrize(
    "kind", [v1.data.make_initializable_iterator, v1.data.make_one_shot_iterator]
)
def test_epochs_and_resume(kind):
    whole, _, source = run(kind, epochs=3)
    assert (len(whole), source.epoch, source.finished_epochs, source.inexact) == (9, 3, True, None)
    for stop in ({"epochs": 2}, *({"epochs": 3, "limit": n} for n in (2, 3, 4, 6))):
        first, state, _ = run(kind, **stop)
        assert first + run(kind, epochs=3, state=state)[0] == whole, stop


def test_a_repeated_shuffle_resumes_exactly_or_says_that_it_cannot(caplog):
    options = tf.data.Options()
    options.autotune.enabled = False  # No reading ahead, so each state is at a known batch.

    def read(**where):
        def pipeline():
            return shuffled().repeat().with_options(options)

        return run(v1.data.make_initializable_iterator, epochs=None, pipeline=pipeline, **where)

    whole = read(limit=12)[0]
    for stop, at_end_of_shuffle in [(5, False), (6, True)]:
        rest = read(limit=12 - stop, state=read(limit=stop)[1])[0]
        assert ("shuffle ran out" in caplog.text) == at_end_of_shuffle == (rest != whole[stop:])


def test_a_pipeline_that_cannot_be_saved_still_has_epochs():
    def generated():
        return tf.data.Dataset.from_generator(lambda: [1, 2], output_types=tf.int32)

    seen, _, source = run(v1.data.make_initializable_iterator, epochs=2, pipeline=generated)
    assert seen == [1, 2, 1, 2]
    assert "Python generator" in source.inexact


def test_an_initialiser_that_needs_a_feed_is_left_to_the_user(graph, caplog):
    n = v1.placeholder(tf.int64, [])
    iterator = v1.data.make_initializable_iterator(tf.data.Dataset.range(n))
    value = iterator.get_next()
    source = GraphInput([value], [])
    with v1.Session() as session:
        session.run(iterator.initializer, {n: 5})
        source.start(session, None, epochs=2)
        session.run(value)
        state = source.state_dict(session)
        session.run(iterator.initializer, {n: 5})
        source.start(session, state, epochs=2)
        assert session.run(value) == 1
        assert not source.next_epoch(session) and not source.finished_epochs
    assert "cannot be started again" in caplog.text


def test_queues_are_found_and_inexact(graph):
    value = tf.queue.FIFOQueue(2, tf.int32).dequeue(name="take")
    source = GraphInput([value + 1], [])
    assert source.readers == [value.op]
    assert "take (QueueDequeueV2)" in source.inexact
    assert GraphInput([value + 1], [value]).readers == []


def test_reads_inside_control_flow_are_found(graph):
    iterator = v1.data.make_initializable_iterator(tf.data.Dataset.range(3))
    zero = tf.constant(0, tf.int64)
    value = tf.cond(v1.placeholder_with_default(True, []), iterator.get_next, lambda: zero)
    source = GraphInput([value], [])
    assert len(input_ops(graph.get_operations())) == 1
    with v1.Session() as session:
        source.start(session, None, epochs=1)
        assert session.run(value) == 0
