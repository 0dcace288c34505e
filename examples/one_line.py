"""A script in the old style, moved to monitrain by changing the line that opens the session."""

import numpy as np
import tensorflow.compat.v1 as tf
from absl import app, flags

import monitrain as mt
from monitrain.builtin import load_data

tf.disable_v2_behavior()

FLAGS = flags.FLAGS
flags.DEFINE_string("train_dir", "runs/one_line", "Where checkpoints go.")
flags.DEFINE_integer("steps", 500, "How many steps to train for.")


class AverageLoss:
    """A duck-typed hook."""

    def __init__(self, loss):
        self.loss, self.values = loss, []

    def begin(self):
        pass

    def after_create_session(self, session, coord):
        pass

    def before_run(self, run_context):
        return tf.train.SessionRunArgs(self.loss)

    def after_run(self, run_context, run_values):
        self.values.append(run_values.results)

    def end(self, session):
        if self.values:
            print(f"Mean loss over {len(self.values)} steps: {np.mean(self.values):.3f}")


def main(argv):
    train, test = load_data("digits")
    example = tf.train.slice_input_producer([train["x"].reshape(-1, 64), train["y"]])
    images, labels = tf.train.batch(example, batch_size=64)

    weights = tf.get_variable("weights", [64, 10])
    loss = tf.losses.sparse_softmax_cross_entropy(labels, tf.matmul(images, weights))
    tf.summary.scalar("loss", loss)
    update = tf.train.AdamOptimizer(0.02).minimize(loss, tf.train.get_or_create_global_step())
    averages = tf.train.ExponentialMovingAverage(0.9)
    with tf.control_dependencies([update]):
        train_op = averages.apply([weights])

    held_out = tf.placeholder(tf.float32, [None, 64], name="held_out")
    guesses = tf.argmax(tf.matmul(held_out, averages.average(weights)), axis=1)

    hooks = [tf.train.StopAtStepHook(last_step=FLAGS.steps), AverageLoss(loss)]
    # Was: with tf.train.MonitoredTrainingSession(...) as sess:
    with mt.MonitoredTrainingSession(checkpoint_dir=FLAGS.train_dir, hooks=hooks) as sess:
        while not sess.should_stop():
            sess.run(train_op)
        found = sess.run_without_hooks(guesses, {held_out: test["x"].reshape(-1, 64)})
    print(f"Held-out accuracy at step {sess.step}: {np.mean(found == test['y']):.3f}")


if __name__ == "__main__":
    app.run(main)
