import dataclasses
import json
import time

import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from tests.support import Asks, Sees, blobs, classifier, config, curve_steps, same_bits, saved_steps

v1 = tf.compat.v1
DATA = blobs(100)


def batches():
    return [{k: column[i : i + 16] for k, column in DATA.items()} for i in range(0, 100, 16)]


def reads_its_own_input():
    dataset = tf.data.Dataset.from_tensor_slices((DATA["x"], DATA["y"])).batch(16)
    x, y = v1.data.make_initializable_iterator(dataset).get_next()
    logits = x @ v1.get_variable("w", [4, 3])
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
    train_op = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
    return mt.Model(inputs={"x": x, "y": y}, train_op=train_op, loss=loss, outputs={"z": logits})


def test_it_learns_and_evaluates_what_it_predicts():
    trainer, held_out = mt.Trainer(classifier, config(epochs=10)), blobs(75, seed=1)
    result = trainer.train(DATA, eval_data=held_out)
    assert (result.step, result.stop_reason) == (70, "epochs")
    assert result.metrics == trainer.evaluate(held_out)
    guesses = trainer.predict({"x": held_out["x"]})["logits"].argmax(1)
    assert result.metrics["accuracy"] == pytest.approx(np.mean(guesses == held_out["y"]))
    assert result.metrics["accuracy"] > 0.8


def test_it_matches_a_stock_loop_bit_for_bit():
    with tf.Graph().as_default():
        v1.set_random_seed(5)
        model = classifier()
        with v1.train.MonitoredTrainingSession() as sess:
            for batch in batches() * 3:
                sess.run(model.train_op, {model.inputs[k]: v for k, v in batch.items()})
            expected = sess.run({v.op.name: v for v in v1.global_variables()})
    trainer = mt.Trainer(model, config(epochs=3, shuffle=False))
    trainer.train(DATA)
    assert same_bits(trainer.variables(), expected)
    assert not model.graph.finalized


KINDS = {
    "list": batches,
    "tuples": lambda: [(batch["x"], batch["y"]) for batch in batches()],
    "function": lambda: lambda: iter(batches()),
    "dataset": lambda: tf.data.Dataset.from_tensor_slices(DATA).batch(16),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_data_gives_the_same_result(kind):
    arrays, other = (mt.Trainer(classifier, config(epochs=2, shuffle=False)) for _ in range(2))
    assert other.train(KINDS[kind](), KINDS[kind]()).metrics == arrays.train(DATA, DATA).metrics
    assert same_bits(other.variables(), arrays.variables())
    assert same_bits(other.predict(KINDS[kind]()), arrays.predict(DATA))


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        (lambda: DATA, {}, (7, "end_of_data")),
        (lambda: DATA, {"last_step": 30}, (30, "last_step")),
        (lambda: DATA, {"last_step": 30, "epochs": 2}, (14, "epochs")),
        (lambda: DATA, {"last_step": 0}, (0, "last_step")),
        (lambda: DATA, {"epochs": 0}, (0, "epochs")),
        (lambda: iter(batches()), {"last_step": 30}, (7, "end_of_data")),
        (lambda: iter(batches()), {"epochs": 2}, (7, "end_of_data")),
        (batches, {"last_step": 30}, (30, "last_step")),
        (lambda: batches, {"last_step": 30}, (7, "end_of_data")),
    ],
)
def test_every_stop_has_its_reason(data, options, expected):
    result = mt.Trainer(classifier, config(**options)).train(data())
    assert (result.step, result.stop_reason) == expected


def test_a_hook_that_stops_is_named():
    class Quitter(v1.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            run_context.request_stop()

    result = mt.Trainer(classifier, config(), hooks=[Quitter()]).train(DATA)
    assert (result.step, result.stop_reason) == (1, "requested by Quitter")


def test_a_stock_stop_hook_makes_arrays_repeat():
    hooks = [v1.train.StopAtStepHook(last_step=20)]
    assert mt.Trainer(classifier, config(), hooks=hooks).train(DATA).step == 20


def test_a_graph_that_reads_its_own_input():
    trainer = mt.Trainer(reads_its_own_input, config(epochs=3))
    result = trainer.train(None, eval_data=DATA)
    assert (result.step, result.stop_reason) == (21, "epochs")
    for _ in range(2):
        assert trainer.evaluate(None) == pytest.approx(result.metrics)
    assert trainer.predict(None)["z"].shape == (100, 3)


def test_a_graph_fed_by_queue_runners():
    def build():
        item = v1.train.range_input_producer(5, num_epochs=2, shuffle=False).dequeue()
        total = v1.get_variable("total", initializer=0, use_resource=False)
        return mt.Model(inputs={}, train_op=total.assign_add(item), outputs={"item": item})

    trainer = mt.Trainer(build, config())
    assert (trainer.train().step, trainer.variables()["total"]) == (10, 20)
    for _ in range(2):
        assert trainer.predict()["item"].tolist() == [0, 1, 2, 3, 4] * 2


@pytest.mark.parametrize("resource", [True, False])
def test_the_trainer_advances_a_step_that_the_train_op_does_not(resource):
    params = {"advance": False, "resource": resource}
    trainer = mt.Trainer(classifier, config(last_step=9), params=params)
    assert trainer.train(DATA).step == trainer.variables()["global_step"] == 9


def test_a_step_that_advances_only_sometimes():
    def build():
        x = v1.placeholder(tf.float32, [None, 4])
        calls, step = v1.get_variable("calls", initializer=0), v1.train.get_global_step()
        due = tf.equal(calls.assign_add(1) % 3, 0)
        train_op = tf.cond(due, lambda: step.assign_add(1), step.read_value)
        return mt.Model(inputs={"x": x}, train_op=train_op)

    trainer = mt.Trainer(build, config(last_step=4))
    trainer.train({"x": DATA["x"]})
    assert trainer.variables()["calls"] == 12


def test_a_step_of_several_runs_is_one_step_with_a_batch_for_each_run():
    def build():
        x = v1.placeholder(tf.float32, [None])
        first, second = (v1.get_variable(name, initializer=0.0) for name in ("first", "second"))
        ops = [first.assign_add(x[0])] * 2 + [second.assign_add(x[0])]
        return mt.Model(inputs={"x": x}, train_op=mt.InOrder(ops))

    for hooks in ([Asks()], []):
        trainer = mt.Trainer(build, config(batch_size=1, shuffle=False, epochs=1), hooks=hooks)
        result = trainer.train({"x": np.arange(14.0)})
        assert (result.step, result.stop_reason) == (4, "epochs")
        assert [trainer.variables()[name] for name in ("first", "second")] == [40, 26]
        assert all(hook.asked == 4 for hook in hooks)


def test_everything_falls_on_its_own_step(tmp_path):
    def build():
        model = classifier()
        v1.summary.histogram("logits", model.outputs["logits"])
        return model

    options = {"save_every_steps": 20, "eval_every_steps": 25, "log_every_steps": 30}
    hook = Sees(every_steps=13, fetches="global_step/Read/ReadVariableOp:0")
    result = mt.Trainer(build, config(tmp_path, last_step=65, **options), hooks=[hook]).train(
        DATA, DATA
    )
    assert hook.seen == [(step, step) for step in (13, 26, 39, 52, 65)]
    assert saved_steps(tmp_path) == [0, 20, 40, 60, 65]
    assert curve_steps(tmp_path / "train", "loss") == [30, 60, 65]
    assert curve_steps(tmp_path / "train", "logits") == [30, 60, 65]
    assert curve_steps(tmp_path / "eval", "loss") == [25, 50, 65]
    assert [step for step, _ in result.history["eval/accuracy"]] == [25, 50, 65]
    (events,) = (tmp_path / "train").iterdir()
    assert any(event.graph_def for event in v1.train.summary_iterator(str(events)))


def test_evaluating_changes_no_weight():
    trainers = [
        mt.Trainer(classifier, config(last_step=30, eval_every_steps=4), params={"dropout": 0.5})
        for _ in range(2)
    ]
    trainers[0].train(DATA)
    trainers[1].train(DATA, eval_data=DATA)
    assert same_bits(*(trainer.variables() for trainer in trainers))


def test_streaming_metrics_and_values_for_evaluation():
    def build():
        model = classifier()
        scale = v1.placeholder(tf.float32, (), name="scale")
        metrics = {"seen": v1.metrics.mean(tf.cast(model.inputs["y"], tf.float32) * scale)}
        hooks = [mt.hooks.FeedHook({scale: 1.0}, eval_feeds={scale: 2.0})]
        return dataclasses.replace(model, metrics=metrics, hooks=hooks)

    trainer = mt.Trainer(build, config(last_step=2, log_every_steps=1, shuffle=False))
    history = trainer.train(DATA, DATA).history
    assert history["train/seen"] == [(1, DATA["y"][:16].mean()), (2, DATA["y"][16:32].mean())]
    assert trainer.evaluate(DATA)["seen"] == pytest.approx(2 * DATA["y"].mean())


def test_the_record_lets_a_new_trainer_predict_without_parameters(tmp_path, monkeypatch):
    def build(input_shape, num_classes, hidden=8):
        assert (input_shape, num_classes) == ((4,), 3)
        return classifier(hidden=hidden)

    monkeypatch.setenv("SECRET_TOKEN", "hunter2")
    trainer = mt.Trainer(build, config(tmp_path, seed=None), params={"hidden": 5})
    result = trainer.train(DATA)
    text = (tmp_path / "run.json").read_text()
    record = json.loads(text)
    assert record["format_version"] == 1
    assert record["params"]["hidden"] == 5
    assert record["config"]["seed"] == record["seed"] >= 0
    assert record["versions"]["tensorflow"] == tf.__version__
    assert "hunter2" not in text
    summary = {"step": 7, "stop_reason": "end_of_data", "metrics": result.metrics}
    assert json.loads((tmp_path / "result.json").read_text()) == summary
    assert same_bits(mt.Trainer(build, config(tmp_path)).predict(DATA), trainer.predict(DATA))


def test_no_run_dir_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mt.Trainer(classifier, config()).train(DATA, DATA)
    assert not list(tmp_path.iterdir())


def test_a_directory_with_no_run_is_not_evaluated_on_random_weights(tmp_path):
    with pytest.raises(mt.CheckpointError, match="no checkpoint"):
        mt.Trainer(classifier, config(tmp_path / "typo")).evaluate(DATA)


@pytest.mark.parametrize("prebuilt", [False, True])
def test_one_seed_gives_one_result_and_another_another(prebuilt):
    def weights(seed):
        with tf.Graph().as_default():
            build = classifier(dropout=0.5) if prebuilt else lambda: classifier(dropout=0.5)
        trainer = mt.Trainer(build, config(seed=seed, deterministic=True))
        trainer.train(DATA)
        return trainer.variables()

    assert same_bits(weights(1), weights(1))
    assert not same_bits(weights(1), weights(2))
    tf.random.uniform([1])  # Refused without a seed, had deterministic ops stayed on.


def test_a_log_gets_plain_lines(capsys):
    mt.Trainer(classifier, config(progress=True, last_step=10)).train(DATA, DATA)
    shown = capsys.readouterr().err
    assert "\x1b" not in shown
    assert "\r" not in shown
    for part in ("net/w1", "step 10/10", "steps/s", "eval/accuracy", "stopped: last_step"):
        assert part in shown


def test_a_terminal_gets_a_bar_with_rate_and_time_left(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    slow = Sees(every_steps=2)
    slow.after_run = lambda *_: time.sleep(0.15)
    settings = config(progress=True, last_step=8, log_every_steps=1)
    mt.Trainer(classifier, settings, hooks=[slow]).train(DATA)
    shown = capsys.readouterr().err
    for part in ("━", "steps/s", "left", "accuracy"):
        assert part in shown
