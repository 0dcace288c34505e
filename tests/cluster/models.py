"""A model whose one variable counts how often each example was trained on, and hooks to watch it."""

import time

import numpy as np
import tensorflow as tf

import monitrain as mt
from tests.cluster.stage import task_name

v1 = tf.compat.v1


def tally(size=600):
    row = v1.placeholder(tf.int32, [None], name="row")
    seen = v1.get_variable("seen", initializer=tf.zeros([size]))
    steps = v1.get_variable("steps", initializer=0.0)
    updates = [seen.assign_add(tf.reduce_sum(tf.one_hot(row, size), 0)), steps.assign_add(1.0)]
    with tf.control_dependencies(updates):
        train_op = tf.group(v1.train.get_global_step().assign_add(1))
    return mt.Model(inputs={"row": row}, train_op=train_op, loss=tf.reduce_sum(seen))


def rows(size=600):
    return {"row": np.arange(size, dtype=np.int32)}


class Trace(mt.hooks.Hook):
    """Appends each step to a file named after the task, and takes its time."""

    def __init__(self, directory, pause=0.0):
        self.path, self.pause = directory / f"{task_name()}.steps", pause

    def after_run(self, run_context, run_values):
        with self.path.open("a") as file:
            print(self.run.step, file=file)
        time.sleep(self.pause)


def traced(directory, name):
    path = directory / f"{name}.steps"
    return list(map(int, path.read_text().split())) if path.exists() else []
