import gc
import weakref

import tensorflow as tf

from monitrain._tf.gradients import owning_custom_gradients


def test_a_custom_gradient_works_and_does_not_keep_its_graph_alive():
    def build():
        with tf.Graph().as_default() as graph:
            with owning_custom_gradients(graph):
                x, scale = tf.constant(1.0), tf.constant(3.0)
                y = tf.custom_gradient(lambda x: (x + 0, lambda upstream: upstream * scale))(x)
            with tf.compat.v1.Session() as session:
                assert session.run(tf.gradients(y, x)) == [3]
        return weakref.ref(graph)

    graph = build()
    gc.collect()
    assert graph() is None
