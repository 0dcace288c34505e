"""Sweeps over the user's own absl flags."""

import csv
import json
import subprocess
import sys

SETTINGS = """
import numpy as np
from absl import flags
flags.DEFINE_integer("width", 1, "", lower_bound=1)
flags.DEFINE_list("sizes", ["1"], "")
flags.DEFINE_float("early", 0, "")
WIDE = flags.FLAGS["width"].value * 10
NOISE = np.random.rand(flags.FLAGS["width"].value)
ASSIGNED = 0

def build():
    import tensorflow.compat.v1 as tf
    import monitrain as mt

    x = tf.placeholder(tf.float32, [None])
    loss = tf.reduce_mean(x) + WIDE + len(NOISE) * 100 + ASSIGNED
    return mt.Model(inputs={"x": x}, train_op=tf.train.get_global_step().assign_add(1), loss=loss)

def load(offset: float = 0.0):
    return {"x": np.full(4, offset + len(flags.FLAGS.sizes))}
"""
SCRIPT = """
import json, sys
from absl import flags
import monitrain as mt
import settings

flags.FLAGS(sys.argv)
settings.ASSIGNED = 1000
flags.DEFINE_float("rate", 0, "")
RATE = flags.FLAGS.rate
flags.DEFINE_float("shift", 0, "")
data = {"x": [flags.FLAGS.shift]}
width = flags.FLAGS.width  # Which no trial uses.

def sweep(build, grid):
    config = mt.Config(run_dir="runs", last_step=1, progress=False)
    try:
        trials = mt.sweep(build, config, grid, data=data)
    except mt.UsageError as error:
        return str(error)
    return [[trial.error or trial.score("loss"), trial.reused] for trial in trials]

grids = [{"width": [2]}, {"width": [3, 2]}, {"width": [0]}, {"widht": [1]}, {"early": [1]}]
grids.append({"shift": [1]})
found = [sweep(settings.build, grid) for grid in grids]
print(json.dumps([*found, sweep(lambda: RATE, {"rate": [1, 2]})]))
"""


def test_flags_that_are_read_at_import_too_early_or_never(tmp_path):
    (tmp_path / "settings.py").write_text(SETTINGS)
    (tmp_path / "script.py").write_text(SCRIPT)
    output = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path)
    first, extended, invalid, misspelt, unread, shifted, early = json.loads(output)
    assert first == [[1220, False]] and extended == [[1330, False], [1220, True]]
    assert "--width=0" in invalid and "Did you mean 'width'" in misspelt
    assert "has read it already, for data" in shifted
    assert "No trial read --early" in unread and "has read it already, for RATE" in early


def test_the_data_function_gets_each_trials_flags_and_parameters(tmp_path):
    (tmp_path / "settings.py").write_text(SETTINGS)
    command = [sys.executable, "-m", "monitrain", "sweep", "--run_dir=s", "--last_step=1"]
    command += ["--model=settings.py:build", "--data=settings.py:load"]
    command += ["--grid=sizes=[1,2,3],7", "--grid=offset=0.5", "--grid=width=2"]
    subprocess.run(command, cwd=tmp_path, check=True)
    with open(tmp_path / "s/results.csv") as file:
        rows = list(csv.DictReader(file))
    assert [(r["sizes"], float(r["loss"])) for r in rows] == [("[7]", 221.5), ("[1, 2, 3]", 223.5)]
    saved = json.loads((tmp_path / "s" / rows[0]["directory"] / "command.json").read_text())
    assert saved["own"]["width"] == ["2"] and saved["params"] == {"offset": ["0.5"]}
