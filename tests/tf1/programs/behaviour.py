"""Small facts on which TensorFlow 1.15 and the libraries of its day differ from today's."""

import collections
import gzip
import os
import pickle
import random
import struct

import numpy as np
import tensorflow as tf
from parts import X
from tensorflow.examples.tutorials.mnist import input_data
from tensorflow.python.util import nest


def graph_mode(directory):
    x = tf.placeholder(tf.float32, [None, 3])
    variable = tf.Variable(1.0)
    tf.cond(variable > 0, lambda: x, lambda: -x)
    tf.while_loop(lambda i: i < 3, lambda i: i + 1, [0])
    tf.map_fn(tf.square, x)
    types = {op.type for op in tf.get_default_graph().get_operations()}
    iterator = tf.data.Dataset.range(3).batch(2).make_initializable_iterator()
    return [
        tf.__version__,
        tf.executing_eagerly(),
        [x.shape[0].value, x.get_shape()[1].value, str(x.shape), str(x.shape[0])],
        [x == x + 0, variable in {variable}, isinstance(variable, tf.Variable)],
        [variable.dtype.name, isinstance(x, tf.Tensor)],
        sorted(types & {"Switch", "Enter", "If", "While", "StatelessIf", "TensorArrayV3"}),
        str(iterator.output_shapes),
        nest.is_sequence([x]),
        tf.get_variable("halved", [6 / 2]).shape.as_list(),
        [np.sum([x, x]).shape.as_list(), np.prod([tf.shape(x)[0], 2]).dtype.name],
        tf.compat.v1.placeholder is tf.placeholder,
    ]


def seeds(directory):
    """Ops with seeds of their own. Without one, TensorFlow now derives another than it did."""
    tf.set_random_seed(7)
    draws = [
        tf.random_normal([2], seed=1),
        tf.truncated_normal([2], seed=1),
        tf.get_variable("w", [2], initializer=tf.variance_scaling_initializer(seed=1)),
        tf.get_variable("u", [2, 2], initializer=tf.orthogonal_initializer(seed=1)),
        tf.layers.dropout(tf.ones(8), training=True, seed=1),
        tf.multinomial(X[:1], 5, seed=1),
        tf.random_shuffle(tf.range(6), seed=1),
        tf.data.Dataset.range(6).shuffle(6, seed=1).batch(6).make_one_shot_iterator().get_next(),
    ]
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        return session.run(draws)


def old_libraries(directory):
    ragged = [[1, 2], [3]]
    np.savez(directory + "/a.npz", rows=ragged)
    pairs = np.array([(X[0], 1), (X[1], 2)])
    return [
        [str(np.zeros(1, kind).dtype) for kind in (np.float, np.int, np.bool, np.object, np.long)],
        [np.asscalar(np.ones(1)), np.product([2, 3]), np.Inf > 1, np.math.factorial(3)],
        [np.array(ragged), np.asarray(ragged).shape, pairs.shape, np.array([1], copy=False)],
        np.load(directory + "/a.npz", allow_pickle=True)["rows"],
        np.fromstring(np.arange(3).tostring(), np.int64),
        np.vstack(row for row in X[:2]).shape,
        [np.shape(ragged), np.append(ragged, 4), np.concatenate([ragged, ragged]).shape],
        [len(np.random.permutation(ragged)), pickle.loads(pickle.dumps(np.sum))([1, 2])],
        np.lib.pad([1], 1, "constant"),
        [isinstance({}, collections.Mapping), random.sample({4}, 1)],
    ]


def mnist(directory):
    for part, count in (("train", 9), ("t10k", 2)):
        with gzip.open(os.path.join(directory, part + "-images-idx3-ubyte.gz"), "wb") as file:
            file.write(struct.pack(">4I", 2051, count, 2, 1) + bytes(range(2 * count)))
        with gzip.open(os.path.join(directory, part + "-labels-idx1-ubyte.gz"), "wb") as file:
            file.write(struct.pack(">2I", 2049, count) + bytes(range(count)))
    data = input_data.read_data_sets(directory, validation_size=2, seed=3)
    batches = [data.train.next_batch(3) for _ in range(5)]
    other = input_data.read_data_sets(directory, False, True, tf.uint8, False, 0).test
    return [
        batches,
        [data.train.epochs_completed, data.validation.num_examples, str(data.test.images.dtype)],
        [other.images, other.labels, str(other.labels.dtype)],
    ]


PROGRAMS = [graph_mode, seeds, old_libraries, mnist]
