"""What a run costs apart from its steps. Each function takes a `Job` and whose turn it is."""

import multiprocessing
import time

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

import monitrain as mt
from benchmarks.contenders import Job

SESSIONS = {"stock": v1.train.MonitoredTrainingSession, "session": mt.MonitoredTrainingSession}


def _config(job: Job, last_step: int) -> mt.Config:
    return mt.Config(run_dir=job.directory, last_step=last_step, batch_size=job.batch_size)


def short_run(job: Job, who: str, last_step: int = 1) -> float:
    """Seconds from building the graph to the final checkpoint."""
    began = time.perf_counter()
    if who == "Trainer":
        mt.Trainer(job.build, _config(job, last_step)).train(job.data)
        return time.perf_counter() - began
    with tf.Graph().as_default():
        model, hooks = job.build(), [v1.train.StopAtStepHook(last_step=last_step)]
        flags = {} if model.training is None else {model.training: True}
        with SESSIONS[who](checkpoint_dir=str(job.directory), hooks=hooks) as sess:
            for batch in job.batches():
                if sess.should_stop():
                    break
                sess.run(model.train_op, {model.inputs[k]: batch[k] for k in batch} | flags)
    return time.perf_counter() - began


def resume(job: Job, who: str) -> float:
    """The same for one more step of a run that is past the step from which it is compiled."""
    first = multiprocessing.get_context("fork").Process(target=short_run, args=(job, who, job.warm))
    first.start()
    first.join()
    return short_run(job, who, job.warm + 1)


def inference(job: Job, who: str, task: str) -> float:
    """Seconds a batch, over all the data."""
    trainer = mt.Trainer(job.build, _config(job, 0))
    trainer.train(job.data)
    rows = range(0, job.steps * job.batch_size, job.batch_size)
    data = {name: column[: rows.stop] for name, column in job.data.items()}
    with tf.Graph().as_default():
        model = job.build()
        fetches = [model.loss, model.metrics] if task == "evaluate" else model.outputs
        sess = v1.Session()
        sess.run(v1.global_variables_initializer())

    def by_hand(data: dict) -> list:
        cuts = (
            slice(row, row + job.batch_size) for row in range(0, len(data["y"]), job.batch_size)
        )
        return [sess.run(fetches, {model.inputs[k]: data[k][cut] for k in data}) for cut in cuts]

    call = getattr(trainer, task) if who == "Trainer" else by_hand
    call(data)
    began = time.perf_counter()
    call(data)
    return (time.perf_counter() - began) / -(-len(data["y"]) // job.batch_size)


def checkpoint_stall(job: Job, who: str) -> float:
    """Seconds of training lost to each save of 400 MB, all of which every step updates."""
    with tf.Graph().as_default():
        weights = [tf.Variable(tf.random.uniform([10_000_000])) for _ in range(10)]
        step = v1.train.get_or_create_global_step()
        train_op = tf.group([w.assign_add(w * 0 + 1e-6) for w in weights], step.assign_add(1))
        span, times = 100, []
        with SESSIONS[who](checkpoint_dir=str(job.directory), save_checkpoint_steps=span) as sess:
            for _ in range(4 * span - 1):
                began = time.perf_counter()
                sess.run(train_op)
                times.append(time.perf_counter() - began)
    windows = np.reshape(times[span - 1 :], (3, span))  # Each starts with a save.
    return float(np.median(windows.sum(1)) - span * np.median(windows[:, span * 3 // 4 :]))


def memory_growth(job: Job, who: str) -> float:
    """Megabytes gained between step 100,000 and step 1,000,000."""
    sizes = []

    class Weigh(mt.hooks.Hook):
        def after_run(self, run_context, run_values):
            with open("/proc/self/statm") as statm:
                sizes.append(int(statm.read().split()[1]) * 4096 / 1e6)

    mt.Trainer(job.build, _config(job, 10**6), hooks=[Weigh(every_steps=10**5)]).train(job.data)
    return sizes[-1] - sizes[0]
