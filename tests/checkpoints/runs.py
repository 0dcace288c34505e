"""A tiny run whose weights always equal its step, so that a mixed-up checkpoint shows."""

import contextlib
import pathlib

import numpy as np
import tensorflow as tf

from monitrain.checkpoints import Checkpointer, list_checkpoints

v1 = tf.compat.v1
LARGE = 4_200_000  # Enough float32s to be written in the background.


class Run:
    def __init__(self, session, weights, step, checkpointer):
        self.session, self.weights, self.step = session, weights, step
        self.checkpointer = checkpointer
        self._initial = (weights.initial_value, step.initial_value)  # Unreadable in other threads.

    def set(self, step, value=None):
        weights = np.full(self.weights.shape, step if value is None else value, np.float32)
        feeds = dict(zip(self._initial, (weights, step), strict=True))
        self.session.run([self.weights.initializer, self.step.initializer], feeds)

    def save(self, *steps, value=None, pin=()):
        for step in steps:
            self.set(step, value)
            state = {"value": step if value is None else value, "blob": b"bytes"}
            self.checkpointer.save(self.session, step, state, pin=pin)
            self.checkpointer.wait()

    def restore(self):
        return self.checkpointer.restore(self.session)

    @property
    def value(self):
        (value,) = np.unique(self.session.run(self.weights))
        return value


@contextlib.contextmanager
def running(directory=None, *, size=3, resource=True, saver=None, also=None, **options):
    """A run with an open Checkpointer, if it has a directory. `saver` and `also` build things."""
    with tf.Graph().as_default():
        weights = v1.Variable(tf.zeros([size]), name="w", use_resource=resource)
        step = v1.train.get_or_create_global_step()
        if also:
            also()
        checkpointer = directory and Checkpointer(directory, saver and saver(), **options)
        with v1.Session() as session, contextlib.ExitStack() as stack:
            session.run(v1.global_variables_initializer())
            if checkpointer:
                checkpointer.open()
                stack.callback(checkpointer.close)
            yield Run(session, weights, step, checkpointer)


def saved(directory, *steps, **options):
    with running(directory, **options) as run:
        run.save(*steps)


def stock_saved(directory, values, basename="model.ckpt", **options):
    with running() as run:
        saver = v1.train.Saver(**options)
        for step, value in values.items():
            run.set(step, value)
            saver.save(run.session, f"{directory}/{basename}", step)


def steps(directory):
    return [checkpoint.step for checkpoint in list_checkpoints(directory)]


def contents(directory):
    paths = (path for path in pathlib.Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def flip(path, place=0):
    content = bytearray(path.read_bytes())
    content[place] ^= 0x10
    path.write_bytes(content)
