"""A Trainer script whose options are absl flags, beside a flag of its own.

python examples/trainer_with_flags.py --help
python examples/trainer_with_flags.py --run_dir=runs/line --epochs=20 --learning_rate=0.05
"""

import numpy as np
import tensorflow as tf
from absl import app, flags

import monitrain as mt

CONFIG = mt.flags.define(epochs=10, batch_size=32)
LEARNING_RATE = flags.DEFINE_float("learning_rate", 0.1, "The step size.")


def build(learning_rate):
    x = tf.compat.v1.placeholder(tf.float32, [None, 3], name="x")
    y = tf.compat.v1.placeholder(tf.float32, [None], name="y")
    predicted = tf.linalg.matvec(x, tf.compat.v1.get_variable("slopes", [3]))
    loss = tf.reduce_mean(tf.square(predicted - y))
    train_op = tf.compat.v1.train.GradientDescentOptimizer(learning_rate).minimize(loss)
    return mt.Model(inputs={"x": x, "y": y}, train_op=train_op, loss=loss)


def main(argv):
    x = np.random.default_rng(0).normal(size=(512, 3)).astype(np.float32)
    data = {"x": x, "y": x @ np.float32([1, -2, 3])}
    trainer = mt.Trainer(build, CONFIG.config(), params={"learning_rate": LEARNING_RATE.value})
    result = trainer.train(data)
    slopes = " ".join(f"{slope:.2f}" for slope in trainer.variables()["slopes"])
    print(f"Slopes after {result.step} steps: {slopes}")


if __name__ == "__main__":
    app.run(main)
