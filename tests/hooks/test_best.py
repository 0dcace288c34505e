import functools

import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from tests.support import Sees, blobs, classifier, config, counter, same_bits, saved_steps

v1 = tf.compat.v1
ONES = {"x": np.ones(16, np.float32)}


def overshoots():
    """Its weight is the step, and its loss is least at step 30."""
    x = v1.placeholder(tf.float32, [None], name="x")
    w = v1.get_variable("w", initializer=0.0)
    loss = tf.abs(w - 30 * tf.reduce_mean(x))
    return mt.Model(inputs={"x": x}, train_op=w.assign_add(1.0), loss=loss, outputs={"y": w * x})


def trainer(run_dir, hooks, last_step=200, **options):
    settings = config(run_dir, last_step=last_step, eval_every_steps=10, **options)
    return mt.Trainer(overshoots, settings, hooks=hooks)


@pytest.mark.parametrize("on_disk", [True, False])
def test_the_best_outlives_rotation_and_can_be_chosen(tmp_path, on_disk):
    run = trainer(
        tmp_path if on_disk else None,
        [mt.hooks.KeepBestHook("loss")],
        save_every_steps=10,
        keep_checkpoints=2,
    )
    run.train(ONES, ONES)
    assert run.evaluate(ONES, checkpoint="best") == {"loss": 0}
    assert run.predict(ONES, checkpoint="best")["y"][0] == 30
    assert run.variables()["w"] == 200
    assert not on_disk or {30, 200} <= set(saved_steps(tmp_path))


def test_best_and_patience_survive_a_resume(tmp_path):
    def hooks():
        return [mt.hooks.KeepBestHook(), mt.hooks.EarlyStoppingHook(patience=4)]

    assert trainer(tmp_path, hooks(), last_step=50).train(ONES, ONES).stop_reason == "last_step"
    for _ in range(2):  # A run that stopped early stays stopped.
        run = trainer(tmp_path, hooks())
        result = run.train(ONES, ONES)
        assert (result.step, result.stop_reason) == (70, "early_stopping")
        assert run.variables(checkpoint="best")["w"] == 30


def test_a_misspelt_metric_is_refused_at_step_0():
    run = trainer(None, [mt.hooks.EarlyStoppingHook("losss")])
    for call in (run.check, run.train):
        with pytest.raises(mt.UsageError, match="Did you mean 'loss'"):
            call(ONES, ONES)
    assert run.variables()["w"] == 0


def test_a_name_that_tells_no_direction_needs_a_mode():
    with pytest.raises(mt.UsageError, match="mode="):
        mt.hooks.KeepBestHook("spread")


def test_early_stopping_follows_a_hook_listed_beside_it(graph, host):
    net = counter()
    x = v1.placeholder(tf.float32, [None])
    loss = tf.abs(net.total - tf.reduce_mean(x))
    hooks = [
        mt.hooks.EvalHook({"loss": loss}, {x: [3.0]}, every_steps=1),
        mt.hooks.EarlyStoppingHook(patience=2),
    ]
    steps = 0
    with host(hooks) as sess:
        while not sess.should_stop() and steps < 20:
            sess.run(net.train_op, {net.x: 1.0})
            steps += 1
    assert steps == 5


def with_rate(make_hook):
    def build():
        rate = v1.placeholder(tf.float32, (), name="rate")
        model = classifier(learning_rate=rate)
        return mt.Model(**{**vars(model), "hooks": [make_hook(rate)]})

    return build


def test_a_schedule_feeds_each_step_its_own_rate():
    build = with_rate(lambda rate: mt.hooks.LearningRateHook(rate, lambda step: 0.1 / (1 + step)))
    seen = Sees(every_steps=20, fetches="rate:0")
    fast = mt.Trainer(build, config(last_step=40, log_every_steps=20), hooks=[seen])
    plain = mt.Trainer(build, config(last_step=40, fast=False))
    history = fast.train(blobs()).history
    plain.train(blobs())
    assert history["learning_rate"] == [(20, 0.1 / 20), (40, 0.1 / 40)]
    assert seen.seen == [(20, np.float32(0.1 / 20)), (40, np.float32(0.1 / 40))]
    assert same_bits(fast.variables(), plain.variables())


def test_the_rate_falls_on_a_plateau_and_stays_fallen_after_a_resume(tmp_path):
    def hook(rate):
        return mt.hooks.ReduceOnPlateauHook(rate, 0.1, factor=0.5, patience=2, min_delta=10)

    for last_step in (30, 60):
        settings = config(tmp_path, last_step=last_step, eval_every_steps=10)
        history = mt.Trainer(with_rate(hook), settings).train(blobs(), blobs()).history
    assert [rate for _, rate in history["learning_rate"]] == [0.1, 0.1, 0.05, 0.05, 0.025, 0.025]


def best_weight(directory):
    prefix = mt.checkpoints.find_checkpoint(directory, "best").prefix
    return dict(mt.checkpoints.read_variables(prefix))["w"]


def start(directory, last_step, hook=mt.hooks.KeepBestHook, eval_data=ONES, data=ONES):
    options = {"save_every_steps": 10, "keep_checkpoints": 1, "log_every_steps": 10}
    trainer(directory, [hook()], last_step, **options).train(data, eval_data)


@pytest.mark.parametrize("between", [{"hook": mt.hooks.Hook}, {"eval_data": None}])
def test_the_best_outlives_a_start_that_cannot_judge(tmp_path, between):
    start(tmp_path, 40, eval_data={"x": ONES["x"] * 1.1})
    start(tmp_path, 70, data={"x": ONES["x"] * 2.3}, **between)
    start(tmp_path, 100)
    assert best_weight(tmp_path) == 30


def test_the_best_by_an_earlier_metric_is_kept_and_the_new_one_takes_effect(tmp_path, caplog):
    start(tmp_path, 40)
    start(tmp_path, 70, lambda: mt.hooks.KeepBestHook(mode="max"))
    assert (best_weight(tmp_path), best_weight(tmp_path / "kept")) == (70, 30)
    assert "earlier best is kept" in caplog.text


def test_the_best_outlives_going_back_to_before_it(tmp_path):
    trainer(tmp_path, [mt.hooks.KeepBestHook()], 40).train(ONES, ONES)
    v1.train.update_checkpoint_state(str(tmp_path), "model.ckpt-10")
    start(tmp_path, 60, eval_data={"x": ONES["x"] * 1.5})
    assert best_weight(tmp_path) == 30


def test_patience_is_not_counted_against_another_series(tmp_path):
    def hooks():
        return [mt.hooks.EarlyStoppingHook(patience=2)]

    trainer(tmp_path, hooks(), 30).train(ONES, ONES)
    result = trainer(tmp_path, hooks(), 60, log_every_steps=10).train({"x": ONES["x"] * 10})
    assert result.stop_reason == "last_step"


def test_a_new_initial_rate_takes_effect_on_a_resume(tmp_path):
    for last_step, initial in ((30, 0.1), (50, 0.4)):
        options = {"initial": initial, "factor": 0.5, "patience": 2, "min_delta": 10}
        build = with_rate(functools.partial(mt.hooks.ReduceOnPlateauHook, **options))
        settings = config(tmp_path, last_step=last_step, eval_every_steps=10)
        history = mt.Trainer(build, settings).train(blobs(), blobs()).history
    assert [rate for _, rate in history["learning_rate"]] == [0.1, 0.1, 0.05, 0.4, 0.2]
