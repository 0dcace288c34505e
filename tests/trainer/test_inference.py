"""Evaluation and prediction use the model as it was trained, or say why they cannot."""

import dataclasses
import os

import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from tests.support import Acts, Sees, blobs, classifier, config, same_bits, saved_steps

v1 = tf.compat.v1
DATA = blobs(100)
ONES = {"x": np.ones(4, np.float32)}


def scaled(scale):
    """A model whose output is its input times `scale`."""
    x = v1.placeholder(tf.float32, [None], name="x")
    train_op = v1.get_variable("count", initializer=0.0).assign_add(1.0)
    y = x * scale
    return mt.Model(inputs={"x": x}, train_op=train_op, loss=tf.reduce_mean(y), outputs={"y": y})


def shaped(shape=tf.identity, scale=1.0):
    return scaled(shape(scale))


@pytest.mark.parametrize("collections", [["local_variables"], []])
def test_what_a_hook_loads_outside_the_checkpoint_is_loaded_again(tmp_path, collections):
    def build():
        table = v1.get_variable("table", initializer=0.0, trainable=False, collections=collections)

        class Loads(v1.train.SessionRunHook):
            def begin(self):
                self.load = table.assign(7.0)

            def after_create_session(self, session, coord):
                session.run(self.load)

        return dataclasses.replace(scaled(table), hooks=[Loads()])

    trainer = mt.Trainer(build, config(tmp_path))
    assert trainer.train(ONES, ONES).metrics == {"loss": 7}
    for each in (trainer, mt.Trainer(build, config(tmp_path))):
        assert each.predict(ONES)["y"][0] == each.evaluate(ONES)["loss"] == 7


def test_a_hooks_saved_state_reaches_its_evaluation_feeds(tmp_path):
    class Anneals(mt.hooks.Hook):
        def __init__(self, scale):
            feeds = {scale: lambda step: self.value}
            super().__init__(feeds=feeds, eval_feeds=feeds)
            self.value = 1.0

        def after_run(self, run_context, run_values):
            self.value *= 2

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            self.value = state["value"]

    def build():
        scale = v1.placeholder(tf.float32, ())
        return dataclasses.replace(scaled(scale), hooks=[Anneals(scale)])

    mt.Trainer(build, config(tmp_path, last_step=3)).train(ONES)
    assert mt.Trainer(build, config(tmp_path)).evaluate(ONES) == {"loss": 8}


def test_a_parameter_that_could_not_be_recorded_must_be_given_again(tmp_path):
    mt.Trainer(shaped, config(tmp_path), params={"shape": tf.negative}).train(ONES)
    with pytest.raises(mt.UsageError, match=r"shape was 'neg'"):
        mt.Trainer(shaped, config(tmp_path)).evaluate(ONES)
    again = mt.Trainer(shaped, config(tmp_path), params={"shape": tf.negative})
    assert again.evaluate(ONES) == {"loss": -1}


def test_recorded_parameters_outlast_a_check_an_idle_start_and_a_change_of_directory(tmp_path):
    for scale in (2.0, 3.0):
        mt.Trainer(shaped, config(tmp_path / str(scale)), params={"scale": scale}).train(ONES)
    trainer = mt.Trainer(shaped, config(tmp_path / "2.0"))
    for call in (trainer.check, trainer.train):
        call(ONES)
        assert trainer.evaluate(ONES) == {"loss": 2}
    trainer.config = config(tmp_path / "3.0")
    assert trainer.evaluate(ONES) == {"loss": 3}


def test_a_hook_may_predict_in_the_middle_of_training():
    stopper = Sees(every_steps=20)
    stopper.after_run = lambda *_: stopper.run.request_stop("mine")
    hooks = [Acts(5, lambda: trainer.predict(DATA)), stopper]
    trainer = mt.Trainer(classifier, config(last_step=100), hooks=hooks)
    result = trainer.train(DATA)
    assert (result.step, result.stop_reason) == (20, "mine")


def test_untrained_weights_can_be_evaluated_but_not_exported(tmp_path):
    trainer = mt.Trainer(shaped, config())
    assert trainer.evaluate({"x": [0.5, 1.5]}) == {"loss": 1}
    with pytest.raises(mt.CheckpointError, match="Train first"):
        trainer.export(tmp_path / "export")


def test_a_saver_made_before_some_variables_does_not_leave_them_out(tmp_path):
    def build():
        v1.add_to_collection(v1.GraphKeys.SAVERS, v1.train.Saver([v1.Variable(0.0, name="old")]))
        return classifier()

    trainer = mt.Trainer(build, config(tmp_path))
    trainer.train(DATA)
    assert "net/w1" in dict(tf.train.list_variables(str(tmp_path)))


def test_a_graph_that_has_been_through_a_session_and_has_grown_since(graph, tmp_path):
    v1.train.get_or_create_global_step()
    v1.train.MonitoredTrainingSession().close()
    settings = config(tmp_path, last_step=8, save_every_steps=1, keep_checkpoints=50)
    mt.Trainer(classifier(), settings).train(DATA)
    assert saved_steps(tmp_path) == list(range(9))


def test_a_built_model_may_be_checked_and_trained_again_and_again(graph):
    class Counts(mt.hooks.Hook):
        def begin(self):
            self.fetches = tf.Variable(0, trainable=False).assign_add(1)

    model, weights, sizes = classifier(), [], []
    for _ in range(3):
        trainer = mt.Trainer(model, config())
        trainer.train(DATA)
        weights.append(trainer.variables())
        sizes.append(len(graph.get_operations()))
    assert same_bits(weights[0], weights[2])
    assert sizes[2] - sizes[1] < 10
    trainer = mt.Trainer(model, config(), hooks=[Counts()])
    trainer.check(DATA)
    assert trainer.train(DATA).step == 7


def test_a_stop_hook_of_the_model_makes_arrays_repeat():
    def build():
        return dataclasses.replace(classifier(), hooks=[v1.train.StopAtStepHook(last_step=20)])

    assert mt.Trainer(build, config()).train(DATA).step == 20


def test_a_start_with_nothing_left_to_do_says_so(caplog):
    trainer = mt.Trainer(classifier, config())
    trainer.train(DATA)
    trainer.train(blobs(100, seed=1))
    assert "took no step" in caplog.text


@pytest.mark.parametrize("wrong", [{"config": {"epochs": 1}}, {"hooks": Sees()}])
def test_an_argument_of_the_wrong_kind_is_named(wrong):
    with pytest.raises(mt.UsageError, match=next(iter(wrong))):
        mt.Trainer(classifier, **wrong)


def test_a_variable_that_starts_from_a_placeholder_is_named():
    def build():
        return scaled(v1.Variable(v1.placeholder(tf.float32, (), name="start")))

    with pytest.raises(mt.MissingFeedError, match=r"(?s)start:0.*initialis"):
        mt.Trainer(build, config()).train(ONES)


def test_each_checkpoint_is_used_with_the_parameters_that_made_it(tmp_path):
    for step, scale in ((1, 2.0), (2, 3.0)):
        trainer = mt.Trainer(shaped, config(tmp_path, last_step=step), params={"scale": scale})
        trainer.train(ONES)
    repeated = mt.Trainer(shaped, config(tmp_path), params={"scale": 3.0})
    for each in (trainer, repeated, mt.Trainer(shaped, config(tmp_path))):
        assert [each.evaluate(ONES, checkpoint=step)["loss"] for step in (1, 2, 1)] == [2, 3, 2]
    overruled = mt.Trainer(shaped, config(tmp_path), params={"scale": 7.0})
    assert overruled.evaluate(ONES, checkpoint=1) == {"loss": 7}


def test_a_reader_sees_the_run_that_is_there_now(tmp_path):
    def build(**options):
        return scaled(options["scale"] * v1.get_variable("w", initializer=options["start"]))

    def train(name, **params):
        trainer = mt.Trainer(build, config(tmp_path / name), params=params)
        trainer.train(ONES)
        return trainer

    readers = [train("run", scale=1.0, start=1.0), mt.Trainer(build, config(tmp_path / "run"))]
    assert [reader.evaluate(ONES)["loss"] for reader in readers] == [1, 1]
    train("other", scale=2.0, start=3.0)
    for path in (tmp_path / "other").glob("*.*"):
        old = tmp_path / "run" / path.name
        times = old.stat()
        path.replace(old)
        os.utime(old, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert [reader.evaluate(ONES)["loss"] for reader in readers] == [6, 6]
