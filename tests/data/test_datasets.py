import contextlib

import numpy as np
import pytest
import tensorflow as tf

from monitrain.data import batch_length, open_source
from monitrain.errors import UsageError
from tests.data.helpers import bound, drain, resumed, stored

Dataset = tf.data.Dataset


@pytest.fixture(params=["eager", "graph"])
def make(request):
    """Calls a function that makes a dataset, eagerly or in a fresh graph."""

    def made(function):
        with tf.Graph().as_default() if request.param == "graph" else contextlib.nullcontext():
            return function()

    return made


def shuffled():
    return Dataset.range(10).shuffle(6, seed=1).batch(4)


def generated():
    batches = [[0, 1], [2, 3], [4, 5]]
    return Dataset.from_generator(lambda: batches, output_signature=tf.TensorSpec([2], tf.int32))


PIPELINES = {
    "shuffled": shuffled,
    "prefetched": lambda: shuffled().map(lambda x: x * 2, num_parallel_calls=2).prefetch(8),
    "endless": lambda: shuffled().repeat().prefetch(1),
    "twice": lambda: shuffled().repeat(2),
    "cached": lambda: Dataset.range(10).cache().shuffle(10, seed=2).batch(4),
    "frozen": lambda: shuffled().cache(),
    "generated": generated,
}


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_resume_is_exact_whatever_was_peeked(make, pipeline):
    def source():
        return bound(make(PIPELINES[pipeline]), epochs=4)

    whole = drain(source(), 16)
    for stop, ahead in [(2, 0), (3, 0), (4, 4), (6, 1)]:
        assert drain(resumed(source, stop, ahead), 16 - stop) == whole[stop:], (stop, ahead)


def test_epochs_are_reshuffled_and_more_of_them_go_on_as_one_run(make):
    whole = drain(bound(make(shuffled), epochs=3))
    assert whole[:3] != whole[3:6] != whole[6:]
    short, longer = bound(make(shuffled), epochs=2), bound(make(shuffled), epochs=3)
    assert (short.total_batches, short.inexact) == (6, None)
    first = drain(short)
    assert short.finished_epochs and short.epoch == 2
    longer.load_state_dict(stored(short.state_dict()))
    assert first + drain(longer) == whole


def test_a_dataset_that_repeats_itself_resumes_in_any_epoch(make):
    def source():
        return bound(make(PIPELINES["twice"]), epochs=3)

    whole = drain(source())
    assert len({str(whole[start : start + 3]) for start in range(0, 18, 3)}) == 6
    for stop in (6, 8, 12, 15):
        assert drain(resumed(source, stop)) == whole[stop:], stop


def test_other_readers_of_a_dataset_do_not_change_its_order(make):
    dataset = make(shuffled)
    whole = drain(bound(dataset, epochs=3))
    source, seen = bound(dataset, epochs=3), []
    for _ in range(5):
        seen += drain(source, 2)
        assert drain(bound(dataset)) == whole[:3]
    assert seen == whole


def test_resume_does_not_read_the_epoch_again(make, caplog):
    caplog.set_level("INFO", "monitrain")
    source = resumed(lambda: bound(make(lambda: Dataset.range(10**9).batch(1))), 50, 3)
    assert drain(source, 5) == [[n] for n in range(50, 55)]
    assert "Reading past" not in caplog.text


def test_strings_sparse_and_ragged_values_survive_the_queue(make):
    rows = [[[1], []], [[2, 3]], [], [[4], [5], [6]]]

    def dataset():
        columns = {
            "x": tf.ragged.constant(rows),
            "words": [b"a\0", b"", b"\xff", b"d"],
            "sparse": tf.sparse.from_dense(np.eye(4)),
        }
        return Dataset.from_tensor_slices(columns).batch(2)

    batch = resumed(lambda: open_source(make(dataset), batch_size=1), 1, 1).peek(1)[0]
    assert batch["x"].to_list() == rows[2:]
    assert batch["words"].tolist() == [b"\xff", b"d"]
    assert batch["sparse"].indices.tolist() == [[0, 2], [1, 3]]
    assert batch_length({"x": batch["sparse"]}) == 2


@pytest.mark.parametrize(
    ("pipeline", "reason"),
    [
        (generated, "Python generator"),
        (lambda: shuffled().map(lambda x: tf.numpy_function(abs, [x], x.dtype)), "Python code"),
        (lambda: Dataset.range(4).shuffle(4).batch(2), "no seed"),
        (lambda: shuffled().map(lambda x: tf.random.uniform([2])), "RandomUniform"),
    ],
)
def test_what_cannot_resume_exactly_is_named(make, pipeline, reason):
    assert reason in bound(make(pipeline)).inexact


def test_lookup_tables_work_and_are_no_obstacle(make):
    def dataset():
        pairs = tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2])
        table = tf.lookup.StaticHashTable(pairs, -1)
        return Dataset.from_tensor_slices(["b", "a", "c"]).batch(3).map(lambda s: table.lookup(s))

    source = bound(make(dataset))
    assert (drain(source), source.inexact) == ([[2, 1, -1]], None)


def test_an_error_comes_in_its_turn_and_a_resume_retries_that_batch(make):
    def dataset_of(values):
        slices = Dataset.from_tensor_slices(values).batch(1)
        return slices.map(lambda x: tf.debugging.check_numerics(x, "bad"))

    broken = bound(make(lambda: dataset_of([1.0, 2.0, np.nan, 4.0])))
    assert len(broken.peek(4)) == 2
    broken.advance(2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="bad"):
        broken.peek(1)
    mended = bound(make(lambda: dataset_of([1.0, 2.0, 3.0, 4.0])))
    mended.load_state_dict(stored(broken.state_dict()))
    assert drain(mended) == [[3.0], [4.0]]


def test_a_changed_pipeline_goes_on_from_the_same_batch(make, caplog):
    before = bound(make(lambda: Dataset.range(8).batch(2)))
    after = bound(make(lambda: Dataset.range(8).batch(2).map(lambda x: -x)))
    before.advance(2)
    after.load_state_dict(before.state_dict())
    assert drain(after) == [[-4, -5], [-6, -7]]
    assert "has changed" in caplog.text


def test_a_state_that_tensorflow_rejects_is_made_up_for_by_reading(make):
    first, second = bound(make(shuffled)), bound(make(shuffled))
    first.advance(1)
    state = first.state_dict()
    state["ahead"]["iterator"][0] = b"?"
    second.load_state_dict(state)
    assert drain(second) == drain(first)


def test_facts_and_shares(make):
    dataset = make(lambda: Dataset.from_tensor_slices((np.eye(5), np.arange(5))).batch(1))
    facts = open_source(dataset, batch_size=1).facts()
    assert facts["input_shape"] == (5,)
    assert facts["specs"]["y"] == tf.TensorSpec([None], tf.int64)
    assert [batch["y"].tolist() for batch in bound(dataset, shard=(1, 2)).peek(9)] == [[1], [3]]


@pytest.mark.parametrize("slices", [np.arange(4), (np.eye(4), np.arange(4))])
def test_an_unbatched_dataset_is_refused(slices):
    with pytest.raises(UsageError, match=r"dataset\.batch"):
        bound(Dataset.from_tensor_slices(slices))


def test_an_eager_dataset_is_read_inside_a_graph_without_touching_it():
    dataset = shuffled()
    with tf.Graph().as_default() as graph:
        assert len(drain(resumed(lambda: bound(dataset), 1))) == 2
    assert not graph.get_operations()


def test_a_function_may_return_a_dataset(make):
    source = bound(lambda: make(lambda: Dataset.range(3).batch(2)), epochs=2)
    assert drain(source) == [[0, 1], [2]] * 2
    dataset = make(shuffled)
    assert drain(bound(lambda: dataset, epochs=2)) == drain(bound(dataset, epochs=2))


def test_the_graph_of_a_dataset_is_left_alone(graph):
    with tf.device("/job:elsewhere"):
        dataset = shuffled()
    graph.finalize()
    assert len(drain(bound(dataset))) == 3


def test_large_constants_of_any_type_reach_the_pipeline(graph):
    numbers = np.arange(20_000)
    dataset = Dataset.from_tensor_slices((numbers, numbers.astype(bytes))).batch(2)
    batch = resumed(lambda: bound(dataset), 3).peek(1)[0]
    assert (batch["x"].tolist(), batch["y"].tolist()) == ([6, 7], [b"6", b"7"])


def test_a_dataset_that_needs_a_feed_is_refused(graph):
    dataset = Dataset.range(tf.compat.v1.placeholder(tf.int64, [], name="n")).batch(2)
    with pytest.raises(UsageError, match=r"depends on n \(Placeholder\)"):
        bound(dataset)


def test_v1_shapes_give_plain_facts(graph):
    tf.compat.v1.disable_v2_tensorshape()
    try:
        dataset = tf.compat.v1.data.Dataset.from_tensor_slices(np.eye(4)).batch(2)
        shape = bound(dataset).facts()["input_shape"]
    finally:
        tf.compat.v1.enable_v2_tensorshape()
    assert repr(shape) == "(4,)"
