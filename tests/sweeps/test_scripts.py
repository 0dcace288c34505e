"""Sweeps over a script that knows nothing of monitrain."""

import csv
import signal
import subprocess
import sys

import pytest
import tensorflow as tf

import monitrain as mt
from monitrain.sweeps.scripts import events
from tests.sweeps.test_processes import until

MONITORED = """
import os, time
import tensorflow as tf
tf.flags.DEFINE_float("rate", 0, "")
tf.flags.DEFINE_string("train_dir", "out", "")
FLAGS = tf.flags.FLAGS

def main(_):
    step = tf.train.get_or_create_global_step()
    total = tf.get_variable("total", initializer=float(open("../data/start").read()))
    train_op = tf.group(total.assign_add(FLAGS.rate), step.assign_add(1))
    with tf.train.MonitoredTrainingSession(checkpoint_dir=FLAGS.train_dir) as sess:
        print("began at", sess.run(step))
        while sess.run(step) < 1000:
            sess.run(train_op)
            if os.path.exists(os.environ["STALL"]):
                open(os.environ["STALL"] + "ed", "w").close()
                time.sleep(0.1)
        final = tf.Summary(value=[tf.Summary.Value(tag="loss", simple_value=sess.run(total))])
    with tf.summary.FileWriter(FLAGS.train_dir + "/final", tf.Graph()) as writer:
        writer.add_summary(final, 1000)

tf.app.run()
"""
# It writes its events without TensorFlow, and so starts quickly.
QUICK = """
import argparse, os, shutil
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
import helper
parser = argparse.ArgumentParser()
parser.add_argument("--hidden", type=int)
parser.add_argument("--double", action="store_true")
parser.add_argument("--note")
parser.add_argument("--logs", default="logs")
args, _ = parser.parse_known_args()
shutil.rmtree("old")
open("data/notes", "a").write(str(args.note))
loss = (args.hidden * helper.SCALE + int(open("data/number").read())) * (1 + args.double)
os.makedirs(args.logs, exist_ok=True)
writer = RecordWriter(open(args.logs + "/events.out.tfevents.1", "wb"))
writer.write(Event(summary={"value": [{"tag": "loss", "simple_value": loss}]}).SerializeToString())
writer.close()
assert args.hidden, "nothing hidden"
"""
COMMAND = [sys.executable, "-m", "monitrain", "sweep", "--run_dir=runs/s"]


def sweep(project, *arguments):
    return subprocess.run([*COMMAND, *arguments], cwd=project, capture_output=True, text=True)


def table(project):
    with open(project / "runs/s/results.csv") as file:
        return list(csv.DictReader(file))


def write(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def project(tmp_path):
    files = {"quick.py": QUICK, "helper.py": "SCALE = 1", "old/a": "", "logs/.keep": ""}
    write(tmp_path, files | {"data/number": "100", "data/notes": "mine "})
    return tmp_path


def test_trials_read_the_project_change_nothing_in_it_and_are_reused_until_it_changes(project):
    before = contents(project)
    grid = ["--grid=double=true,false", "--grid=note=[=$(a),b]", "--jobs=2"]
    ran = sweep(project, *grid, "--grid=hidden=2,0", "quick.py", "--hidden=7")
    assert ran.returncode == 1 and "2 of 4 trials failed" in ran.stderr
    rows = table(project)
    assert [row["loss"] for row in rows] == ["102.0", "204.0", "", ""]
    assert rows[0]["note"] == "'=$(a),b" and "nothing hidden" in rows[2]["error"]
    best = project / "runs/s" / rows[0]["directory"]
    assert (best / "work/data/notes").read_text() == "mine =$(a),b"
    assert not any(path.is_symlink() for path in best.rglob("*"))
    assert {k: v for k, v in contents(project).items() if "runs" not in k.parts} == before

    again = [*grid, "--grid=hidden=2", "quick.py", "--hidden=7"]
    assert "2 finished earlier" in sweep(project, *again).stderr
    write(project, {"helper.py": "SCALE = 3"})
    assert sweep(project, *again).returncode == 0 and table(project)[0]["loss"] == "106.0"


def test_refusals_name_the_fix(project):
    ran = sweep(project, "--grid=hidden=1", "--grid=duble=true,false", "quick.py")
    assert "Did you mean 'double'" in ran.stderr and not list(project.glob("runs/s/*/"))
    ran = sweep(project, "--grid=hidden=1,2", "quick.py", f"--logs={project}/logs")
    assert "{run_dir}" in ran.stderr and not list(project.glob("logs/events*"))
    placed = ["--grid=h=1", "quick.py", "--logs={run_dir}/a", "--hidden={h}"]
    assert "Valid choices: loss" in sweep(project, "--metric=accuracy", *placed).stderr
    assert "1 finished earlier" in sweep(project, *placed).stderr
    assert table(project)[0]["loss"] == "101.0"


def test_a_stopped_trial_saves_and_resumes_and_none_restores_anothers_run(tmp_path, monkeypatch):
    write(tmp_path, {"code/train.py": MONITORED, "data/start": "5", "stall": ""})
    monkeypatch.setenv("STALL", str(tmp_path / "stall"))
    monkeypatch.setenv("HOME", str(tmp_path))  # As for a new user, Keras has yet to make ~/.keras.
    project, arguments = tmp_path / "code", ["--grid=rate=2,1", "train.py"]
    with subprocess.Popen([*COMMAND, *arguments], cwd=project) as stopped:
        until(lambda: (tmp_path / "stalled").exists() or stopped.poll() is not None)
        stopped.send_signal(signal.SIGINT)
    assert stopped.returncode == -signal.SIGINT
    (tmp_path / "stall").unlink()
    assert sweep(project, *arguments).returncode == 0
    rows = table(project)
    assert [(row["rate"], row["loss"]) for row in rows] == [("1", "1005.0"), ("2", "2005.0")]
    resumed = project / "runs/s" / rows[1]["directory"]
    output = (resumed / "output.log").read_text()
    assert output.count("began at") == 2 and output.count("began at 0") == 1

    (project / "earlier").symlink_to(resumed / "work/code/out")
    before = contents(resumed)
    ran = sweep(project, *arguments, "--train_dir=earlier")
    assert "checkpoints of an earlier run" in ran.stderr and contents(resumed) == before


def test_scalars_of_both_versions_in_several_directories(tmp_path):
    def v1(directory, *points):
        with tf.Graph().as_default(), tf.compat.v1.summary.FileWriter(str(directory)) as writer:
            for step, value in points:
                summary = tf.compat.v1.Summary(value=[{"tag": "loss", "simple_value": value}])
                writer.add_summary(summary, step)

    v1(tmp_path / "runs/1700000000/train", (1, 9), (2, 8), (3, 7))
    v1(tmp_path / "runs/1700000500/train", (2, 6))  # A second start, from step 1.
    with tf.summary.create_file_writer(str(tmp_path / "runs/1700000500/dev")).as_default():
        tf.summary.scalar("loss", 0.5, step=2)
        tf.summary.scalar("net/accuracy", 0.25, step=2)
        tf.summary.text("note", "words", step=2)
        tf.summary.flush()
    with open(next(tmp_path.glob("runs/*500/train/*")), "ab") as file:
        file.write(b"\xff" * 20)
    result = events.read_result(tmp_path)
    assert result.metrics == {"dev/loss": 0.5, "dev/net/accuracy": 0.25, "train/loss": 6}
    assert result.history["train/loss"] == [(1, 9), (2, 6)]
    assert events.with_metric("accuracy", result).metrics["accuracy"] == 0.25
    with pytest.raises(mt.UsageError, match="any of dev/loss, train/loss"):
        events.with_metric("loss", result)
