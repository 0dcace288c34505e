"""Columns and batch values that are not plain arrays."""

import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

from monitrain.data import open_source
from monitrain.errors import UsageError
from tests.data.helpers import bound, drain

MASKED = np.ma.masked_equal([[1.0], [-999.0]], -999.0)
DENSE = np.array([[0, 2, 1], [3, 0, 0], [0, 0, 0], [4, 0, 5.0]])


@pytest.mark.parametrize(
    "data", [{"x": MASKED}, {"x": list(MASKED)}, [{"x": MASKED}], lambda: [(MASKED,)]]
)
def test_masked_values_are_refused_by_name(data):
    with pytest.raises(UsageError, match=r"'x' .*masked"):
        source = bound(data)
        assert source.fill({"x": np.zeros((1, 2, 1))}, 1) == 0
        source.peek(1)


def test_a_mask_that_hides_nothing_is_fine():
    assert drain(bound({"x": MASKED[:1]})) == drain(bound([{"x": MASKED[:1]}])) == [[[1.0]]]


@pytest.mark.parametrize("kind", ["csr_matrix", "coo_matrix", "csc_array", "lil_array"])
@pytest.mark.parametrize("in_batches", [False, True])
def test_scipy_matrices_feed_dense_and_sparse_inputs(kind, in_batches, graph):
    matrix = getattr(scipy.sparse, kind)(DENSE)
    inputs = {
        "x": tf.compat.v1.placeholder(tf.float64, [None, 3]),
        "s": tf.compat.v1.sparse_placeholder(tf.float64, [None, 3]),
    }
    data = {"x": matrix, "s": matrix}
    source = open_source([data] if in_batches else data, batch_size=4)
    assert source.facts()["input_shape"] == (3,)
    source.bind(inputs, required=inputs)
    feeds = {inputs[name]: value for name, value in source.peek(1)[0].items()}
    with tf.compat.v1.Session() as session:
        for value in session.run([inputs["x"], tf.sparse.to_dense(inputs["s"])], feeds):
            np.testing.assert_array_equal(value, DENSE)


def test_a_sparse_column_is_shuffled_with_the_others_and_fills_blocks():
    source = bound({"x": scipy.sparse.csr_matrix(DENSE), "y": DENSE}, batch_size=2, shuffle=True)
    buffers = {name: np.zeros((2, 2, 3), np.float32) for name in "xy"}
    assert source.fill(buffers, 2) == 2
    np.testing.assert_array_equal(buffers["x"], buffers["y"])
    np.testing.assert_array_equal(buffers["x"][0], source.peek(1)[0]["x"])


@pytest.mark.parametrize("rows", [2, 3])
@pytest.mark.parametrize("form", ["arrays", "list", "dataset", "positions"])
def test_nested_values_go_to_nested_inputs(form, rows):
    a, c, h = (np.full((rows, 2), value) for value in range(3))
    nested = {"f": {"a": a}, "state": [c, h]}
    data = {
        "arrays": nested,
        "list": [nested],
        "dataset": tf.data.Dataset.from_tensors(nested | {"state": (c, h)}),
        "positions": [((a, (c, h)),)],
    }[form]
    source = open_source(data, batch_size=4)
    source.facts()
    source.bind(["f/a", "state/0", "state/1"], required=[])
    np.testing.assert_equal(source.peek(1), [{"f/a": a, "state/0": c, "state/1": h}])


def test_a_list_of_rows_stays_one_column():
    assert drain(bound({"x": list(DENSE)})) == [DENSE.tolist()]
    with pytest.raises(UsageError, match="x has 2, y has 4"):
        bound({"x": [DENSE, DENSE], "y": DENSE})


def test_samples_have_the_size_of_the_first_batch_and_of_the_last():
    source = bound({"x": scipy.sparse.csr_matrix(DENSE)}, batch_size=3)
    assert [batch["x"].shape for batch in source.samples()] == [(3, 3), (1, 3)]
