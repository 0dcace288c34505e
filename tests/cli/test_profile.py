import json
import pathlib
import re
import signal
import subprocess
import sys

import monitrain as mt
from monitrain.runtime.stepper import Stepper
from tests.support import blobs, classifier, config

LINE = "--model=line.py:build --data=line.py:load"
SLOW = """
import time
import numpy as np
import tensorflow.compat.v1 as tf
import monitrain as mt

class Dawdler(tf.train.SessionRunHook):
    def after_run(self, context, values):
        time.sleep(0.01)

def nap(x, seconds=0.01):
    time.sleep(seconds)
    return x

def model(x, inputs):
    slow = tf.py_func(nap, [x], tf.float32)
    loss = tf.reduce_sum(slow * tf.get_variable("w", []))
    step = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    return mt.Model(inputs=inputs, train_op=step, loss=loss, hooks=[Dawdler()])

def fed():
    x = tf.placeholder(tf.float32, [None])
    return model(x, {"x": x})

def load():
    return (nap({"x": np.ones(2)}) for _ in range(10**6))

def reading():
    ones = tf.data.Dataset.from_tensors(1.0).repeat()
    slow = ones.map(lambda x: tf.py_func(lambda x: nap(x, 0.1), [x], tf.float32))
    return model(tf.data.make_one_shot_iterator(slow).get_next(), {})
"""
SCRIPT = """
import os, sys, tensorflow as tf
x = tf.placeholder(tf.float32, [None, 64])
loss = tf.reduce_sum(tf.matmul(x, tf.get_variable("w", [64, 64])))
step = tf.train.GradientDescentOptimizer(0.5).minimize(loss)
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for _ in range(9):
        session.run(step, {x: [[1] * 64] * 64})
    print("done", flush=True)
    os.kill(os.getpid(), 15)
"""


def milliseconds(text, row):
    return float(re.search(rf"^ *{re.escape(row)} +([\d.]+)", text, re.M)[1])


def test_each_delay_is_charged_to_its_cause(cli):
    pathlib.Path("slow.py").write_text(SLOW)
    out = cli("profile --model=slow.py:fed --data=slow.py:load --profile_secs=0.3").out
    # A sleep lasts at least as long as it was asked to, on any machine.
    for row in ("Waiting for data", "Running the step's ops", "Dawdler", "PyFunc", "slow.py:16"):
        assert milliseconds(out, row) >= 9, out
    events = json.loads(pathlib.Path("trace.json").read_text())["traceEvents"]
    assert {"PyFunc", "Dawdler", "data"} <= {event["name"] for event in events}


def test_waiting_for_the_graphs_own_input_is_not_op_time(cli):
    pathlib.Path("slow.py").write_text(SLOW)
    out = cli("profile --model=slow.py:reading --data=none --last_step=8 --trace=t/a.json").out
    assert milliseconds(out, "input ops in the graph") > 0
    assert "IteratorGetNext" not in out
    assert pathlib.Path("t/a.json").exists()


def test_it_leaves_the_run_the_users_files_and_later_training_alone(cli):
    cli(f"train {LINE} --run_dir=a")
    stored, run = {path: path.read_bytes() for path in pathlib.Path("a").glob("*.*")}, Stepper.run
    cli(f"profile {LINE} --run_dir=a --last_step=1e9 --profile_secs=0.2")
    assert "ApplyGradientDescent" in pathlib.Path("trace.json").read_text()
    assert stored == {path: path.read_bytes() for path in pathlib.Path("a").glob("*.*")}
    assert not pathlib.Path("runs").exists()
    assert Stepper.run is run
    assert mt.Trainer(classifier, config(last_step=9)).train(blobs()).step == 9
    assert "is not a trace" in cli(f"profile {LINE} --trace=line.py", 1).err
    assert "Too few" in cli(f"profile {LINE} --last_step=1", 1).err


def test_every_traced_step_of_a_small_dense_model_has_its_ops(cli):
    out = cli("profile --last_step=40").out
    events = json.loads(pathlib.Path("trace.json").read_text())["traceEvents"]
    names = [event["name"] for event in events]
    # The built-in MLP has four variables.
    assert names.count("ResourceApplyAdam") == 4 * names.count("traced step") > 0
    assert "MatMul" in out and "_SOURCE" not in str(events)


def test_a_script_is_reported_even_if_a_signal_ends_it(tmp_path):
    (tmp_path / "old.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "monitrain", "run", "--profile", "old.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "done\n"), done.stderr
    assert "over 8 steps" in done.stderr
    assert milliseconds(done.stderr, "old.py:4") > 0
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
