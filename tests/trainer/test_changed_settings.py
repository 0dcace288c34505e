"""A changed parameter takes effect or is refused, and each checkpoint knows what made it."""

import dataclasses
import itertools
import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from monitrain.trainer import record
from tests.stored import programs
from tests.support import ROOT, Acts, config

v1 = tf.compat.v1
ONES = {"x": np.ones(16, np.float32)}


def descending(rate):
    """`w` falls by `rate` at each step."""
    x = v1.placeholder(tf.float32, [None], name="x")
    loss = v1.get_variable("w", initializer=0.0) * tf.reduce_mean(x)
    train_op = v1.train.GradientDescentOptimizer(rate).minimize(loss)
    return mt.Model(inputs={"x": x}, loss=loss, train_op=train_op)


def held_in_a_variable(rate=1.0, scale=1.0, resource=True, note=""):
    return descending(v1.Variable(rate * scale, False, name="rate", use_resource=resource) * 1)


def train(build, directory, last_step, hooks=(), options=None, **params):
    settings = config(directory, last_step=last_step, **(options or {}))
    trainer = mt.Trainer(build, settings, params=params, hooks=hooks)
    trainer.train(ONES)
    return trainer.variables()


@pytest.mark.parametrize("params", [{}, {"scale": 4.0}, {"resource": False}])
def test_a_rate_held_in_a_variable_follows_its_parameter(tmp_path, params):
    for last_step, rate in ((2, 1.0), (4, 0.25), (4, 8.0), (5, 1.0)):
        w = train(held_in_a_variable, tmp_path, last_step, rate=rate, **params)["w"]
    assert w == -3.5 * params.get("scale", 1)


def test_a_parameter_changed_between_calls_takes_effect_without_a_run_dir():
    trainer = mt.Trainer(held_in_a_variable, config(last_step=2))
    trainer.train(ONES)
    trainer.params["rate"], trainer.config = 0.25, config(last_step=4)
    trainer.train(ONES)
    assert trainer.variables()["w"] == -2.5


@pytest.mark.keras_3
def test_a_keras_optimisers_new_rate_takes_effect(tmp_path):
    def network():
        return keras.Sequential([keras.Input([1]), keras.layers.Dense(1, None, False, "zeros")])

    data = {"x": np.ones((16, 1), np.float32), "y": np.full((16, 1), 100, np.float32)}
    for last_step, rate in ((2, 1.0), (4, 0.25)):
        build = mt.Model.from_keras(network, loss="mae", optimizer=keras.optimizers.SGD(rate))
        trainer = mt.Trainer(build, config(tmp_path, last_step=last_step))
        trainer.train(data)
    assert trainer.keras_model().get_weights()[0].item() == 2.5


def test_an_array_parameter_takes_effect_and_one_that_may_be_random_is_refused(tmp_path):
    def build(weights, power=1):
        return descending(tf.reduce_sum(tf.Variable(np.float32(weights) ** power, False, name="k")))

    train(build, tmp_path, 1, weights=np.array([1, 2]))
    assert train(build, tmp_path, 2, weights=np.array([3, 4]))["w"] == -10
    with pytest.raises(mt.UsageError, match=r"variable k \(power: 1 -> 2\)"):
        train(build, tmp_path, 3, weights=np.array([3, 4]), power=2)


class Halves(mt.hooks.Hook):
    def begin(self):
        (rate,) = v1.global_variables("rate")
        self.fetches = rate.assign(rate / 2)


def test_a_rate_that_training_changed_is_kept_or_refused_but_never_reset(tmp_path):
    train(held_in_a_variable, tmp_path, 2, [Halves()])
    with pytest.raises(mt.UsageError, match=r"rate: 1.0 -> 0.1.*training has changed it"):
        train(held_in_a_variable, tmp_path, 3, rate=0.1)
    assert train(held_in_a_variable, tmp_path, 3, note="unrelated")["rate"] == 0.25


def test_an_initial_value_that_no_parameter_changed_is_restored_and_named(tmp_path, caplog):
    train(lambda: held_in_a_variable(0.7182818), tmp_path, 1)
    assert train(lambda: held_in_a_variable(0.1415926), tmp_path, 2)["rate"] == np.float32(
        0.7182818
    )
    assert "initial value of rate has changed" in caplog.text


def test_a_rate_that_a_flag_or_an_edit_changed_takes_effect(tmp_path):
    train(lambda: held_in_a_variable(0.1), tmp_path, 1)
    assert train(lambda: held_in_a_variable(3e-4), tmp_path, 2)["w"] == pytest.approx(-0.1003)


def test_a_new_rate_that_the_step_itself_decays_is_refused_by_train_and_check(tmp_path):
    def build(rate):
        held = v1.Variable(rate, False, name="rate")
        model = descending(held)
        with tf.control_dependencies([model.train_op]):
            return dataclasses.replace(model, train_op=held.assign(held.read_value() / 2))

    train(build, tmp_path, 2, rate=0.5)
    trainer = mt.Trainer(build, config(tmp_path, last_step=3), params={"rate": 0.1})
    for call in (trainer.check, trainer.train):
        with pytest.raises(mt.UsageError, match=r"rate: 0.5 -> 0.1.*training has changed it"):
            call(ONES)


def test_a_build_that_renames_its_variables_is_reused_only_if_it_computes_the_same():
    numbers, slope = itertools.count(), [0.5]

    def build():
        v1.Variable(0.0, False, name=f"layer_{next(numbers)}")
        return descending(tf.nn.leaky_relu(-1.0, slope[0]))

    trainer = mt.Trainer(build, config(last_step=0))
    trainer.train(ONES)
    trainer.check(ONES)
    slope[0] = 0.25
    with pytest.raises(mt.CheckpointError, match="layer_0"):
        trainer.check(ONES)


def test_a_checkpoint_without_initial_values_refuses_the_change_until_it_has_them(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        held_in_a_variable()
        step = v1.train.create_global_step()
        session.run(v1.global_variables_initializer())
        session.run(step.assign(1))
        v1.train.Saver().save(session, str(tmp_path / "model.ckpt"), 1)
    params = {"rate": 1.0, "scale": 1.0, "resource": True, "note": ""}
    mt.checkpoints.write_record(tmp_path, {"params": params})
    with pytest.raises(mt.UsageError, match="one more step with the earlier parameters"):
        train(held_in_a_variable, tmp_path, 3, scale=4.0)
    train(held_in_a_variable, tmp_path, 2)
    assert train(held_in_a_variable, tmp_path, 3, scale=4.0)["w"] == -5


def test_a_run_that_took_no_step_starts_from_its_new_settings(tmp_path):
    train(held_in_a_variable, tmp_path / "source", 3)
    train(held_in_a_variable, tmp_path / "run", 0)
    options = {"warm_start": tmp_path / "source"}
    assert train(held_in_a_variable, tmp_path / "run", 1, options=options)["w"] == -4


def test_a_run_that_has_counted_up_to_step_0_keeps_its_weights(tmp_path):
    def build(rate):
        v1.Variable(-2, False, name="global_step", dtype=tf.int64)
        return held_in_a_variable(rate)

    assert train(build, tmp_path, 0, rate=1.0)["w"] == -2
    assert train(build, tmp_path, 1, rate=0.25)["w"] == -2.25


@pytest.mark.parametrize("params", [{"rate": 0.25}, {"rate": 0.5, "scale": 0.5}])
def test_a_warm_start_keeps_the_new_rate_and_shows_its_report(tmp_path, params, capsys, caplog):
    train(held_in_a_variable, tmp_path, 3)
    values = train(held_in_a_variable, None, 1, options={"warm_start": tmp_path}, **params)
    assert values["w"] == -3.25
    assert "set by a parameter (1): rate" in capsys.readouterr().err and not caplog.text


def test_each_checkpoint_has_the_parameters_that_made_it(tmp_path):
    for last_step, rate in ((1, 1.0), (2, 0.5), (2, 8.0)):
        train(held_in_a_variable, tmp_path, last_step, rate=rate)
    saved = mt.checkpoints.list_checkpoints(tmp_path)
    assert [record.of(each)["params"]["rate"] for each in saved] == [1.0, 1.0, 0.5]


def test_an_older_checkpoint_keeps_its_parameters_through_later_changes(tmp_path):
    directory = shutil.copytree(ROOT / "tests/stored/format-1/arrays", tmp_path / "run")
    for last_step, dropout in ((10, 0.5), (11, 0.75)):
        settings = config(directory, last_step=last_step, seed=None, batch_size=3)
        mt.Trainer(programs.fed, settings, params={"dropout": dropout}).train(programs.DATA)
    best, latest = (mt.checkpoints.find_checkpoint(directory, w) for w in ("best", "latest"))
    assert [record.of(each)["params"]["dropout"] for each in (best, latest)] == [0.25, 0.75]


@pytest.mark.parametrize("name", ["run.json", "result.json"])
@pytest.mark.parametrize("content", ['{"mine": 1}', '{"format_version": 1}', "[]", "notes"])
def test_the_users_file_under_one_of_our_names_is_not_overwritten(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(mt.CheckpointError, match=f"{name} is damaged, or is not monitrain's"):
        train(held_in_a_variable, tmp_path, 1)
    assert (tmp_path / name).read_text() == content


def test_a_result_that_a_hook_wrote_is_not_overwritten(tmp_path):
    class Writes(mt.hooks.Hook):
        def end(self, session):
            (tmp_path / "result.json").write_text('{"mine": 1}')

    train(held_in_a_variable, tmp_path, 1, [Writes()])
    assert json.loads((tmp_path / "result.json").read_text()) == {"mine": 1}


def test_a_run_whose_checkpoints_are_all_gone_does_not_start_again(tmp_path):
    train(held_in_a_variable, tmp_path, 2)
    for path in [*tmp_path.glob("model.ckpt*"), tmp_path / "checkpoint", tmp_path / "result.json"]:
        path.unlink()
    with pytest.raises(mt.CheckpointError, match="put the checkpoints back"):
        train(held_in_a_variable, tmp_path, 3)


@pytest.mark.parametrize("kind", ["variables", "local_variables"])
def test_a_variable_initialised_from_a_placeholder_is_named(kind):
    def build():
        values = v1.placeholder(tf.float32, [], name="pretrained")
        return descending(v1.Variable(values, False, [kind]))

    with pytest.raises(mt.FeedError, match="pretrained"):
        mt.Trainer(build, config()).check(ONES)


def test_a_run_stays_in_its_directory_when_a_hook_leaves_the_working_one(tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    leaves = Acts(1, lambda: monkeypatch.chdir(elsewhere))
    mt.Trainer(held_in_a_variable, config("run", last_step=2), hooks=[leaves]).train(ONES)
    assert json.loads((tmp_path / "run/result.json").read_text())["step"] == 2
    assert not list(elsewhere.iterdir())
