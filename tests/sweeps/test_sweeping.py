"""Sweeps with real processes. Each start of a sweep loads TensorFlow, so each checks much."""

import csv
import dataclasses
import json
import os
import shutil
import signal
import sys

import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import monitrain as mt
from monitrain.sweeps import directory
from tests.support import blobs, classifier, config

DATA = {"data": blobs(600), "eval_data": blobs(50, seed=1)}
AWKWARD = "=cmd|'/../x' [red]$a^$\x1b[2J"


def build(learning_rate=0.05, fate="fine"):
    print("built with", learning_rate)
    if fate == "raise":
        raise RuntimeError("no such luck")
    if fate == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fate == "exit":
        sys.exit(0)
    return classifier(learning_rate, dropout=0.2)


GRID = [
    {"learning_rate": 0.001},
    {"fate": "raise"},
    {"fate": "kill"},
    {"fate": "exit"},
    {"learning_rate": 1e38},
    {"learning_rate": 0.1, "fate": AWKWARD, "batch_size": 32},
]
GOOD = [GRID[0], GRID[-1]]


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    base = config(tmp_path_factory.mktemp("sweep"), last_step=20, log_every_steps=5, seed=None)
    return base, mt.sweep(build, base, GRID, **DATA, jobs=2, metric="accuracy")


def test_failures_are_recorded_and_the_rest_go_on(swept):
    _, trials = swept
    assert [trial.params for trial in trials] == GRID
    assert [trial.result is None for trial in trials] == [False, True, True, True, True, False]
    causes = ["RuntimeError: no such luck", "SIGKILL", "SystemExit", "DivergedError"]
    for trial, cause in zip(trials.failed, causes, strict=True):
        assert cause in trial.error
    assert trials.best is trials[-1]


def test_a_trial_equals_a_plain_run_with_the_shared_seed(swept):
    base, trials = swept
    alone = dataclasses.replace(base, run_dir=None, seed=trials.seed)
    for trial, size in ((trials[0], 16), (trials[-1], 32)):
        params = {"learning_rate": trial.params["learning_rate"]}
        trainer = mt.Trainer(build, dataclasses.replace(alone, batch_size=size), params=params)
        result = trainer.train(**DATA)
        assert dataclasses.asdict(trial.result).keys() == dataclasses.asdict(result).keys()
        assert trial.result.metrics == pytest.approx(result.metrics, rel=1e-5)


def test_files(swept):
    base, trials = swept
    with open(f"{base.run_dir}/results.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["rank"] for row in rows] == ["1", "2", "", "", "", ""]
    assert float(rows[0]["accuracy"]) == trials.best.result.metrics["accuracy"]
    assert rows[0]["fate"].startswith("'=cmd") and "\x1b" not in rows[0]["fate"]
    assert {os.path.dirname(trial.run_dir) for trial in trials} == {base.run_dir}
    with open(f"{base.run_dir}/curves.png", "rb") as file:
        assert file.read(4) == b"\x89PNG"
    with open(f"{trials[0].run_dir}/output.log") as file:
        assert "built with 0.001" in file.read()


def test_tensorboard_reads_the_settings(swept):
    _, trials = swept
    events = EventAccumulator(trials.best.run_dir).Reload()
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    assert values["learning_rate"].number_value == 0.1
    assert values["fate"].string_value.startswith("=cmd")


def test_finished_trials_are_skipped_even_without_matplotlib(swept, monkeypatch, capsys, tmp_path):
    base, trials = swept
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    moved = shutil.copytree(base.run_dir, tmp_path / "moved")
    again = mt.sweep(build, dataclasses.replace(base, run_dir=moved, progress=True), GOOD, **DATA)
    assert all(trial.reused for trial in again)
    assert [trial.result for trial in again] == [trials[0].result, trials[-1].result]
    table = capsys.readouterr().out
    assert "[red]" in table and "\x1b" not in table
    assert not (moved / "curves.png").exists()
    with pytest.raises(mt.UsageError, match="Did you mean 'accuracy'"):
        mt.sweep(build, dataclasses.replace(base, run_dir=moved), GOOD, **DATA, metric="accuracyy")


def test_a_longer_trial_carries_on_unless_the_shorter_was_trained_otherwise(swept, tmp_path):
    base, trials = swept
    longer = dataclasses.replace(base, run_dir=tmp_path / "copy", last_step=40)
    shutil.copytree(base.run_dir, longer.run_dir)
    meddled = tmp_path / "copy" / os.path.basename(trials[-1].run_dir)
    mt.Trainer(build, config(meddled, last_step=25)).train(**DATA)

    carried, fresh = mt.sweep(build, longer, GOOD, **DATA, jobs=2)
    assert [step for step, _ in carried.result.history["eval/loss"]] == [20, 40]
    assert [step for step, _ in fresh.result.history["eval/loss"]] == [40]
    whole = config(last_step=40, seed=trials.seed)
    result = mt.Trainer(build, whole, params=GOOD[0]).train(**DATA)
    assert carried.result.metrics == pytest.approx(result.metrics, rel=1e-5)


def make_keras(units=4):
    layers = [keras.Input([4]), keras.layers.Dense(units), keras.layers.Dense(3)]
    return keras.Sequential(layers)


@pytest.mark.keras_3
def test_keras_and_hooks_with_no_directory(tmp_path, monkeypatch):
    class LogsPid(mt.hooks.Hook):
        def end(self, session):
            self.run.log({"pid": os.getpid(), "threads": int(os.environ["TF_NUM_INTRAOP_THREADS"])})

    monkeypatch.chdir(tmp_path)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = mt.Model.from_keras(make_keras, loss=loss, optimizer=keras.optimizers.Adam(0.01))
    grid = {"units": [2], "seed": np.arange(2)}
    trials = mt.sweep(model, config(last_step=3), grid, **DATA, hooks=[LogsPid()], jobs=2)
    assert not trials.failed and trials[0].run_dir is None and not os.listdir()
    assert trials[0].score("loss") != trials[1].score("loss")
    assert len({os.getpid(), *(trial.score("pid") for trial in trials)}) == 3
    assert trials[0].score("threads") <= max(1, os.cpu_count() // 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": {"learning_rat": [1]}}, "Did you mean 'learning_rate'"),
        ({"grid": {"run_dir": ["a"]}}, "Unknown setting 'run_dir'"),
        ({"grid": {"fate": "fine"}}, "must be a list"),
        ({"grid": {"fate": []}}, "no values"),
        ({"grid": []}, "not valid"),
        ({"grid": [0.1]}, "not valid"),
        ({"grid": {"seed": range(1000), "fate": range(1000)}}, "more than 100,000"),
        ({"grid": {"batch_size": [8, 0]}}, "batch_size=0"),
        ({"params": {"fat": 1}}, "Did you mean 'fate'"),
        ({"jobs": 0}, "jobs=0"),
        ({"metric": "oddness"}, "better or worse"),
        ({"data": (batch for batch in [])}, "data cannot be sent"),
        ({"config": config("gs://bucket/a")}, "local or mounted"),
    ],
)
def test_mistakes_are_refused_before_any_trial(arguments, message):
    with pytest.raises(mt.UsageError, match=message):
        mt.sweep(build, **{"config": config(), "grid": GOOD, **arguments})


def test_one_sweep_to_a_directory(tmp_path):
    with directory.opened(tmp_path), pytest.raises(mt.CheckpointError, match="Another run"):
        mt.sweep(build, config(tmp_path), GOOD)


@pytest.mark.parametrize("name", ["results.csv", "curves.png", "sweep.json"])
def test_the_users_files_are_not_overwritten(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(mt.CheckpointError, match=name):
        mt.sweep(build, config(tmp_path, seed=None), GOOD)
    assert (tmp_path / name).read_text() == "mine"


def test_records_are_strict_json_and_damage_counts_as_unfinished(tmp_path):
    result = mt.Result(3, "epochs", {"loss": float("inf")}, {"a": [(1, -float("inf")), (2, 0.5)]})
    directory.amend(tmp_path, result=directory.stored(result))
    path = tmp_path / "trial.json"
    record = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert dataclasses.asdict(directory.result_in(record)) == dataclasses.asdict(result)
    for damaged in ("", "[]", '{"format_version": 1, "result": 3}'):
        path.write_text(damaged)
        assert directory.result_in(directory.read(path)) is None
    path.write_text('{"format_version": 2}')
    with pytest.raises(mt.CheckpointError, match="Upgrade"):
        directory.read(path)
