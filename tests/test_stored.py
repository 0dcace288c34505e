"""What a release wrote opens in every later one. Add a directory for each new format; edit none."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from tests.stored import programs
from tests.support import ROOT, config

v1 = tf.compat.v1
STORED = ROOT / "tests" / "stored"
DATA = {"x": np.arange(10.0)}


def build(scale=1.0):
    x = v1.placeholder(tf.float32, [None], name="x")
    total = v1.get_variable("total", initializer=0.0)
    train_op = total.assign_add(scale * tf.reduce_sum(x))
    return mt.Model(inputs={"x": x}, train_op=train_op, metrics={"error": tf.abs(total - 20)})


def train(directory, last_step):
    settings = config(directory, last_step=last_step, batch_size=3, eval_every_steps=1)
    trainer = mt.Trainer(
        build, settings, params={"scale": 2.0}, hooks=[mt.hooks.KeepBestHook("error")]
    )
    return trainer.train(DATA, DATA).history["eval/error"], trainer.variables(checkpoint="best")


def test_a_stored_run_goes_on_as_if_it_had_never_stopped(tmp_path, caplog):
    shutil.copytree(STORED / "run-1", tmp_path / "run")
    assert mt.checkpoints.find_checkpoint(tmp_path / "run").step == 2
    assert train(tmp_path / "run", 7) == train(None, 7)
    assert not caplog.text


def roughly(text):
    return pytest.approx(float(text), rel=1e-4, abs=1e-6)  # Another CPU rounds differently.


@pytest.mark.parametrize("program", programs.STEPS, ids=lambda program: program.__name__)
@pytest.mark.parametrize("release", ["format-1"])
def test_a_stored_run_resumes_to_what_its_own_release_gave(tmp_path, release, program, caplog):
    directory = shutil.copytree(STORED / release / program.__name__, tmp_path / "run")
    expected = json.loads((STORED / release / "resumed.json").read_text(), parse_float=roughly)
    found = program(directory, programs.STEPS[program][1])
    assert json.loads(json.dumps(found, default=float)) == expected[program.__name__]
    assert not caplog.text
