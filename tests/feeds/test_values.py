"""Which values a tensor takes, and that they arrive as they would in stock."""

import decimal
import re

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from monitrain.feeds import CALLER, FeedChecker, FeedValueError, Request
from tests.feeds.cases import ph
from tests.feeds.support import run

v1 = tf.compat.v1
BFLOAT16 = tf.bfloat16.as_numpy_dtype

GOOD = [
    (tf.float32, 0.1),
    (tf.float32, float("inf")),
    (tf.float32, np.array([0.1, 1e-60, np.nan, -np.inf])),
    (tf.float32, np.array([2**40 + 1])),
    (tf.float32, [True, False]),
    (tf.float32, ["1.5", "2"]),
    (tf.float32, np.array([1, 2.5, decimal.Decimal("0.1")], object)),
    (tf.float32, np.array([1 + 0j])),
    (tf.float32, np.array([1.5], BFLOAT16)),
    (tf.float32, np.array([1.5], ">f4")),
    (tf.float32, np.ones((4, 4), np.float32)[::2].T),
    (tf.float32, pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5], "c": [True, False]})),
    (tf.float32, [tf.constant(1.0), tf.constant(2.0)]),
    (tf.float32, []),
    (tf.float16, [0.1, 65000.0, np.inf]),
    (tf.bfloat16, [0.1, 1e30]),
    (tf.complex64, [1, 2j]),
    (tf.int32, [1.0, -2.0]),
    (tf.int32, pd.Series([1, 2])),
    (tf.int32, pd.Series([1, 2], dtype="Int64")),
    (tf.int32, range(3)),
    (tf.int32, ["7"]),
    (tf.int32, True),
    (tf.int32, []),
    (tf.int64, np.array([2**63 - 1], np.uint64)),
    (tf.int64, np.array([2**62 + 1], object)),
    (tf.int64, np.array(["2020-01-01"], "datetime64[ns]")),
    (tf.uint8, np.array([0, 255])),
    (tf.bool, [0, 1]),
    (tf.bool, np.float32(1)),
    (tf.string, "café"),
    (tf.string, [b"a\0", "b"]),
    (tf.string, np.array(["a", "bc"])),
    (tf.string, np.array([b"a"])),
    (tf.string, pd.Series(["a", "b"])),
    (tf.string, []),
    (tf.qint8, [1, -2]),
]

BAD = [
    (tf.int32, [1.0, 2.5], "2.5 at [1] would become 2"),
    (tf.int32, [[0.0], [np.nan]], "nan at [1, 0] would become"),
    (tf.int32, np.array([2**31]), "2147483648 at [0] would become -2147483648"),
    (tf.int32, np.array([1.5], object), "1.5 at [0] would become 1"),
    (tf.int32, None, "None is not a number"),
    (tf.int32, 2**31, "2147483648 would become"),
    (tf.int64, 2**70, "does not convert to int64"),
    (tf.int64, np.array([2**63], np.uint64), "would become -9223372036854775808"),
    (tf.uint8, [-1], "-1 at [0] would become 255"),
    (tf.float32, 1e300, "1e+300 would become inf"),
    (tf.float32, np.array([np.inf, -1e39]), "-1e+39 at [1] would become -inf"),
    (tf.float16, [70000], "70000 at [0] would become inf"),
    (tf.bfloat16, [1e300], "would become inf"),
    (tf.float32, [1j], "would lose its imaginary part"),
    (tf.float32, "abc", "does not convert to float32"),
    (tf.float32, {"a": 1}, "does not convert to float32"),
    (tf.float32, pd.Series([1.0, None], dtype=object), "None at [1] is not a number"),
    (tf.bool, 0.5, "0.5 would become True"),
    (tf.bool, 2, "2 would become True"),
    (tf.bool, "0", "'0' would become True"),
    (tf.bool, [b"1", b"0"], "b'0' at [1] would become True"),
    (tf.string, ["a", 3], "3 at [1] is not str or bytes"),
]


@pytest.fixture(scope="module")
def echo():
    """A session, and a placeholder with its copy for each dtype."""
    with tf.Graph().as_default() as graph:
        inputs = {dtype: v1.placeholder(dtype) for dtype, *_ in GOOD}
        pairs = {dtype: (x, tf.identity(x)) for dtype, x in inputs.items()}
    session = v1.Session(graph=graph)
    yield session, pairs
    session.close()


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize(("dtype", "value"), GOOD)
def test_a_good_value_arrives_as_in_stock(echo, dtype, value):
    session, pairs = echo
    x, out = pairs[dtype]
    checker, requests = FeedChecker(session.graph), [Request(CALLER, out, {x: value})]
    (array,) = checker.prepare(requests, 0).values
    assert type(array) is np.ndarray and array.dtype == dtype.as_numpy_dtype
    np.testing.assert_array_equal(run(session, checker, requests)[0], session.run(out, {x: value}))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dtype", "value", "reason"), BAD)
def test_a_bad_value_is_refused_as_whatever_stock_raises(echo, dtype, value, reason):
    session, pairs = echo
    x, out = pairs[dtype]
    with pytest.raises(FeedValueError, match=re.escape(reason)) as caught:
        FeedChecker(session.graph).prepare([Request(CALLER, out, {x: value})], 0)
    assert caught.value.names == (x.name,)
    try:
        session.run(out, {x: value})
    except (TypeError, OverflowError) as stock:
        assert isinstance(caught.value, type(stock))
    except (ValueError, tf.errors.InternalError):
        pass


@settings(max_examples=300)
@given(
    hnp.arrays(hnp.integer_dtypes() | hnp.unsigned_integer_dtypes() | hnp.floating_dtypes(), 2),
    st.sampled_from([tf.bool, tf.uint8, tf.int32, tf.int64]),
)
def test_a_cast_to_whole_numbers_is_refused_exactly_when_it_changes_one(echo, value, dtype):
    session, pairs = echo
    with np.errstate(all="ignore"):
        exact = value.astype(dtype.as_numpy_dtype).tolist() == value.tolist()
    error = FeedChecker(session.graph).problems([Request(CALLER, [], {pairs[dtype][0]: value})])
    assert (error is None) == exact


def test_an_array_of_the_right_dtype_is_not_copied(graph, tmp_path):
    x = ph("x", [None])
    mapped = np.memmap(tmp_path / "data", np.float32, "w+", shape=3)
    for value in (np.zeros(3, np.float32), mapped):
        (array,) = FeedChecker(graph).prepare([Request(CALLER, x, {x: value})], 0).values
        assert np.shares_memory(array, value)


def test_an_eager_tensor_is_taken_by_value():
    eager = tf.constant([1, 2])
    with tf.Graph().as_default() as graph:
        x = ph("x", [2])
        (array,) = FeedChecker(graph).prepare([Request(CALLER, x, {x: eager})], 0).values
        assert array.tolist() == [1.0, 2.0]


def test_a_session_handle_is_taken_in_a_finalized_graph(graph):
    x = ph("x", [2])
    doubled, stored = x * 2, v1.get_session_handle(tf.constant([1.0, 2.0]))
    graph.finalize()
    with v1.Session() as session:
        requests = [Request(CALLER, doubled, {x: session.run(stored)})]
        assert run(session, FeedChecker(graph), requests)[0].tolist() == [2.0, 4.0]


@pytest.mark.parametrize(
    ("shape", "given_shape", "hint"),
    [
        ([None, 3], [3], "add the batch axis"),
        ([None, 1], [5], "Add the last axis"),
        ([None], [5, 1], "Drop the last axis"),
        ([None, 3], [5, 4], r"has shape \[5, 4\]\.$"),
    ],
)
def test_a_wrong_shape_is_refused_after_a_right_one(graph, shape, given_shape, hint):
    x, checker = ph("x", shape), FeedChecker(graph)
    checker.prepare([Request(CALLER, x, {x: np.zeros([n or 2 for n in shape], np.float32)})], 0)
    with pytest.raises(FeedValueError, match=hint):
        checker.prepare([Request(CALLER, x, {x: np.zeros(given_shape, np.float32)})], 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_a_masked_array_is_refused_only_if_something_is_masked(graph, dtype):
    x, checker = ph("x", None), FeedChecker(graph)
    whole, holed = (np.ma.masked_equal(np.array([1, n], dtype), -999) for n in (2, -999))
    assert checker.prepare([Request(CALLER, x, {x: whole})], 0).values[0].tolist() == [1, 2]
    for value in (holed, [whole, holed], [[whole], [holed]], holed[1]):
        with pytest.raises(FeedValueError, match="masked array"):
            checker.prepare([Request(CALLER, x, {x: value})], 0)
