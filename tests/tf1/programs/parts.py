import numpy as np
import tensorflow as tf

RANDOM = np.random.RandomState(0)
X = RANDOM.randn(12, 4).astype(np.float32)
Y = RANDOM.randint(0, 3, 12).astype(np.int)
SEQUENCES = RANDOM.randn(12, 5, 4).astype(np.float32)


def seeded():
    return tf.variable_scope("net", initializer=tf.glorot_uniform_initializer(seed=1))


def network(x, training=True):
    with seeded():
        hidden = tf.layers.dense(x, 6, tf.nn.relu, use_bias=False)
        hidden = tf.layers.batch_normalization(hidden, training=training)
        return tf.layers.dense(tf.nn.dropout(hidden, 0.8 if training else 1, seed=2), 3)


def minimize(logits, labels=Y, optimizer=None):
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        optimizer = optimizer or tf.train.AdamOptimizer(0.05)
        return loss, optimizer.minimize(loss, tf.train.get_or_create_global_step())


def variables():
    return [[v.op.name, v.op.type, v.shape.as_list()] for v in tf.global_variables()]


def steps(session, loss, train_op, feeds=None):
    return [session.run([loss, train_op], feeds)[0] for _ in range(3)]
