"""Ways to train one workload. Each returns seconds a step, once it has warmed up.

All of them shuffle and batch the same arrays, watch the loss, log every 100 steps and have a
directory for checkpoints and summaries, where they offer those.
"""

import dataclasses
import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

import monitrain as mt
from benchmarks import workloads
from benchmarks.workloads import WORKLOADS, Data


@dataclasses.dataclass(frozen=True)
class Job:
    """Time steps `warm` to `warm + steps` of a workload."""

    name: str
    data: Data
    warm: int
    steps: int
    directory: Path

    @property
    def batch_size(self) -> int:
        return WORKLOADS[self.name].batch_size

    def build(self) -> mt.Model:
        return with_summary(self.name)

    def batches(self) -> Iterator[Data]:
        random, rows = np.random.default_rng(0), len(self.data["y"])
        while True:
            order = random.permutation(rows)
            for start in range(0, rows, self.batch_size):
                chosen = order[start : start + self.batch_size]
                yield {name: column[chosen] for name, column in self.data.items()}

    def dataset(self, columns: dict) -> tf.data.Dataset:
        slices = tf.data.Dataset.from_tensor_slices(columns)
        return slices.shuffle(4096, seed=0).repeat().batch(self.batch_size).prefetch(2)


def with_summary(workload: str) -> mt.Model:
    model = WORKLOADS[workload].build()
    v1.summary.scalar("batch_loss", model.loss)
    return model


def own_loop(
    job: Job, session: Callable, *, validate: bool = False, tf_data: bool = False
) -> float:
    with tf.Graph().as_default():
        if tf_data:  # The usual stock way: the graph reads the pipeline, and nothing is fed.
            columns = {name: v1.placeholder(c.dtype, c.shape) for name, c in job.data.items()}
            iterator = v1.data.make_initializable_iterator(job.dataset(columns))
            model = _reading(job, iterator.get_next())
            scaffold = v1.train.Scaffold(
                local_init_op=iterator.initializer,
                local_init_feed_dict={columns[name]: job.data[name] for name in columns},
            )
        else:
            model, scaffold = job.build(), None
        flags = {} if model.training is None else {model.training: True}
        hooks = [
            v1.train.StopAtStepHook(last_step=job.warm + job.steps),
            v1.train.NanTensorHook(model.loss),
            v1.train.LoggingTensorHook({"loss": model.loss}, every_n_iter=100),
        ]
        hooks = [mt.hooks.FeedValidatorHook(hooks)] if validate else hooks
        with session(checkpoint_dir=str(job.directory), hooks=hooks, scaffold=scaffold) as sess:
            for step, batch in enumerate(itertools.repeat({}) if tf_data else job.batches()):
                if step == job.warm:
                    began = time.perf_counter()
                if step == job.warm + job.steps - 1:  # The last step also saves.
                    return (time.perf_counter() - began) / (job.steps - 1)
                if not sess.should_stop():
                    sess.run(model.train_op, {model.inputs[k]: batch[k] for k in batch} | flags)
    raise AssertionError("unreachable")


def _reading(job: Job, batch: dict) -> mt.Model:
    """The workload's graph, with these tensors where its placeholders would be."""
    with mock.patch.object(workloads.tf, "placeholder", lambda dtype, shape, name: batch[name]):
        return job.build()


def trainer(
    job: Job, *, hooks: tuple = (), tf_data: bool = False, fast_kernels: bool = False
) -> float:
    if fast_kernels:
        mt.use_fast_kernels()
    config = mt.Config(
        run_dir=job.directory, last_step=job.warm + job.steps, batch_size=job.batch_size
    )
    stamps = _Stamps(every_steps=np.gcd(job.warm, job.steps))
    data = job.dataset(job.data) if tf_data else job.data
    mt.Trainer(job.build, config, hooks=[stamps, *hooks]).train(data)
    return (stamps.times[job.warm + job.steps] - stamps.times[job.warm]) / job.steps


class _Stamps(mt.hooks.Hook):
    def begin(self):
        self.times = {}

    def after_run(self, run_context, run_values):
        self.times[self.run.step] = time.perf_counter()


class EveryStep(v1.train.SessionRunHook):
    def before_run(self, run_context):
        return v1.train.SessionRunArgs("Mean:0")

    def after_run(self, run_context, run_values):
        self.loss = run_values.results


def command_line(job: Job) -> float:
    """A real process. The times are those that it gave its TensorBoard events."""
    archive, run = job.directory / "data.npz", job.directory / "run"
    np.savez(archive, **job.data)
    flags = {
        "model": "benchmarks.contenders:with_summary",
        "workload": job.name,
        "data": archive,
        "run_dir": run,
        "last_step": job.warm + job.steps,
        "batch_size": job.batch_size,
    }
    command = [
        sys.executable,
        "-m",
        "monitrain",
        "train",
        *(f"--{k}={v}" for k, v in flags.items()),
    ]
    subprocess.run(command, check=True, capture_output=True)
    (events,) = (run / "train").iterdir()
    times = {e.step: e.wall_time for e in v1.train.summary_iterator(str(events)) if e.summary.value}
    first = min(step for step in times if step >= job.warm)
    return (times[max(times)] - times[first]) / (max(times) - first)


def keras_fit(job: Job, **options: object) -> float:
    import keras
    from keras import layers

    convolutions = [layers.Reshape((28, 28, 1))]
    for filters in (20, 50):
        convolutions += [layers.Conv2D(filters, 5, activation="relu"), layers.MaxPool2D()]
    body = {
        "softmax": [],
        "mlp": [layers.Dense(128, "relu")],
        "cnn": [*convolutions, layers.Flatten(), layers.Dense(256, "relu")],
    }[job.name]
    model = keras.Sequential([keras.Input((784,)), *body, layers.Dense(10)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True), **options)
    per_epoch = min(job.steps, len(job.data["y"]) // job.batch_size) // 50 * 50
    x, y = (job.data[name][: per_epoch * job.batch_size] for name in "xy")
    ends = []
    stamp = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    model.fit(x, y, job.batch_size, 1 + job.steps // per_epoch, verbose=0, callbacks=[stamp])
    return (ends[-1] - ends[0]) / ((len(ends) - 1) * per_epoch)


def tensorpack(job: Job, *, queue: bool) -> float:
    v1.disable_eager_execution()
    tf.layers = None  # tensorpack 0.11 would look for these in Keras 3.
    import tensorpack as tp

    tp.utils.logger.set_logger_dir(str(job.directory), "k")
    batches = tp.DataFromGenerator(lambda: ([b["x"], b["y"]] for b in job.batches()))
    source = (tp.QueueInput if queue else tp.FeedInput)(batches)
    signature = [tf.TensorSpec([None, 784], tf.float32, "x"), tf.TensorSpec([None], tf.int32, "y")]
    callbacks = source.setup(signature)
    runner = tp.Trainer()
    runner.train_op = _reading(
        job, dict(zip("xy", source.get_input_tensors(), strict=True))
    ).train_op
    ends = []
    callbacks += [tp.CallbackFactory(trigger=lambda _: ends.append(time.perf_counter()))]
    runner.train_with_defaults(
        callbacks=callbacks, steps_per_epoch=job.steps, max_epoch=2, extra_callbacks=[]
    )
    return (ends[1] - ends[0]) / job.steps
