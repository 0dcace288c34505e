"""Find the op behind a NaN.

The loss here is a Euclidean distance. It is finite for every example, but its gradient is not
when a prediction is exactly right, as it is for the one example that is all zeros.
"""

import numpy as np
import tensorflow as tf

import monitrain as mt


def build():
    x = tf.compat.v1.placeholder(tf.float32, [None, 3], name="x")
    y = tf.compat.v1.placeholder(tf.float32, [None, 2], name="y")
    weights = tf.compat.v1.get_variable("weights", [3, 2])
    distance = tf.sqrt(tf.reduce_sum(tf.square(x @ weights - y), axis=1))
    loss = tf.reduce_mean(distance)
    train_op = tf.compat.v1.train.GradientDescentOptimizer(0.1).minimize(loss)
    return mt.Model(inputs={"x": x, "y": y}, train_op=train_op, loss=loss)


def main(run_dir=None):
    x = np.random.default_rng(0).normal(size=(256, 3)).astype(np.float32)
    x[100] = 0
    data = {"x": x, "y": 2 * x[:, :2]}
    config = mt.Config(run_dir=run_dir, epochs=1, batch_size=32, seed=0, debug_numerics=True)
    try:
        mt.Trainer(build, config).train(data)
    except mt.DivergedError as error:
        print(error)


if __name__ == "__main__":
    main()
