"""A user's script as a process: what reaches its trials, and what is left when it is stopped."""

import json
import shutil
import signal
import subprocess
import sys
import time

import distributed
import psutil

import monitrain as mt
from monitrain.sweeps import directory
from tests.support import blobs, classifier, config

NEIGHBOUR = """
from absl import flags
flags.DEFINE_float("second", 0, "")
THIRD = 0
class Settings:
    fourth = 0
def total():
    return flags.FLAGS.second + THIRD + Settings.fourth
"""
SCRIPT = """
import json, os, subprocess, sys, time
import numpy as np
from absl import flags
import monitrain as mt
import neighbour

FIRST = flags.DEFINE_float("first", 0, "")
flags.DEFINE_integer("jobs", 1, "")
flags.FLAGS(sys.argv)
neighbour.THIRD, neighbour.Settings.fourth, FIFTH = 100, 1000, 10000
open("starts", "a").write("x")

def build(stall):
    import tensorflow.compat.v1 as tf

    class Stall(mt.hooks.Hook):
        def after_run(self, run_context, run_values):
            if self.run.step == 1:
                open("beginnings", "a").write("x")
            if stall and os.path.exists("stall"):
                subprocess.Popen(["sleep", "60"])
                open("stalled", "a").close()
                time.sleep(0.1)

    x = tf.placeholder(tf.float32, [None])
    loss = tf.reduce_mean(x) + FIRST.value + neighbour.total() + FIFTH
    train_op = tf.train.get_global_step().assign_add(1)
    return mt.Model(inputs={"x": x}, train_op=train_op, loss=loss, hooks=[Stall()])

config = mt.Config(run_dir="runs", last_step=300, progress=False)
data = {"x": np.full(5000, 0.5, np.float32)}
trials = mt.sweep(build, config, {"stall": [False, True]}, data=data, jobs=flags.FLAGS.jobs)
assert "tensorflow" not in sys.modules
print(json.dumps([[trial.error or trial.score("loss"), trial.reused] for trial in trials]))
"""


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_script_is_interrupted_then_killed_then_finishes(tmp_path):
    (tmp_path / "neighbour.py").write_text(NEIGHBOUR)
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", "--first=1", "--second=10"]
    (tmp_path / "stall").touch()
    for number in (signal.SIGUSR1, signal.SIGINT, signal.SIGKILL):
        with subprocess.Popen(command, cwd=tmp_path) as script:
            until(lambda: (tmp_path / "stalled").exists() or script.poll() is not None)
            family = psutil.Process(script.pid).children(recursive=True)
            for process in [script, *family] if number == signal.SIGUSR1 else [script]:
                process.send_signal(number)  # A scheduler signals every process of the job.
        assert script.returncode == -number and len(family) >= 3
        until(lambda: not any(map(alive, family)))  # noqa: B023
        (tmp_path / "stalled").unlink()

    (tmp_path / "stall").unlink()
    (tmp_path / "script.py").write_text(SCRIPT.replace("config = ", "# No change.\nconfig = "))
    output = subprocess.check_output([*command, "--jobs=2"], cwd=tmp_path)
    assert json.loads(output) == [[11111.5, True], [11111.5, False]]
    assert (tmp_path / "starts").read_text() == "xxxx"
    assert (tmp_path / "beginnings").read_text() == "xx"


CHOOSING = """
import importlib, json, runpy, sys
import numpy as np
from absl import flags
import monitrain as mt

flags.DEFINE_float("scale", 1, "")
flags.FLAGS(sys.argv)

def build(arch):
    import tensorflow.compat.v1 as tf

    net = runpy.run_path(arch) if "/" in arch else vars(importlib.import_module("nets." + arch))
    x = tf.placeholder(tf.float32, [None])
    loss = tf.function(lambda x: tf.reduce_sum(x))(x) + net["value"]  # AutoGraph runs a file too.
    return mt.Model(inputs={"x": x}, train_op=tf.train.get_global_step().assign_add(1), loss=loss)

config = mt.Config(run_dir="runs", last_step=1, progress=False)
grid = {"arch": ["edited", "flagged", "same", "nets/by_path.py"]}
trials = mt.sweep(build, config, grid, data={"x": np.zeros(1)})
print(json.dumps([[trial.error or trial.score("loss"), trial.reused] for trial in trials]))
"""


def test_a_trial_is_reused_only_while_the_files_that_it_loaded_are_the_same(tmp_path):
    def sweep(project, *arguments, **nets):
        for name, value in nets.items():
            (project / f"nets/{name}.py").write_text(f"from absl import flags\nvalue = {value}")
        command = [sys.executable, "-B", "search.py", *arguments]
        return json.loads(subprocess.check_output(command, cwd=project))

    first, copy = tmp_path / "first", tmp_path / "copy"
    (first / "nets").mkdir(parents=True)
    (first / "search.py").write_text(CHOOSING)
    nets = {"edited": 1, "flagged": "flags.FLAGS.scale", "same": 1, "by_path": 1}
    assert sweep(first, **nets) == [[1, False]] * 4
    shutil.copytree(first, copy)
    changed = sweep(copy, "--scale=3", edited=2, by_path=4, unused=5)
    assert changed == [[2, False], [3, False], [1, True], [4, False]]

    (record,) = copy.glob("runs/arch=same*/sources.json")
    record.unlink()  # So nothing tells whether the file has changed.
    undone = sweep(copy, **nets | {"same": 6})
    assert undone == [[1, True], [1, True], [6, False], [1, True]]


def test_a_dask_cluster(tmp_path):
    def build(learning_rate):
        if learning_rate is None:
            signal.raise_signal(signal.SIGKILL)
        return classifier(learning_rate)

    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        workers = client.run(lambda: psutil.Process().pid)
        grid, base = {"learning_rate": [0.1, None]}, config(tmp_path, last_step=10)
        trials = mt.sweep(build, base, grid, data=blobs(600), executor=client.get_executor())
        assert client.run(lambda: psutil.Process().pid) == workers
        assert not any(psutil.Process(pid).children() for pid in workers.values())
    alone = mt.Trainer(build, config(last_step=10), params=trials[0].params).train(blobs(600))
    assert abs(trials[0].score("loss") - alone.metrics["loss"]) < 1e-5
    assert "SIGKILL" in trials[1].error
    assert "SIGKILL" in directory.read(tmp_path / trials[1].run_dir / "trial.json")["error"]
    assert not list(tmp_path.glob(".arrays-*"))
