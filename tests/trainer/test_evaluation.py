"""Evaluation sets, averaged weights, input inside the graph and carried state."""

import dataclasses
import itertools

import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from monitrain.trainer.following import follow
from tests.support import config, curve_steps, same_bits

v1 = tf.compat.v1
ONES, THREES = ({"x": np.full(4, value, np.float32)} for value in (1, 3))


def with_v1_control_flow(function):
    def call(*args):
        v1.disable_control_flow_v2()
        try:
            return function(*args)
        finally:
            v1.enable_control_flow_v2()

    return call


def regression(x=None, resource=True, decay=None):
    """After n steps on ones, `w` is 1 - 0.5 ** n."""
    x = v1.placeholder(tf.float32, [None], name="x") if x is None else x
    with v1.variable_scope("net", use_resource=resource):
        w = v1.get_variable("w", initializer=0.0)
        loss = tf.reduce_mean((x - w) ** 2)
        train_op = v1.train.GradientDescentOptimizer(0.25).minimize(loss)
        if decay:
            with tf.control_dependencies([train_op]):
                apply = v1.train.ExponentialMovingAverage(decay).apply
                train_op = (apply if resource else with_v1_control_flow(apply))([w])
    inputs = {"x": x} if x.op.type == "Placeholder" else {}
    return mt.Model(inputs=inputs, train_op=train_op, loss=loss, outputs={"y": x * w})


def test_several_sets_reach_the_result_tensorboard_and_the_best_checkpoint(tmp_path):
    def train(last_step):
        settings = config(tmp_path, last_step=last_step, eval_every_steps=1)
        trainer = mt.Trainer(regression, settings, hooks=[mt.hooks.KeepBestHook("test/loss")])
        sets = {"val": ONES, "test": iter([{"x": [0.75]}])}
        trainer.check(ONES, sets)
        return trainer, trainer.train(ONES, sets)

    train(1)
    trainer, result = train(3)
    assert result.metrics == {"val/loss": 1 / 64, "test/loss": 1 / 64}
    assert result.history["test/loss"] == [(1, 1 / 16), (2, 0), (3, 1 / 64)]
    assert (
        curve_steps(tmp_path / "val", "loss") == curve_steps(tmp_path / "test", "loss") == [1, 2, 3]
    )
    sets = {"val": ONES, "test": lambda: [THREES]}
    assert trainer.evaluate(sets, checkpoint="best") == {"val/loss": 1 / 16, "test/loss": 2.25**2}
    assert follow(trainer, sets).history["val/loss"] == [(3, 1 / 64)]
    assert curve_steps(tmp_path / "evaluator" / "test", "loss") == [3]


@pytest.mark.parametrize(
    ("sets", "problem"),
    [
        ({"train": ONES}, "cannot be called 'train'"),
        ({"../up": ONES}, "cannot be called"),
        ({"val": ONES, "Val": ONES}, "cannot be called 'Val'"),
        ({"val": ONES, "test": {"z": ONES["x"]}}, "evaluation data 'test'"),
    ],
)
def test_a_bad_set_is_named_before_the_first_step(tmp_path, sets, problem):
    with pytest.raises(mt.UsageError, match=problem):
        mt.Trainer(regression, config(tmp_path)).train(ONES, sets)
    assert not mt.checkpoints.list_checkpoints(tmp_path)


def test_nested_inputs_are_not_taken_for_sets():
    def build():
        model = regression()
        return dataclasses.replace(model, inputs={"features": dict(model.inputs)})

    data = {"features": ONES}
    assert mt.Trainer(build, config()).train(data, data).metrics == {"loss": 0.25}


@pytest.mark.parametrize("resource", [True, False])
def test_averaged_weights_are_used_on_request_and_training_is_untouched(tmp_path, resource, caplog):
    def trained(name, *stops, **options):
        for stop in stops:
            settings = config(tmp_path / name, last_step=stop, eval_every_steps=1, **options)
            trainer = mt.Trainer(regression, settings, params={"resource": resource, "decay": 0.5})
            result = trainer.train(ONES, ONES)
        return trainer, result.metrics

    averaged, metrics = trained("averaged", 1, 2, eval_averages=True)
    assert metrics == averaged.evaluate(ONES) == {"loss": 0.25}  # The average is 0.5 by now.
    assert "moving averages" not in caplog.text
    plain, metrics = trained("plain", 2)
    assert "eval_averages=True" in caplog.text
    assert metrics == plain.evaluate(ONES) == averaged.evaluate(ONES, averages=False)
    assert "--averages" in caplog.text
    assert plain.predict(ONES, averages=True)["y"][0] == 0.5
    served = tf.saved_model.load(plain.export(tmp_path / "export", averages=True))
    assert served.signatures["serving_default"](x=tf.ones(1))["y"] == 0.5
    assert plain.predict(ONES)["y"][0] == 0.75
    assert same_bits(plain.variables(), averaged.variables())


def test_averages_that_the_graph_lacks_are_refused_by_check():
    with pytest.raises(mt.UsageError, match="keeps none"):
        mt.Trainer(regression, config(eval_averages=True)).check(ONES, ONES)


def reading(held_out, make_iterator=v1.data.make_initializable_iterator):
    """A model with a tower for training and one for evaluation, each with its own iterator."""

    def build():
        ones = tf.data.Dataset.from_tensors(ONES["x"]).repeat()
        model = regression(make_iterator(ones).get_next())
        (w,) = v1.trainable_variables()
        loss = tf.reduce_mean(make_iterator(held_out()).get_next() * w)
        return dataclasses.replace(model, loss=loss, train_loss=model.loss)

    return build


def five():
    return tf.data.Dataset.range(5, output_type=tf.float32).batch(2)


ITERATORS = [v1.data.make_initializable_iterator, v1.data.make_one_shot_iterator]


@pytest.mark.parametrize("make_iterator", ITERATORS)
def test_scheduled_evaluation_reads_its_own_iterator_from_the_start(tmp_path, make_iterator):
    for last_step in (1, 3):
        settings = config(tmp_path, last_step=last_step, eval_every_steps=1)
        trainer = mt.Trainer(reading(five, make_iterator), settings)
        result = trainer.train()
    assert result.history["eval/loss"] == [(1, 1), (2, 1.5), (3, 1.75)]
    assert result.metrics == trainer.evaluate() == trainer.evaluate() == {"loss": 1.75}


@pytest.mark.parametrize("make_iterator", ITERATORS)
def test_endless_input_in_the_graph_asks_for_a_limit(make_iterator):
    build = reading(lambda: five().repeat().prefetch(1), make_iterator)
    trainer = mt.Trainer(build, config(last_step=1, eval_every_steps=1))
    with pytest.raises(mt.UsageError, match="eval_max_batches"):
        trainer.check()
    with pytest.raises(mt.UsageError, match="max_batches"):
        trainer.evaluate()
    trainer.config = dataclasses.replace(trainer.config, eval_max_batches=1)
    assert trainer.train().metrics == {"loss": 0.25}


def test_endless_python_data_takes_a_limit_or_says_that_it_is_still_going(monkeypatch, caplog):
    trainer = mt.Trainer(regression, config(eval_max_batches=3))
    assert trainer.train(ONES, itertools.repeat(ONES)).metrics == {"loss": 0.25}
    assert not caplog.text
    monkeypatch.setattr("monitrain.runtime.evaluation.batches._QUIET_SECS", 0)
    trainer.evaluate(batch for batch in [ONES])
    assert "max_batches" in caplog.text


def test_evaluation_data_is_fed_in_place_of_the_training_iterator():
    def build():
        x = v1.data.make_one_shot_iterator(
            tf.data.Dataset.from_tensors(ONES["x"]).repeat(2)
        ).get_next()
        return dataclasses.replace(regression(x), inputs={"x": x})

    result = mt.Trainer(build, config(eval_every_steps=1)).train(None, THREES)
    assert result.history["eval/loss"] == [(1, 2.5**2), (2, 2.25**2)]


def test_an_endless_queue_gives_each_evaluation_its_next_batches():
    def build():
        model, numbers = regression(), v1.train.input_producer([1.0, 2.0, 3.0], shuffle=False)
        return dataclasses.replace(model, loss=numbers.dequeue(), train_loss=model.loss)

    with pytest.raises(mt.UsageError, match="repeats for ever"):
        mt.Trainer(build, config(eval_every_steps=1)).check(ONES)
    trainer = mt.Trainer(build, config(last_step=2, eval_every_steps=1, eval_max_batches=2))
    assert trainer.train(ONES).history["eval/loss"] == [(1, 1.5), (2, 2)]
    assert trainer.evaluate(max_batches=3) == trainer.evaluate(max_batches=3) == {"loss": 2}


def test_an_evaluation_of_the_training_iterator_is_refused():
    def build():
        return regression(v1.data.make_one_shot_iterator(five()).get_next())

    with pytest.raises(mt.UsageError, match="use up training batches"):
        mt.Trainer(build, config(), hooks=[mt.hooks.EvalHook()]).check()


def test_a_generator_of_evaluation_data_is_first_called_when_the_weights_are_ready():
    hook = mt.hooks.Hook()

    def on_policy():
        yield {"x": [hook.run.session.run("net/w/Read/ReadVariableOp:0") + 2]}

    assert (
        mt.Trainer(regression, config(), hooks=[hook]).train(ONES, on_policy).metrics["loss"] == 4
    )


def test_state_is_carried_from_batch_to_batch_and_starts_afresh_each_time():
    def build():
        x = v1.placeholder(tf.float32, [None], name="x")
        initial = (tf.zeros_like(x), tf.zeros_like(x))
        final = (initial[0] + x, initial[1] + 1)
        hook = mt.hooks.Hook(eval_carry={initial: final})
        parts = {"loss": tf.reduce_mean(final[0]), "outputs": {"n": final[1]}, "hooks": [hook]}
        return mt.Model(inputs={"x": x}, train_op=tf.no_op(), **parts)

    data = {"x": np.ones(5)}
    trainer = mt.Trainer(build, config(batch_size=2, eval_every_steps=2))
    assert trainer.train(data, data).history["eval/loss"] == [(2, 1.8), (3, 1.8)]
    assert trainer.evaluate(data) == {"loss": 1.8}
    assert trainer.predict(data)["n"].tolist() == [1, 1, 2, 2, 3]


def with_metrics(log_every_steps, make_metrics, eval_data=None):
    """A loss that moves a baseline, as in REINFORCE."""

    def build():
        x = v1.placeholder(tf.float32, [None], name="x")
        baseline = v1.get_variable("baseline", initializer=0.0, trainable=False)
        update = baseline.assign(0.5 * baseline + 0.5 * tf.reduce_mean(x))
        loss = (v1.get_variable("w", initializer=0.0) - tf.stop_gradient(update)) ** 2
        train_op = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        metrics = make_metrics(x, baseline, update)
        return mt.Model(inputs={"x": x}, train_op=train_op, loss=loss, metrics=metrics)

    trainer = mt.Trainer(build, config(last_step=6, log_every_steps=log_every_steps))
    return trainer, trainer.train(ONES, eval_data)


def test_logging_and_evaluating_change_nothing_and_logs_do_not_depend_on_the_interval():
    def metrics(x, baseline, update):
        count = v1.get_variable("count", initializer=0.0, trainable=False)
        return {
            "baseline": (baseline.read_value(), update),
            "mean": v1.metrics.mean(x),
            "bumps": baseline.assign_add(1.0),
            "counts": count.assign_add(1.0),
        }

    (often, logged), (seldom, few) = with_metrics(1, metrics, ONES), with_metrics(3, metrics)
    assert same_bits(often.variables(), seldom.variables())
    assert often.variables()["baseline"] == 1 - 0.5**6
    assert sorted(few.history) == ["train/baseline", "train/loss", "train/mean"]
    assert all(set(points) <= set(logged.history[name]) for name, points in few.history.items())
    notes = "\n".join(seldom.check(ONES).notes)
    assert "'bumps' is not logged" in notes and "'counts' is not logged" in notes


def test_evaluation_does_not_reset_a_variable_of_the_model():
    trainer, _ = with_metrics(None, lambda x, b, update: {"baseline": (b.read_value(), update)})
    assert trainer.evaluate(ONES)["baseline"] == 1 - 0.5**7


def test_an_evaluation_that_would_fill_a_queue_of_training_is_refused():
    def build():
        model, queue = regression(), tf.queue.FIFOQueue(9, tf.float32)
        with tf.control_dependencies([queue.enqueue(1.0)]):
            metrics = {"m": tf.identity(model.loss)}
        return dataclasses.replace(model, train_op=[model.train_op, queue.size()], metrics=metrics)

    with pytest.raises(mt.UsageError, match="cannot be put back"):
        mt.Trainer(build, config()).check(ONES, ONES)


NOISE = {
    "op": lambda x: tf.random.normal(tf.shape(x)),
    "generator": lambda x: tf.random.Generator.from_seed(1).normal(tf.shape(x)),
}


@pytest.mark.parametrize("noise", NOISE)
def test_predictions_draw_new_noise_and_all_else_repeats(noise):
    def build():
        x = v1.placeholder(tf.float32, [None], name="x")
        return dataclasses.replace(regression(x + NOISE[noise](x)), inputs={"x": x})

    def calls(eval_data):
        trainer = mt.Trainer(build, config(last_step=3, eval_every_steps=1))
        trainer.train(ONES, eval_data)
        first, loss = trainer.predict(ONES)["y"].tolist(), trainer.evaluate(ONES)
        trainer.close()
        second = trainer.predict(ONES)["y"].tolist()
        assert first != second and trainer.evaluate(ONES) == loss
        return first, second, loss

    assert calls(ONES) == calls(None)


def test_an_output_that_needs_no_input_is_sampled():
    def build():
        return dataclasses.replace(regression(), outputs={"fake": tf.random.normal([2])})

    trainer = mt.Trainer(build, config())
    assert trainer.predict()["fake"].shape == (2,)
    assert len(set(trainer.predict(max_batches=3)["fake"])) == 6
    with pytest.raises(mt.MissingFeedError, match="x:0"):
        trainer.evaluate()


def test_mirrored_variables_are_evaluated_and_put_back():
    def build():
        x = v1.placeholder(tf.float32, [None], name="x")
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            count = tf.Variable(0.0, name="count")
            train_op = tf.group([part.assign_add(1.0) for part in count.values])
        loss = tf.reduce_mean(x) * count.values[1].assign_add(10.0)
        return mt.Model(inputs={"x": x}, train_op=train_op, loss=loss, train_loss=tf.zeros(()))

    devices = v1.ConfigProto(device_count={"CPU": 2})
    trainer = mt.Trainer(build, config(last_step=2, eval_every_steps=1), session_config=devices)
    assert trainer.train(ONES, ONES).metrics == trainer.evaluate(ONES) == {"loss": 12}
    assert trainer.variables()["count"] == 2


def test_the_session_config_reaches_the_sessions_that_read_evaluation_data(graph, monkeypatch):
    threads, init = [], v1.Session.__init__

    def noting(self, target="", graph=None, config=None):
        threads.append(config.intra_op_parallelism_threads)
        init(self, target, graph, config)

    monkeypatch.setattr(v1.Session, "__init__", noting)
    data, options = (
        tf.data.Dataset.from_tensors(ONES),
        v1.ConfigProto(intra_op_parallelism_threads=2),
    )
    trainer = mt.Trainer(regression(), config(), session_config=options)
    assert trainer.train(ONES, data).metrics == trainer.evaluate(data) == {"loss": 0.25}
    assert len(threads) > 3 and set(threads) == {2}
