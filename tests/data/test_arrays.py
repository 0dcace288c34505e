import tracemalloc

import h5py
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from monitrain.data import batch_length, open_source
from monitrain.errors import CheckpointError, UsageError
from tests.data.helpers import bound, drain, resumed, stored

ORDER = [[3, 2, 5, 4, 0, 1], [4, 0, 2, 1, 5, 3]]
sizes = st.integers(1, 12)


def numbers(length, **options):
    return bound({"x": np.arange(length)}, **{"shuffle": True, "seed": 3} | options)


@given(length=st.integers(1, 40), batch_size=sizes, epochs=st.integers(0, 3))
def test_each_epoch_has_each_example_once(length, batch_size, epochs):
    source = numbers(length, batch_size=batch_size, epochs=epochs)
    total = source.total_batches
    batches = drain(source)
    rows = np.array([row for batch in batches for row in batch]).reshape(epochs, length)
    assert (np.sort(rows) == np.arange(length)).all()
    assert total == len(batches) == source.consumed == source.total_batches
    assert source.finished_epochs and source.epoch == epochs


def test_the_order_is_fixed_by_seed_and_epoch_in_every_release():
    assert drain(numbers(6, batch_size=6, epochs=2, seed=0)) == ORDER
    assert drain(numbers(6, batch_size=6, epochs=2, seed=1)) != ORDER
    assert drain(numbers(6, shuffle=False)) == [[0, 1, 2, 3], [4, 5]]


@given(length=st.integers(1, 40), batch_size=sizes, stop=st.integers(0, 20), ahead=sizes)
def test_resume_is_exact_whatever_was_peeked(length, batch_size, stop, ahead):
    def make():
        return numbers(length, batch_size=batch_size, epochs=None)

    assert drain(resumed(make, stop, ahead), 20) == drain(make(), stop + 20)[stop:]


def test_more_epochs_go_on_as_one_longer_run():
    short, longer = numbers(10, epochs=1), numbers(10, epochs=3)
    first = drain(short)
    longer.load_state_dict(stored(short.state_dict()))
    assert longer.total_batches == 9
    assert first + drain(longer) == drain(numbers(10, epochs=3))


@given(length=st.integers(4, 40), batch_size=st.integers(1, 4), workers=st.integers(1, 4))
def test_workers_split_the_combined_batch(length, batch_size, workers):
    whole = drain(numbers(length, batch_size=batch_size * workers, epochs=2))
    whole = [batch for batch in whole if len(batch) >= workers]
    for worker in range(workers):
        source = numbers(length, batch_size=batch_size, epochs=2, shard=(worker, workers))
        assert source.total_batches == len(whole)
        assert drain(source) == [np.array_split(batch, workers)[worker].tolist() for batch in whole]


@given(length=st.integers(1, 30), batch_size=sizes, start=sizes, n=sizes, cast=st.booleans())
def test_fill_writes_what_peek_returns_up_to_another_shape(length, batch_size, start, n, cast):
    source = numbers(length, batch_size=batch_size, epochs=None)
    source.advance(start)
    batches = [batch["x"] for batch in source.peek(n)]
    buffer = np.zeros((n, len(batches[0])), np.int32 if cast else np.int64)
    alike = next((i for i, batch in enumerate(batches) if len(batch) != len(batches[0])), n)
    assert source.fill({"x": buffer}, n) == alike
    np.testing.assert_array_equal(buffer[:alike], batches[:alike])
    assert source.consumed == start


@pytest.mark.parametrize("as_batches", [False, True])
@pytest.mark.parametrize(
    ("value", "dtype", "filled"),
    [
        (0.1, np.float32, 3),
        (np.inf, np.float32, 3),
        (np.nan, np.float32, 3),
        (2.0, np.int32, 3),
        (1e300, np.float32, 1),
        (1.9, np.int32, 1),
        (np.nan, np.int32, 1),
        (2**31, np.int32, 1),
        (-1, np.uint8, 1),
        (-1, np.uint64, 1),
        (2, np.bool_, 1),
        (2**24 + 1, np.float32, 3),
        (2**24, np.float16, 1),
        (1j, np.float32, 0),
        (None, np.float32, 0),
        ("1", np.int32, 0),
    ],
)
def test_fill_stops_before_a_value_that_the_cast_would_change(value, dtype, filled, as_batches):
    column = np.array([0, 1, 1, value, 0, 0])
    data = [{"x": batch} for batch in column.reshape(3, 2)] if as_batches else {"x": column}
    assert bound(data, batch_size=2).fill({"x": np.zeros((3, 2), dtype)}, 3) == filled


@pytest.mark.parametrize("kind", ["memmap", "strided", "hdf5"])
def test_large_columns_are_never_copied_whole(kind, tmp_path):
    values = np.arange(4000, dtype=np.float32)[:, None] * np.ones(1000, np.float32)
    np.save(tmp_path / "x.npy", values)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        column = {
            "memmap": lambda: np.load(tmp_path / "x.npy", mmap_mode="r"),
            "strided": lambda: np.asfortranarray(values),
            "hdf5": lambda: file.create_dataset("x", data=values),
        }[kind]()
        buffer = np.zeros((5, 4, 1000), np.float32)
        tracemalloc.start()
        source = bound({"x": column}, shuffle=True, seed=3)
        filled, batch = source.fill({"x": buffer}, 5), source.peek(1)[0]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert filled == 5 and peak < values.nbytes / 10
    assert buffer[:, :, -1].tolist() == drain(numbers(4000), 5)
    np.testing.assert_array_equal(batch["x"], buffer[0])


def test_pandas_lists_and_tensors_are_columns():
    frame = pd.DataFrame({"x": [[1, 2], [3, 4], [5, 6]], "y": ["a", "b", "c"]}, index=[9, 8, 7])
    for data in (frame, dict(frame), {"x": tf.constant(list(frame.x)), "y": list("abc")}):
        batch = bound(data, batch_size=2).peek(2)[1]
        assert (batch["x"].tolist(), batch["y"].tolist()) == ([[5, 6]], ["c"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": np.zeros(3), "y": np.zeros(2)}, "x has 3, y has 2"),
        ({"x": []}, "is empty"),
        ({}, "is empty"),
        ([], "is empty"),
        ({"x": np.zeros(3), "y": 0.5}, "'y' .* is 0.5, not an array"),
        ({"x": "abc"}, "not an array"),
        ({"x": [[1], [1, 2]]}, "different shapes"),
        ({"x": tf.ragged.constant([[1], []])}, "RaggedTensor"),
        (np.zeros((3, 2)), r"bare array of shape \(3, 2\)"),
        ((np.zeros(3), np.zeros(3)), "not with a batch"),
        ([[1, 2], [3, 4]], "not with a batch"),
        ("train.csv", "'train.csv'"),
        (lambda epoch: [], "no arguments"),
        ({"x": [1], "yy": [1]}, "Unknown input 'yy'. Did you mean 'y'. Valid choices: x, y"),
        ({"y": [1]}, "no 'x', which the model needs"),
    ],
)
def test_mistakes_are_named(data, message):
    with pytest.raises(UsageError, match=message) as caught:
        bound(data, role="test data")
    assert "test data" in str(caught.value)


def test_a_new_batch_size_goes_on_from_the_next_example(caplog):
    before, after = numbers(10), numbers(10, batch_size=3)
    seen = drain(before, 1)
    after.load_state_dict(before.state_dict())
    assert after.total_batches == 3
    assert sorted(np.concatenate(seen + drain(after))) == list(range(10))
    assert "took 4 examples" in caplog.text


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: numbers(12, epochs=2), "had 10 examples and now has 12"),
        (lambda: numbers(10, epochs=2, seed=4), "order"),
        (lambda: bound([{"x": [1]}, {"x": [2]}], epochs=2), "came from arrays"),
    ],
)
def test_other_data_starts_the_epoch_again(make, message, caplog):
    before, after, whole = numbers(10, epochs=2), make(), drain(make())
    before.advance(4)
    after.load_state_dict(before.state_dict())
    assert drain(after) == whole[len(whole) // 2 :]
    assert message in caplog.text


def test_a_newer_format_is_refused():
    with pytest.raises(CheckpointError, match="newer"):
        numbers(3).load_state_dict(numbers(3).state_dict() | {"version": 99})


@pytest.mark.parametrize(
    "labels",
    [{"y": [0, 4, 1]}, {"digit": [0.0, 4.0, 1.0]}, {"w": [9, 9, 9], "Label": np.eye(5)[:3]}],
)
def test_facts(labels):
    facts = open_source({"pixels": np.zeros((3, 2, 7), "f4"), **labels}, batch_size=2).facts()
    assert (facts["input_shape"], facts["num_classes"]()) == ((2, 7), 5)
    assert facts["specs"]["pixels"] == tf.TensorSpec([None, 2, 7], tf.float32)


@pytest.mark.parametrize("bad", [0.5, -1, np.nan, "cat"])
def test_classes_are_not_guessed_from_other_labels(bad):
    with pytest.raises(UsageError, match=f"num_classes .* 'y' .* {bad!r}"):
        bound({"x": [1], "y": [bad]}).facts()["num_classes"]()


@pytest.mark.parametrize(
    "value",
    [
        np.zeros((3, 2)),
        [1, 2, 3],
        tf.compat.v1.SparseTensorValue([[0, 0]], [1], [3, 9]),
        tf.compat.v1.ragged.constant_value([[1], [], [2, 3]]),
        tf.ragged.constant([[1], [], [2, 3]]),
    ],
)
def test_batch_length(value):
    assert batch_length({"rate": np.float32(0.5), "x": value}) == 3
