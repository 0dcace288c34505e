import contextlib
import time

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from monitrain.data import open_source
from monitrain.errors import UsageError
from tests.data.helpers import bound, drain, resumed

BATCHES = [{"x": np.array([i])} for i in range(5)]
EPOCH = [[i] for i in range(5)]


class Indexed:
    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, i):
        return BATCHES[i]


class Loader:
    def __iter__(self):
        return iter(BATCHES)


def generate():
    yield from BATCHES


@given(
    data=st.sampled_from([BATCHES, Indexed(), Loader(), generate]),
    stop=st.integers(0, 15),
    ahead=st.integers(0, 8),
)
def test_rewindable_data_repeats_and_resumes(data, stop, ahead):
    source = resumed(lambda: bound(data, epochs=3), stop, ahead)
    assert drain(source) == (EPOCH * 3)[stop:]
    assert source.finished_epochs and source.consumed == source.total_batches == 15


def test_only_sequences_promise_an_exact_resume():
    assert bound(BATCHES).inexact is None
    assert "Python iterator" in bound(generate()).inexact
    assert "Python code" in bound(generate).inexact


def test_nothing_is_read_before_it_is_asked_for():
    batches = iter(BATCHES)
    source = bound(batches)
    source.peek(2)
    source.advance(2)
    source.state_dict()
    assert next(batches) is BATCHES[2]


@pytest.mark.parametrize(("epochs", "finished"), [(1, True), (2, False), (None, False)])
def test_an_iterator_ends_after_one_pass(epochs, finished, caplog):
    source = bound(generate(), epochs=epochs)
    assert drain(source) == EPOCH
    assert (source.finished_epochs, source.rewindable) == (finished, False)
    assert ("only once" in caplog.text) == (epochs == 2)


def test_a_function_that_returns_a_spent_iterator_is_reported(caplog):
    batches = generate()
    assert drain(bound(lambda: batches, epochs=None)) == EPOCH
    assert "no batches for epoch 2" in caplog.text


def test_looking_at_a_generator_loses_none_of_its_batches():
    batches = generate()
    first = bound(batches)
    first.peek(3)
    first.advance(1)
    state = first.state_dict()
    first.close()
    second = bound(batches)
    assert second.facts()["input_shape"] == ()
    second.load_state_dict(state)
    assert drain(second) == EPOCH[1:]


def test_a_generator_may_reuse_its_arrays():
    def reuse():
        x = np.zeros(1)
        for x[0] in range(5):
            yield (x,)

    assert [batch["x"].tolist() for batch in bound(reuse).peek(9)] == EPOCH


def test_an_error_waits_for_its_turn():
    error = OSError("disk")

    def failing():
        yield from BATCHES[:2]
        raise error

    source = bound(failing)
    assert len(source.peek(4)) == source.fill({"x": np.zeros((4, 1))}, 4) == 2
    source.advance(2)
    for _ in range(2):
        with pytest.raises(OSError) as caught:
            source.peek(1)
        assert caught.value is error
    assert not source.finished_epochs


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"x": [1], "z": [1]}, "Unknown input 'z'"),
        ({"y": [1]}, "no 'x'"),
        (([1], [1], [1]), "3 values, but the model has 2 inputs: x, y"),
    ],
)
def test_later_batches_are_checked_too(bad, message):
    source = bound([BATCHES[0], bad])
    assert len(source.peek(2)) == source.fill({"x": np.zeros((2, 1))}, 2) == 1
    source.advance(1)
    with pytest.raises(UsageError, match=f"(?s)Batch 2 of the training data.*{message}"):
        source.peek(1)


@pytest.mark.parametrize(
    "batch",
    [
        (np.ones(2), np.zeros(2)),
        [np.ones(2), np.zeros(2)],
        ([1, 1], [0, 0]),
        ({"x": np.ones(2)}, np.zeros(2)),
        ((np.ones(2), np.zeros(2)),),
        (tf.ones(2), tf.zeros(2)),
    ],
)
def test_values_without_names_go_by_position(batch):
    named = bound(iter([batch])).peek(1)[0]
    assert {key: list(value) for key, value in named.items()} == {"x": [1, 1], "y": [0, 0]}


def test_fill_stops_at_a_batch_with_other_columns():
    source = bound([BATCHES[0], {"x": [1], "y": [1]}])
    assert source.fill({"x": np.zeros((2, 1))}, 2) == 1


def test_unbound_mappings_pass_through_and_tuples_do_not(graph):
    x = tf.compat.v1.placeholder(tf.int32)
    assert open_source([{x: 1}], batch_size=1).peek(1) == [{x: 1}]
    with pytest.raises(UsageError, match="must be a mapping"):
        open_source([(np.ones(1),)], batch_size=1).peek(1)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter([]), "is empty"),
        (lambda: {"x": np.ones(3)}, "returned a dict"),
        (lambda: (np.ones(3), np.ones(3)), "returned a tuple"),
        (lambda: None, "returned a NoneType"),
    ],
)
def test_data_that_gives_no_batches(data, message):
    with pytest.raises(UsageError, match=message):
        bound(data).peek(1)


def test_workers_get_equally_many_batches():
    shares = [resumed(lambda i=i: bound(BATCHES, epochs=2, shard=(i, 2)), 1) for i in range(2)]
    assert [share.total_batches for share in shares] == [4, 4]
    assert [drain(share) for share in shares] == [[[2], [0], [2]], [[3], [1], [3]]]
    with pytest.raises(UsageError, match="5 batches, too few for 6 workers"):
        bound(BATCHES, shard=(0, 6)).peek(1)


def test_a_list_of_another_length_starts_the_epoch_again(caplog):
    before, after = bound(BATCHES), bound(BATCHES[:3])
    before.advance(2)
    after.load_state_dict(before.state_dict())
    assert drain(after) == EPOCH[:3]
    assert "had 5 batches and now has 3" in caplog.text


@pytest.mark.parametrize("form", ["generator", "function", "from_generator", "graph"])
def test_python_code_makes_no_batch_before_it_is_due(form):
    made = []

    def rollouts():
        x = np.zeros(16)
        for x[:] in range(9):
            made.append(x[0])
            yield x

    def dataset():
        return tf.data.Dataset.from_generator(
            rollouts, output_signature=tf.TensorSpec([16], "float64")
        )

    data = {"generator": rollouts(), "function": rollouts}.get(form)
    with tf.Graph().as_default() if form == "graph" else contextlib.nullcontext():
        source = bound(data or dataset())
    for step in range(3):
        assert source.fill({"x": np.zeros((5, 16))}, 5) == 1
        source.advance(1)
        source.state_dict()
        time.sleep(0.02)  # A thread that reads ahead would have by now.
        assert len(made) == step + 1
    assert [batch["x"][0] for batch in source.peek(3)] == [3, 4, 5]
    assert not source.reads_ahead and not source.can_repeat


def test_a_list_fills_blocks_and_can_repeat():
    source = bound(BATCHES)
    source.set_epochs(None)
    assert source.can_repeat and source.fill({"x": np.zeros((12, 1))}, 12) == 12
