import csv
import json
import pathlib
import sys

import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt

LINE = "--model=line.py:build --data=line.py:load"


def test_evaluate_predict_and_export_agree_with_training(cli):
    cli("train --run_dir=a --hidden=8 --last_step=20 --save_every_steps=10")
    result = json.loads(pathlib.Path("a/result.json").read_text())
    evaluated = json.loads(cli("evaluate --run_dir=a --json").out)
    assert evaluated == {"step": 20, "metrics": pytest.approx(result["metrics"])}
    assert "--keep_best" in cli("evaluate --run_dir=a --checkpoint=best", 1).err

    x = np.random.default_rng(0).random((3, 8, 8), np.float32)
    np.savez("new.npz", x=x)
    cli("predict --run_dir=a --data=new.npz --checkpoint=10")
    cli("export --run_dir=a --checkpoint=10")
    served = tf.saved_model.load("a/export").signatures["serving_default"](x=tf.constant(x))
    np.testing.assert_allclose(served["logits"], np.load("a/predictions.npz")["logits"], atol=1e-5)
    assert "overwrite the data" in cli("predict --run_dir=a --data=new.npz --output=new.npz", 1).err

    cli("predict --run_dir=a --split=train --max_batches=1 --output=out/p.csv")
    table = np.genfromtxt("out/p.csv", delimiter=",", names=True)
    assert len(table) == 64
    assert table.dtype.names[9:11] == ("logits_9", "probabilities_0")


def test_text_outputs_need_no_pickle_and_are_no_formulas(cli):
    cli(f"train {LINE} --run_dir=a")
    cli(f"predict {LINE} --run_dir=a")
    saved = np.load("a/predictions.npz")
    assert saved["=name"][0] == b"=1+1"
    cli(f"predict {LINE} --run_dir=a --output=p.CSV")
    rows = list(csv.reader(pathlib.Path("p.CSV").read_text().splitlines()))
    assert rows[0] == ["file", "'=name"]
    assert (np.float32(rows[1][0]), rows[1][1]) == (saved["file"][0], "'=1+1")
    assert saved["file"][0] < 0


def test_inspect_shows_a_run_and_draws_it(cli):
    pytest.importorskip("matplotlib")
    cli(f"train {LINE} --run_dir=a --epochs=3 --log_every_steps=1 --keep_best=loss")
    out = cli("inspect a --plot").out
    assert all(part in out for part in ("train/loss", "model.ckpt-6", "best", "No NaN or Inf"))
    assert pathlib.Path("curves.png").read_bytes().startswith(b"\x89PNG")
    history = json.loads(cli("inspect --run_dir=a --json").out)["history"]
    assert [step for step, _ in history["train/loss"]] == [1, 2, 3, 4, 5, 6]


def test_inspect_reads_any_checkpoint(cli):
    values = {
        "bad": tf.Variable([np.nan, np.inf, -np.inf, -2.0, 5.0]),
        "half": tf.Variable([1.5, 2.5], dtype=tf.bfloat16),
        "empty": tf.Variable(tf.zeros([0, 3])),
        "flag": tf.Variable(True),
        "wave": tf.Variable([3 + 4j]),
        "words": tf.Variable(["a", "b"]),
    }
    prefix = tf.train.Checkpoint(**values).write("foreign/weights")
    found = {v["name"]: v for v in json.loads(cli(f"inspect {prefix} --json").out)["variables"]}
    assert {name: (v["count"], v["min"], v["max"]) for name, v in found.items()} == {
        "bad": (5, -2, 5),
        "half": (2, 1.5, 2.5),
        "empty": (0, None, None),
        "flag": (1, 1, 1),
        "wave": (1, 5, 5),
        "words": (2, None, None),
    }
    out = cli("inspect foreign").out
    assert "1 NaN, 2 Inf" in out
    assert "NaN or Inf in: bad\n" in out


def test_info_is_a_table_or_json(cli):
    assert json.loads(cli("info --json").out) == mt.runtime_info()
    assert ["tensorflow", tf.__version__] in map(str.split, cli("info").out.splitlines())


def test_latest_passes_over_a_damaged_checkpoint_and_names_the_step_used(cli, tmp_path):
    run = "--run_dir=hurt --model=line.py:build --data=line.py:load"
    cli(f"train {run} --last_step=4 --save_every_steps=2")
    (data,) = tmp_path.glob("hurt/model.ckpt-4.data*")
    data.write_bytes(b"\xff" * data.stat().st_size)
    assert cli(f"evaluate {run}").out == cli(f"evaluate {run} --checkpoint=2").out
    assert "from step 2 " in cli(f"predict {run}").out
    assert "Exported step 2 " in cli(f"export {run}").out
    assert "damaged" in cli(f"evaluate {run} --checkpoint=4", status=1).err


def test_a_checkpoint_is_used_with_the_parameters_that_made_it(cli):
    cli(f"train {LINE} --run_dir=a --last_step=1 --rate=0.25")
    cli(f"train {LINE} --run_dir=a --last_step=2 --rate=0.5")
    cli(f"evaluate {LINE} --run_dir=a --checkpoint=1")
    assert sys.modules["line"].calls[-1]["rate"] == 0.25
    assert "rate=0.25" in cli("inspect a --checkpoint=1").out


AVERAGED = """
import tensorflow.compat.v1 as tf
import monitrain as mt

def build():
    x, w = tf.placeholder(tf.float32, [None]), tf.get_variable("w", initializer=0.0)
    with tf.control_dependencies([w.assign_add(4.0)]):
        train_op = tf.train.ExponentialMovingAverage(0.75).apply([w])
    y = x * w
    return mt.Model(inputs={"x": x}, train_op=train_op, loss=tf.reduce_mean(y), outputs={"y": y})

def load():
    return {"x": [1.0]}, {"val": {"x": [2.0]}, "hard": {"x": [3.0]}}
"""


def test_several_sets_and_averaged_weights(cli):
    pathlib.Path("averaged.py").write_text(AVERAGED)
    run = "--model=averaged.py:build --data=averaged.py:load --run_dir=a"
    assert "hard/loss" in cli(f"train {run} --eval_averages --keep_best=hard/loss").out

    def evaluated(flags):
        return json.loads(cli(f"evaluate {run} --json {flags}").out)["metrics"]

    assert evaluated("--checkpoint=best") == {"val/loss": 2, "hard/loss": 3}
    assert evaluated("--watch --noaverages --split=VAL") == {"loss": 8}
    assert "val" in cli(f"evaluate {run} --split=vall", 1).err
    assert "--split" in cli(f"predict {run}", 1).err
    cli(f"predict {run} --split=hard --noaverages")
    assert np.load("a/predictions.npz")["y"] == [12]
    cli(f"export {run} --averages")
    assert tf.saved_model.load("a/export").signatures["serving_default"](x=tf.ones(1))["y"] == 1
