import signal
import time

import numpy as np
import tensorflow as tf

import monitrain as mt
from tests.cluster.models import (
    HAS_KERAS_3,
    Placement,
    Trace,
    keras_classifier,
    rows,
    tally,
    traced,
)
from tests.cluster.stage import Cluster, Process, on_stage, task_name, until
from tests.support import Sees, blobs, classifier, config, curve_steps, saved_steps

v1 = tf.compat.v1


@on_stage
def test_a_job_trains_ends_on_its_last_step_and_every_process_exits(directory):
    run_dir = directory / "run"

    def script():
        placement = Placement()
        options = config(run_dir, last_step=150, save_every_steps=50, seed=None)
        hooks = [Trace(directory, 0.01), placement]
        trainer = mt.Trainer(classifier, options, params={"dropout": 0.1}, hooks=hooks)
        result = trainer.train(blobs(400), blobs(100, 1))
        trainer.export(directory / task_name())
        return result, getattr(placement, "devices", {}), trainer.evaluate(blobs(100, 1))

    cluster = Cluster(directory, worker=3, ps=2)
    tasks = cluster.start_all(script) | {"evaluator0": cluster.start("evaluator0", script)}
    found = {name: task.result() for name, task in tasks.items()}
    chief = found["worker0"][0]
    assert (chief.step, chief.stop_reason) == (150, "last_step")
    assert chief.metrics["accuracy"] > 0.6
    for name, (result, _, metrics) in found.items():
        assert (result.step, result.metrics, metrics) == (150, chief.metrics, chief.metrics)
        assert ("no authentication" in tasks[name].log) == (name != "evaluator0")
        assert (directory / name).exists() == (name == "worker0")
    steps = [traced(directory, f"worker{index}") for index in range(3)]
    assert sum(map(len, steps)) == 150 and min(map(len, steps)) > 5
    for index in range(3):
        ops = found[f"worker{index}"][1].values()
        holders = {device.split("/device")[0] for op, device in ops if op == "ResourceApplyAdam"}
        assert holders == {f"/job:ps/replica:0/task:{task}" for task in (0, 1)}
        assert all(f"worker/replica:0/task:{index}" in d for op, d in ops if "MatMul" in op)
    assert len(list((run_dir / "train").iterdir())) == 1
    assert curve_steps(run_dir / "evaluator", "accuracy")[-1] == 150

    again = cluster.run(
        lambda: mt.Trainer(classifier, config(run_dir, last_step=150, seed=None)).train(blobs(400))
    )
    assert {result.step for result in again.values()} == {150} == {saved_steps(run_dir)[-1]}


@on_stage
def test_a_worker_the_chief_and_a_server_are_killed_in_turn(directory):
    run_dir = directory / "run"

    def script():
        options = config(run_dir, epochs=2, batch_size=2, save_every_steps=100)
        trainer = mt.Trainer(tally, options, hooks=[Trace(directory, 0.04)])
        return trainer.train(rows()), trainer.variables()

    def progress(name, steps=10):
        before = len(traced(directory, name))
        until(lambda: len(traced(directory, name)) >= before + steps)

    cluster = Cluster(directory, chief=1, worker=1, ps=2)
    tasks = cluster.start_all(script)
    progress("worker0")
    tasks["worker0"].kill()
    progress("chief0")
    tasks["worker0"] = cluster.start("worker0", script)
    progress("worker0")

    tasks["chief0"].kill()
    progress("worker0")
    reached, before = traced(directory, "worker0")[-1], len(traced(directory, "chief0"))
    tasks["chief0"] = cluster.start("chief0", script)
    progress("chief0")
    assert traced(directory, "chief0")[before] > reached
    assert "Rolled back" not in tasks["chief0"].log + tasks["worker0"].log

    until(lambda: 20 < traced(directory, "chief0")[-1] - saved_steps(run_dir)[-1] < 60)
    tasks["ps1"].kill()
    saved = saved_steps(run_dir)[-1]
    tasks["ps1"] = cluster.start("ps1", script)
    (directory / "hurry").touch()
    for task in tasks.values():
        result, variables = task.result()
        assert result.stop_reason == "epochs" and 600 <= result.step < 650
    back_to = int(
        tasks["chief0"].log.split("Rolled back from")[1].split("to step ")[1].split(",")[0]
    )
    assert saved <= back_to < saved + 20
    # Only the steps that were under way at a kill or a save can be repeated or lost.
    assert np.sum(variables["seen"] < 2) <= 4 and np.sum(variables["seen"] > 2) <= 100


@on_stage
def test_each_example_is_seen_once_an_epoch_across_a_stop(directory):
    def script(*hooks):
        options = config(directory / "run", epochs=3, batch_size=7)
        trainer = mt.Trainer(tally, options, hooks=[Trace(directory, 0.01), *hooks])
        return trainer.train(rows()), trainer.variables()["seen"]

    class Enough(mt.hooks.Hook):
        def after_run(self, run_context, run_values):
            if task_name() == "worker0" and self.run.step > 20:
                self.run.request_stop("enough")

    cluster = Cluster(directory, chief=1, worker=1, ps=1)
    result, seen = cluster.run(lambda: script(Enough()))["ps0"]
    assert result.stop_reason == "enough" and seen.sum() < 1800
    result, seen = cluster.run(script)["chief0"]
    assert result.stop_reason == "epochs" and (seen == 3).all()


@on_stage
def test_other_models_and_data_and_a_run_begun_on_one_machine(directory):
    def batches():
        return tf.data.Dataset.from_tensor_slices(rows()).batch(10)

    def built():
        with tf.Graph().as_default():
            return classifier(resource=False)

    def own_input():
        x = v1.data.make_one_shot_iterator(tf.data.Dataset.range(5)).get_next()
        total = v1.get_variable("total", (), tf.int64, tf.zeros_initializer())
        return mt.Model(inputs={}, train_op=total.assign_add(x))

    def trained(name, build, data, **options):
        trainer = mt.Trainer(build, config(directory / name, **options))
        return trainer.train(data).step, trainer.variables()

    def script():
        if HAS_KERAS_3:
            assert trained("keras", keras_classifier, blobs(), last_step=20)[0] == 20
        assert trained("built", built(), blobs(), last_step=20)[0] == 20
        assert trained("own", own_input, None)[1]["total"] == 2 * sum(range(5))
        step, variables = trained("moved", tally, batches(), epochs=2)
        assert step == 120 and (variables["seen"] == 2).all()

    Process(directory, "alone", lambda: trained("moved", tally, batches(), last_step=10)).result()
    Cluster(directory, chief=1, worker=1, ps=1).run(script)


@on_stage
def test_workers_follow_the_chiefs_judgement_and_draw_their_own_noise(directory):
    def build():
        row, rate = v1.placeholder(tf.int32, [None]), v1.placeholder(tf.float32, (), name="rate")
        noise = tf.random.uniform((), name="u")
        watch = Sees(fetches=[rate, noise])
        plateau = mt.hooks.ReduceOnPlateauHook(rate, 1.0, patience=1, min_rate=0.25)
        hooks = [watch, plateau, mt.hooks.EarlyStoppingHook(patience=8), mt.hooks.KeepBestHook()]
        watchers.append(watch)
        train_op = tf.group(noise, rate, v1.train.get_global_step().assign_add(1))
        loss = tf.reduce_mean(tf.cast(row, tf.float32))
        return mt.Model(inputs={"row": row}, train_op=train_op, loss=loss, hooks=hooks)

    def script():
        options = config(directory / "run", last_step=10**6, eval_every_steps=20)
        result = mt.Trainer(build, options, hooks=[Trace(directory, 0.02)]).train(rows(), rows(8))
        return result.stop_reason, [tuple(values) for w in watchers for _, values in w.seen]

    watchers = []
    found = Cluster(directory, chief=1, worker=1, ps=1).run(script)
    assert {reason for reason, _ in found.values()} == {"early_stopping"}
    chief, worker = found["chief0"][1], found["worker0"][1]
    assert worker[-1][0] == 0.25
    assert not {noise for _, noise in chief} & {noise for _, noise in worker}


@on_stage
def test_an_absent_or_lost_task_is_named_by_all_the_others(directory):
    def start(name, missing=None, hooks=()):
        def script():
            options = config(directory / name, last_step=10**6)
            mt.Trainer(tally, options, hooks=[Trace(directory / name, 0.05), *hooks]).train(rows())

        cluster = Cluster(directory, patience=4, chief=1, worker=1, ps=1)
        names = [each for each in cluster.names if each != missing]
        return cluster.jobs, {each: cluster.start(each, script) for each in names}

    def all_fail_saying(tasks, text):
        for task in tasks.values():
            assert (
                task.exit_code() == 1
                and text.lower() in task.log.lower().rpartition("traceback")[2]
            )

    began = time.monotonic()
    absent = {job: start(f"no-{job}", f"{job}0") for job in ("chief", "worker", "ps")}
    for job, (jobs, tasks) in absent.items():
        all_fail_saying(tasks, f"{job} 0 at {jobs[job][0]} did not come within 4 s")
    assert time.monotonic() - began < 30

    lost = {job: start(job) for job in ("worker", "ps")}
    for job, (_, tasks) in lost.items():
        until(lambda job=job: traced(directory / job, "worker0"))
        tasks.pop(f"{job}0").signal(signal.SIGSTOP)  # Like a machine that has lost its power.
    for job, (jobs, tasks) in lost.items():
        all_fail_saying(tasks, f"{job} 0 at {jobs[job][0]} has not answered for 4 s")
    assert saved_steps(directory / "worker")[-1] > 0
