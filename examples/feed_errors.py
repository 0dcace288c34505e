"""Four mistakes that stock reports late and without names, each caught before the step runs."""

import tempfile

import tensorflow as tf

import monitrain as mt

v1 = tf.compat.v1


class Fetches(v1.train.SessionRunHook):
    def __init__(self, tensor):
        self.tensor = tensor

    def before_run(self, run_context):
        return v1.train.SessionRunArgs(self.tensor)


def show(title, fetches, feed_dict=None, **session):
    with mt.MonitoredTrainingSession(**session) as sess:
        try:
            sess.run(fetches, feed_dict)
        except mt.FeedError as error:
            print(f"# {title}\n{type(error).__name__}: {error}\n")


def main():
    with tf.Graph().as_default(), tempfile.TemporaryDirectory() as directory:
        step = v1.train.get_or_create_global_step()
        x = v1.placeholder(tf.float32, [None, 4], name="x")
        rate = v1.placeholder(tf.float32, [], name="rate")
        size = tf.norm(x, name="size")
        v1.summary.scalar("input_size", size)
        feeds_rate = mt.hooks.FeedHook({rate: 0.1})

        hooks = [Fetches(size), Fetches(tf.square(rate))]
        show("Two hooks each need a placeholder", step, hooks=hooks)
        show("The caller feeds what a hook feeds", rate * 2, {rate: 0.2}, hooks=[feeds_rate])
        hooks = [feeds_rate, mt.hooks.FeedHook({"rate:0": 0.2})]
        show("Two hooks feed one tensor", step, hooks=hooks)
        show("A summary needs what the caller does not", step, checkpoint_dir=directory)


if __name__ == "__main__":
    main()
