import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import monitrain as mt
from monitrain.compiler.passes.forms.histograms import LIMITS
from tests.compiler.passes.comparing import TRACE

NOISE = np.random.default_rng(0).standard_normal(40_000, np.float32)
EDGES = np.float32(LIMITS[1:-1])


def assert_same(summary, feed):
    metadata = tf.RunMetadata()
    with mt.Session() as ours, tf.Session() as stock:
        found = ours.run(summary, feed, TRACE, metadata), stock.run(summary, feed)
    assert "Bincount" in str(metadata)
    value, wanted = (tf.Summary.FromString(text) for text in found)
    for name in ("sum", "sum_squares"):
        sums = [getattr(each.value[0].histo, name) for each in (value, wanted)]
        assert sums[0] == pytest.approx(
            sums[1], rel=1e-9, abs=1e-9 * np.abs(wanted.value[0].histo.max)
        )
        for each in (value, wanted):
            each.value[0].histo.ClearField(name)
    assert value == wanted


@pytest.mark.parametrize(
    "values",
    [
        NOISE,
        np.abs(NOISE) + 1,
        [0, -0.0, 1e-42, -1e-42, 1e-20, -1e-20, 3e38, -3e38],
        [EDGES, np.nextafter(EDGES, np.inf), np.nextafter(EDGES, -np.inf)],
    ],
    ids=["noise", "positive", "extremes", "both sides of every limit"],
)
def test_the_summary_is_the_kernels(graph, values):
    x = tf.placeholder(tf.float32, [None, 2])
    assert_same(tf.summary.histogram("x", x), {x: np.resize(np.float32(values), [20_000, 2])})


@pytest.mark.parametrize("rows", [[5, 7, 5, -1], range(400), []])
def test_an_embeddings_gradient(graph, rows):
    ids = tf.placeholder(tf.int64, [None])
    slices = tf.IndexedSlices(
        tf.gather(np.abs(NOISE).reshape(400, 100), tf.abs(ids)), ids, tf.constant([400, 100])
    )
    assert_same(tf.summary.histogram("gradient", slices), {ids: np.int64(rows)})


@pytest.mark.parametrize(("bad", "word"), [(np.nan, "Nan"), (-np.inf, "Infinity")])
def test_a_value_that_is_not_finite_is_refused(graph, bad, word):
    x = tf.placeholder(tf.float32, [None])
    summary = tf.summary.histogram("x", x)
    refusal = pytest.raises(tf.errors.InvalidArgumentError, match=f"{word} in .*istogram for: x")
    with mt.Session(check_feeds="off") as session, refusal:
        session.run(summary, {x: np.append(NOISE, np.float32(bad))})
