import signal
import time

import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from tests.cluster.models import (
    HAS_KERAS_3,
    Trace,
    assert_alike,
    keras_classifier,
    sentences,
    text_model,
    traced,
)
from tests.cluster.stage import Cluster, Process, on_stage, task_name, until
from tests.support import Acts, blobs, classifier, config, raises, saved_steps
from tests.trainer.test_accumulation import WORDS, tagger

v1 = tf.compat.v1


class Weights(mt.hooks.Hook):
    """Keeps this worker's own variables."""

    def end(self, session):
        self.values = session.run({v.op.name: v for v in session.graph.get_collection("variables")})


def trained(build, data, run_dir, params=None, hooks=(), **options):
    weights, options = Weights(), config(run_dir, **{"epochs": 2, "log_every_steps": 2, **options})
    result = mt.Trainer(build, options, params=params, hooks=[*hooks, weights]).train(data, data)
    return result, weights.values


@on_stage
def test_two_workers_give_the_weights_of_one_process(directory):
    def script(name, size, devices):
        def run(number, build, data, params=None, **options):
            run_dir = directory / f"{name}{number}"
            return trained(build, data, run_dir, params, batch_size=size, **options)

        run(0, classifier, blobs(53), last_step=3)  # To be resumed. The last batch is 3 + 2.
        return [
            run(0, classifier, blobs(53)),
            run(1, text_model, sentences(), {"resource": False}),
            run(2, text_model, sentences(), {"tape": True}, devices=devices),
            run(5, tagger, WORDS, {"reduction": "masked"}),
            *(
                run(3 + normalise, keras_classifier, blobs(53), {"normalise": normalise})
                for normalise in ((False, True) if HAS_KERAS_3 else ())
            ),
        ]

    alone = Process(directory, "alone", lambda: script("alone", 16, 1))
    chief, worker = Cluster(directory, worker=2).run(lambda: script("together", 8, 2)).values()
    for one, two in list(zip(alone.result(), chief, strict=True))[:5]:  # Not batch norm.
        assert_alike(one, two)
    for first, second in zip(chief, worker, strict=True):
        assert first[0] == second[0]
        np.testing.assert_equal(first[1], second[1])


@on_stage
def test_all_stop_at_one_step_and_resume_from_it(directory):
    def script(*hooks, last_step=10**6):
        options = {"epochs": None, "last_step": last_step, "eval_every_steps": 5, "seed": None}
        hooks = [Trace(directory), *hooks]
        return trained(classifier, blobs(), directory / "run", {"dropout": 0.2}, hooks, **options)

    def last_steps():
        return {traced(directory, name)[-1] for name in cluster.names}

    cluster = Cluster(directory, chief=1, worker=2)
    tasks = cluster.start_all(script)
    until(lambda: len(traced(directory, "worker1")) > 5)
    tasks["worker1"].signal(signal.SIGTERM)
    assert {task.exit_code() for task in tasks.values()} == {-signal.SIGTERM}
    (step,) = last_steps()
    assert saved_steps(directory / "run")[-1] == step

    def twice():
        asks = Acts(step + 3, lambda: task_name() == "worker0" and asks.run.request_stop("bored"))
        patient = [mt.hooks.EarlyStoppingHook(patience=2, min_delta=9), mt.hooks.KeepBestHook()]
        return script(asks)[0], script(*patient)[0]

    for bored, early in cluster.run(twice).values():
        assert (bored.step, bored.stop_reason) == (step + 3, "bored")
        assert (early.stop_reason, {early.step}) == ("early_stopping", last_steps())
    assert traced(directory, "worker1") == list(range(1, early.step + 1))


@on_stage
def test_a_dead_worker_is_named(directory):
    def script():
        trained(classifier, blobs(), directory / "run", None, [Trace(directory)], epochs=10**6)

    cluster = Cluster(directory, worker=3)
    tasks = cluster.start_all(script)
    until(lambda: traced(directory, "worker2"))
    dying = tasks.pop("worker2")
    dying.signal(signal.SIGSTOP)  # So that it dies in the middle of the chief's call to it.
    time.sleep(1)
    dying.kill()
    killed = time.monotonic()
    for task in tasks.values():
        assert task.exit_code() == 1
        assert f"worker 2 at {cluster.jobs['worker'][2]} has exited" in task.log.splitlines()[-1]
    assert time.monotonic() - killed < 25


def noisy_descent():
    x, w = v1.placeholder(tf.float32, [None, 4]), v1.get_variable("w", [4])
    (gradient,) = tf.gradients(tf.reduce_mean(x * w), w)
    return mt.Model(inputs={"x": x}, train_op=w.assign_sub(gradient + tf.random.normal([4])))


def fed_rate():
    rate = v1.placeholder(tf.float32, ())
    model = classifier(rate)
    hook = mt.hooks.LearningRateHook(rate, lambda step: 0.01 * (1 + int(task_name()[-1])))
    return mt.Model(inputs=model.inputs, train_op=model.train_op, loss=model.loss, hooks=[hook])


@on_stage
def test_workers_that_would_disagree_are_stopped(directory):
    def complaint(build=classifier, data=None, run_dir="run", **options):
        with pytest.raises(mt.MonitrainError) as caught:
            trained(build, data or blobs(), directory / run_dir, **options)
        return str(caught.value)

    def own():
        return int(task_name()[-1])

    def failing():
        hook = Acts(2, raises(mt.UsageError("Out of luck.")) if own() else int)
        return complaint(run_dir="failing", hooks=[hook])

    cases = {
        "the update of w uses the batch or random": lambda: complaint(
            noisy_descent, {"x": blobs()["x"]}, "noisy"
        ),
        "the workers' values of net/w1, net/w2 differ": lambda: complaint(fed_rate, run_dir="fed"),
        "lacks the checkpoint of step 0": lambda: complaint(run_dir=f"unshared{own()}"),
        "batch_size is 9 here, but 8 on worker 0": lambda: complaint(batch_size=8 + own()),
        "Out of luck.": failing,
    }
    started = {text: Cluster(directory, worker=2).start_all(case) for text, case in cases.items()}
    for text, tasks in started.items():
        assert all(text in task.result() for task in tasks.values()), text
