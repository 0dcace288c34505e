"""The Trainer computes what a plain `Session.run` loop computes."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from tests.support import Acts, Asks, blobs, classifier, config, same_bits, saved_steps

v1 = tf.compat.v1


@pytest.mark.parametrize("compiled", [False, True])
def test_a_generator_sees_the_weights_of_the_step_before(compiled, tmp_path, monkeypatch):
    monkeypatch.setattr("monitrain.compiler.plan._SECS_SAVED_PER_OP", 1.0)  # Compiles single steps.
    keeper, lags = mt.hooks.Hook(every_steps=10**9), []

    def rollouts():  # It cannot even start before there is a session.
        step = keeper.run.session.graph.get_collection("global_step")[0]
        for number in itertools.count(keeper.run.step):
            lags.append(number - keeper.run.session.run(step))
            yield blobs(16)

    first = mt.Trainer(classifier, config()).check(blobs()).plan.first_step if compiled else 0
    for last_step in (first + 10, first + 20):
        options = config(tmp_path, last_step=last_step)
        result = mt.Trainer(classifier, options, hooks=[keeper]).train(rollouts())
    assert result.path == ("xla" if compiled else "step")
    assert (len(lags), set(lags)) == (first + 20, {0})


def accumulating(graph_input=False):
    if graph_input:
        index = v1.data.make_one_shot_iterator(tf.data.Dataset.range(8).batch(1)).get_next()
    else:
        index = v1.placeholder(tf.int64, [None])
    seen = v1.get_variable("seen", initializer=tf.zeros(8), trainable=False)
    total = v1.get_variable("total", initializer=0.0, trainable=False)
    loss = tf.reduce_mean(tf.cast(index, tf.float32))
    add = tf.group(total.assign_add(loss), v1.scatter_add(seen, index, [1.0]))
    apply = v1.get_variable("w", initializer=0.0).assign_add(total)
    train_op = mt.InOrder([total.assign(0.0).op, add, add, apply.op])
    return mt.Model(inputs={} if graph_input else {"i": index}, train_op=train_op, loss=loss)


@pytest.mark.parametrize("graph_input", [False, True])
def test_in_order_draws_a_batch_only_for_a_run_that_reads_one(graph_input):
    options = config(epochs=2, batch_size=1, shuffle=False, log_every_steps=1)
    trainer = mt.Trainer(accumulating, options, params={"graph_input": graph_input})
    result = trainer.train(None if graph_input else {"i": np.arange(8)})
    assert [loss for _, loss in result.history["train/loss"]] == [1, 3, 5, 7] * 2
    assert (list(trainer.variables()["seen"]), trainer.variables()["w"]) == ([2] * 8, 56)


def test_layers_numbered_by_a_counter_keep_their_names_through_check_and_train(tmp_path):
    numbers = itertools.count(1)

    def build():
        x = v1.placeholder(tf.float32, [None, 4])
        loss = tf.reduce_mean(x * v1.get_variable(f"layer_{next(numbers)}/w", [4]))
        train_op = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        return mt.Model(inputs={"x": x}, loss=loss, train_op=train_op)

    data, trainer = {"x": blobs()["x"]}, mt.Trainer(build, config(tmp_path, last_step=3))
    trainer.check(data)
    trainer.train(data)
    trainer.train(data)
    assert "layer_1/w" in dict(tf.train.list_variables(str(tmp_path)))


def test_nan_stops_quietly_if_the_hook_says_so(tmp_path):
    def build():
        x = v1.placeholder(tf.float32, [None])
        loss = tf.reduce_mean(x * v1.get_variable("w", initializer=1.0))
        train_op = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        hooks = [v1.train.NanTensorHook(loss, fail_on_nan_loss=False)]
        return mt.Model(inputs={"x": x}, loss=loss, train_op=train_op, hooks=hooks)

    options = config(tmp_path, batch_size=1, shuffle=False, save_every_steps=2)
    trainer = mt.Trainer(build, options)
    result = trainer.train({"x": np.array([1, 1, 1, np.nan, 1, 1])})
    assert (result.step, result.stop_reason) == (4, "requested by NanTensorHook")
    assert saved_steps(tmp_path) == [0, 2]


def test_a_hook_sees_only_the_documented_view():
    hook = mt.hooks.Hook(every_steps=5)
    mt.Trainer(classifier, config(last_step=1), hooks=[hook]).train(blobs())
    documented = {"step", "model", "directory", "session", "log", "metrics", "request_stop"}
    assert {name for name in dir(hook.run) if not name.startswith("_")} == documented
    assert not hasattr(hook.run, "state")
    with pytest.raises(AttributeError):
        hook.run.step = 7


@pytest.mark.parametrize(
    ("options", "hooks", "path"),
    [
        ({"last_step": 50}, [], "loop"),
        ({"last_step": 2}, [], "step"),
        ({"last_step": 50, "log_every_steps": 1}, [], "step"),
        ({"last_step": 50, "fast": False}, [], "step"),
        ({"last_step": 50}, [Asks()], "step"),
        ({"last_step": 2500}, [], "xla"),
    ],
)
def test_check_names_the_path_that_runs(options, hooks, path):
    trainer = mt.Trainer(classifier, config(**options), hooks=hooks)
    assert trainer.check(blobs()).plan.path == trainer.train(blobs()).path == path


def test_a_hook_that_fetches_the_train_op_changes_no_bit_of_a_compiled_run():
    class FetchesUpdate(mt.hooks.Hook):
        def begin(self):
            self.fetches = [self.run.model.train_op, self.run.model.outputs["logits"]]

    def weights(*hooks):
        trainer = mt.Trainer(classifier, config(last_step=2500), hooks=hooks)
        assert trainer.train(blobs()).path == "xla"
        return trainer.variables()

    assert same_bits(weights(), weights(FetchesUpdate(every_steps=7)))


@pytest.mark.parametrize(("name", "of_loss"), [("running_mean", True), ("baseline", False)])
def test_an_average_that_normalises_nothing_is_named_and_left(name, of_loss, caplog):
    def build():
        x = v1.placeholder(tf.float32, [None, 4])
        loss = tf.reduce_mean(x * v1.get_variable("w", initializer=1.0))
        average = v1.get_variable(name, initializer=0.0, trainable=False)
        value = loss if of_loss else tf.nn.moments(x, [0, 1])[0]
        v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, average.assign_add(0.1 * (value - average)))
        train_op = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        return mt.Model(inputs={"x": x}, train_op=train_op, loss=loss)

    trainer = mt.Trainer(build, config(last_step=2))
    trainer.train({"x": blobs()["x"]})
    assert trainer.variables()[name] == 0
    assert f"UPDATE_OPS that update {name}" in caplog.text


def test_a_recovery_at_the_last_step_trains_up_to_it_again():
    failures = [tf.errors.UnavailableError(None, None, "The server went away.")]

    def fail_once():
        if failures:
            raise failures.pop()

    options = config(last_step=5, save_every_steps=3)
    result = mt.Trainer(classifier, options, hooks=[Acts(5, fail_once)]).train(blobs())
    assert (result.step, result.stop_reason, failures) == (5, "last_step", [])


def test_logging_does_not_use_up_a_python_source_that_training_reads():
    def build():
        numbers = itertools.count(1)
        first, second = (v1.py_func(numbers.__next__, [], tf.int64) for _ in range(2))
        total = v1.get_variable("total", initializer=np.int64(0))
        return mt.Model(inputs={}, train_op=total.assign_add(first), metrics={"next": second})

    trainer = mt.Trainer(build, config(last_step=4, log_every_steps=1))
    trainer.train(None)
    assert trainer.variables()["total"] == 1 + 2 + 3 + 4
