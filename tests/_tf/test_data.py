import numpy as np
import tensorflow as tf

from monitrain._tf import data


def test_eagerly_leaves_a_graph_for_a_moment(graph):
    with data.eagerly():
        assert tf.add(1, 2).numpy() == 3
    assert not tf.executing_eagerly() and not graph.get_operations()


def test_view_shares_memory_and_protects_it():
    tensor = tf.range(100.0)
    assert np.shares_memory(data.view(tensor), data.view(tensor))
    assert not data.view(tensor).flags.writeable
    assert data.view(tf.constant(b"a\0")).item() == b"a\0"


def test_an_iterator_op_takes_the_structure_and_its_result_decodes():
    dataset = tf.data.Dataset.from_tensors({"x": tf.ragged.constant([[1], []])})
    structure = data.flat_structure(dataset)
    tensors = tf.raw_ops.DatasetToSingleElement(
        dataset=tf.data.experimental.to_variant(dataset), **structure
    )
    assert data.decode(dataset.element_spec, tensors)["x"].to_list() == [[1], []]


def test_shuffles_are_found_with_what_follows_them():
    for kind in (tf.data.Dataset, tf.compat.v1.data.Dataset):
        numbers = kind.range(3)
        fixed = numbers.shuffle(3, reshuffle_each_iteration=False)
        dataset = fixed.shuffle(3).cache().shuffle(3).repeat(4).shuffle(3, seed=7).batch(2)
        found = list(data.shuffles(dataset))
        assert [shuffle.reshuffles for shuffle in found] == [True, True, False, False]
        assert [list(map(int, shuffle.repeats)) for shuffle in found] == [[], [4], [4], [4]]
        assert 7 in map(int, found[0].seeds)


def test_function_ops_cover_every_stage():
    for kind in (tf.data.Dataset, tf.compat.v1.data.Dataset):
        dataset = kind.range(3).map(lambda n: n * n).filter(lambda n: n > 0).batch(2)
        assert {"Mul", "Greater"} <= {op.type for op in data.function_ops(dataset)}
