import numpy as np
import pytest
import tensorflow as tf

from monitrain._tf import feeds

v1 = tf.compat.v1


def test_graph_tensors_have_the_exact_type_that_the_fast_path_tests(graph):
    assert type(tf.constant(1)) is feeds.SymbolicTensor
    assert type(tf.no_op()) is tf.Operation


def test_expand_fetch(graph):
    dense, sparse = tf.constant(1), tf.SparseTensor([[0]], [1.0], [2])
    assert feeds.expand_fetch(graph, dense.name) == ([dense], None)
    parts, build = feeds.expand_fetch(graph, sparse)
    assert parts == [sparse.indices, sparse.values, sparse.dense_shape]
    assert build([1, 2, 3]) == v1.SparseTensorValue(1, 2, 3)
    graph.prevent_fetching(dense.op)
    with pytest.raises(ValueError, match="not fetchable"):
        feeds.expand_fetch(graph, dense)


def test_expand_feed_and_key(graph):
    ragged = v1.ragged.placeholder(tf.int32, 1, [])
    pairs = feeds.expand_feed(ragged, v1.ragged.constant_value([[7], []]))
    assert [key for key, _ in pairs] == feeds.expand_key(ragged)
    assert [value.tolist() for _, value in pairs] == [[0, 1, 1], [7]]


def test_stock_feeds_casts_and_raises_as_a_session_does(graph):
    x = v1.placeholder(tf.int32, [1], name="x")
    (array,) = feeds.stock_feeds(graph, {"x:0": [1.9]}).values()
    assert (array.dtype, array.tolist()) == (np.int32, [1])
    with pytest.raises(ValueError, match="Cannot feed value of shape"):
        feeds.stock_feeds(graph, {x: [1, 2]})


def test_a_session_handle_gives_its_value(graph):
    x = v1.placeholder(tf.int32)
    with v1.Session() as session:
        handle = session.run(v1.get_session_handle(tf.constant(5)))
        graph.finalize()
        assert type(handle) is feeds.TensorHandle
        assert feeds.handle_value(handle) == 5
        assert feeds.stock_feeds(graph, {x: handle}) == {x: 5}
