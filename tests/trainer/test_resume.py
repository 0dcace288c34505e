"""Steps across any number of stops give what they give in one go."""

import os
import signal
import threading
import time

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import monitrain as mt
from tests.support import (
    Acts,
    Sees,
    blobs,
    classifier,
    config,
    curve_steps,
    raises,
    same_bits,
    saved_steps,
    start_python,
)

v1 = tf.compat.v1
DATA = blobs(100)


class Crash(Exception):
    pass


def shuffled():
    return tf.data.Dataset.from_tensor_slices(DATA).shuffle(50, seed=1).batch(16)


def noisy_loop():
    """Reads its own shuffled input, and draws inside a loop."""
    batch = v1.data.make_initializable_iterator(shuffled()).get_next()
    w = v1.get_variable("w", [4])
    _, h = tf.while_loop(
        lambda i, h: i < 3, lambda i, h: (i + 1, tf.nn.dropout(h, 0.2)), [0, batch["x"] * w]
    )
    loss = tf.reduce_mean(tf.square(h - 1))
    return mt.Model(inputs=batch, train_op=v1.train.AdamOptimizer().minimize(loss), loss=loss)


def with_dropout():
    return classifier(dropout=0.3)


def run(build, data, directory, crashes=(), **options):
    settings = config(directory, **{"log_every_steps": 4, "eval_every_steps": 6, **options})
    for step in crashes:
        with pytest.raises(Crash):
            mt.Trainer(build, settings, hooks=[Acts(step, raises(Crash()))]).train(data(), DATA)
    trainer = mt.Trainer(build, settings)
    return trainer.train(data(), DATA), trainer.variables()


@pytest.mark.parametrize(
    ("build", "data"),
    [(with_dropout, lambda: DATA), (with_dropout, shuffled), (noisy_loop, lambda: None)],
    ids=["arrays", "dataset", "graph input"],
)
def test_resuming_is_exact(tmp_path, caplog, build, data):
    whole = run(build, data, None, epochs=4)
    pieces = run(build, data, tmp_path, crashes=[3, 7, 12], epochs=4)
    assert pieces[0] == whole[0]
    assert same_bits(pieces[1], whole[1])
    assert curve_steps(tmp_path / "eval", "loss") == [6, 12, 18, 24, 28]
    assert "exact" not in caplog.text


@pytest.fixture(scope="module")
def compiled():
    """A run long enough to be compiled for its last 200 steps, and its weights."""
    plan = mt.Trainer(with_dropout, config(last_step=10**6)).check(DATA).plan
    assert plan.path == "xla"
    trainer = mt.Trainer(with_dropout, config(last_step=plan.first_step + 200))
    result = trainer.train(DATA)
    assert result.path == "xla"
    return result.step, trainer.variables()


@settings(max_examples=3)
@given(st.integers(1, 400), st.integers(5, 90), st.integers(50, 900))
def test_no_interval_and_no_stop_changes_a_compiled_run(
    tmp_path_factory, compiled, back, log, save
):
    last_step, expected = compiled
    options = {"log_every_steps": log, "save_every_steps": save, "eval_every_steps": save}
    directory = tmp_path_factory.mktemp("run")
    run(with_dropout, lambda: DATA, directory, last_step=last_step - back, **options)
    result, weights = run(with_dropout, lambda: DATA, directory, last_step=last_step, **options)
    assert result.path == "xla"
    assert same_bits(weights, expected)


def test_kill_9_and_sigterm_in_real_processes(tmp_path):
    code = """
        import os, sys
        import monitrain as mt
        from tests.support import Acts, config
        from tests.trainer.test_resume import DATA, with_dropout
        hook = Acts(int(sys.argv[2]), lambda: os.kill(os.getpid(), int(sys.argv[3])))
        settings = config(sys.argv[1], last_step=60, save_every_steps=5, log_every_steps=4)
        mt.Trainer(with_dropout, settings, hooks=[hook]).train(DATA)
        print("went on")
    """
    for step, number in ((23, signal.SIGKILL), (41, signal.SIGTERM)):
        process = start_python(code, tmp_path, step, int(number))
        assert (process.communicate()[0], process.returncode) == ("", -number)
    assert saved_steps(tmp_path)[-1] == 41
    assert not (tmp_path / "result.json").exists()
    pieces, whole = (run(with_dropout, lambda: DATA, d, last_step=60) for d in (tmp_path, None))
    assert same_bits(pieces[1], whole[1])
    assert pieces[0].history["train/loss"] == whole[0].history["train/loss"]
    assert curve_steps(tmp_path / "train", "loss") == list(range(4, 61, 4))


def test_a_finished_run_does_nothing_again(tmp_path):
    first = run(classifier, lambda: DATA, tmp_path, epochs=2, seed=None)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("model.ckpt*")}
    assert run(classifier, lambda: DATA, tmp_path, epochs=2, seed=None)[0] == first[0]
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("model.ckpt*")} == written


def test_an_exception_in_the_data_saves_every_step_before_it(tmp_path, caplog):
    error = OSError("disk")

    def batches():
        yield from [DATA] * 37
        raise error

    with pytest.raises(OSError, match="disk") as caught:
        mt.Trainer(classifier, config(tmp_path)).train(batches())
    assert caught.value is error
    assert saved_steps(tmp_path) == [0, 37]
    assert "will not be exact" in caplog.text


def test_a_hooks_stop_iteration_is_not_the_end_of_training():
    hooks = [Acts(3, raises(StopIteration()))]
    with pytest.raises(StopIteration):
        mt.Trainer(classifier, config(), hooks=hooks).train(DATA)


def spoilt(step, column, value):
    """Unshuffled data whose batch for `step` holds `value`."""
    data = blobs(16 * (step + 50))
    data[column][16 * (step - 1) + 3] = value
    return data


def path_up_to(step):
    """The path that takes the model to `step` on the data that `spoilt` starts from."""
    settings = config(shuffle=False, last_step=step)
    return mt.Trainer(classifier, settings).train(blobs(16 * (step + 51))).path


@pytest.mark.parametrize("late", [False, True], ids=["plain", "compiled"])
def test_a_nan_is_reported_at_its_own_step_and_not_saved(tmp_path, compiled, late):
    step = compiled[0] - 63 if late else 37
    trainer = mt.Trainer(classifier, config(tmp_path, shuffle=False, save_every_steps=step - 5))
    with pytest.raises(mt.DivergedError, match=rf"(?s)step {step:,}\b|step {step}\b") as caught:
        trainer.train(spoilt(step, "x", np.nan))
    assert "net/w1" in str(caught.value)
    assert "x:0" in str(caught.value)
    assert saved_steps(tmp_path) == [0, step - 5]


@pytest.mark.parametrize("late", [False, True], ids=["plain", "compiled"])
def test_a_label_out_of_range_fails_at_its_own_step_and_loses_nothing(tmp_path, compiled, late):
    step = compiled[0] - 63 if late else 37
    with pytest.raises(tf.errors.InvalidArgumentError, match="label"):
        mt.Trainer(classifier, config(tmp_path, shuffle=False)).train(spoilt(step, "y", 7))
    assert saved_steps(tmp_path) == [0, step - 1]
    assert path_up_to(step - 1) == ("xla" if late else "loop")


def test_changed_settings_are_reported_and_a_changed_model_is_refused(tmp_path, caplog):
    mt.Trainer(classifier, config(tmp_path)).train(DATA)
    mt.Trainer(classifier, config(tmp_path), params={"learning_rate": 0.5}).train(DATA)
    assert "learning_rate: 0.05 -> 0.5" in caplog.text
    wider = mt.Trainer(classifier, config(tmp_path), params={"hidden": 9})
    for call in (wider.check, wider.train):
        with pytest.raises(mt.CheckpointError, match=r"reshaped +net/w1"):
            call(DATA)


def test_a_directory_that_stock_wrote_resumes(tmp_path):
    with tf.Graph().as_default():
        model = classifier()
        with v1.train.MonitoredTrainingSession(checkpoint_dir=str(tmp_path)) as sess:
            for _ in range(3):
                sess.run(model.train_op, {model.inputs[k]: v for k, v in DATA.items()})
    v1.summary.FileWriterCache.clear()
    assert mt.Trainer(classifier, config(tmp_path)).train(DATA).step == 10


def test_a_warm_start_gives_way_to_a_resume(tmp_path):
    source = mt.Trainer(classifier, config(tmp_path / "source"))
    source.train(DATA)
    options = {"warm_start": tmp_path / "source", "freeze": "w1"}
    weights = [
        run(classifier, lambda: DATA, tmp_path / "tuned", last_step=step, **options)[1]
        for step in (0, 5, 5)
    ]
    assert np.array_equal(weights[0]["net/w2"], source.variables()["net/w2"])
    assert np.array_equal(weights[2]["net/w1"], source.variables()["net/w1"])
    assert same_bits(weights[1], weights[2])
    assert not np.array_equal(weights[2]["net/w2"], weights[0]["net/w2"])


def test_a_signal_cuts_an_evaluation_short_and_the_resume_makes_it_up(tmp_path):
    read = []

    def held_out():
        for _ in range(10):
            read.append(1)
            if len(read) == 16 and interrupts:
                signal.raise_signal(signal.SIGINT)
            yield DATA

    def train(directory):
        settings = config(directory, last_step=20, eval_every_steps=5)
        hooks = [mt.hooks.KeepBestHook()]
        return mt.Trainer(classifier, settings, hooks=hooks).train(DATA, held_out).history

    interrupts = True
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path)
    assert (len(read), saved_steps(tmp_path)[-1]) == (16, 10)
    interrupts = False
    assert train(tmp_path) == train(None)


def test_a_signal_is_answered_while_a_generator_stalls(tmp_path):
    def stalls():
        yield from [DATA] * 30
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        time.sleep(20)
        waited.append(True)

    waited, watcher = [], Sees(every_steps=30)
    with pytest.raises(KeyboardInterrupt):
        mt.Trainer(classifier, config(tmp_path), hooks=[watcher]).train(stalls())
    assert (waited, saved_steps(tmp_path)[-1]) == ([], 30)


def test_weights_that_a_hook_changes_at_the_end_are_saved(tmp_path):
    class Zeroes(v1.train.SessionRunHook):
        def begin(self):
            self.zero = [w.assign(w * 0) for w in v1.trainable_variables()]

        def end(self, session):
            session.run(self.zero)

    settings = config(tmp_path, last_step=10, save_every_steps=10, eval_every_steps=10)
    trainer = mt.Trainer(classifier, settings, hooks=[Zeroes()])
    trainer.train(DATA)
    assert not trainer.variables()["net/w1"].any()


def test_the_best_is_kept_in_the_run_dir_beside_a_second_saver(tmp_path):
    backup = v1.train.CheckpointSaverHook(str(tmp_path / "backup"), save_steps=5)
    hooks = [backup, mt.hooks.KeepBestHook()]
    trainer = mt.Trainer(classifier, config(tmp_path / "run"), hooks=hooks)
    assert trainer.train(DATA, DATA).metrics == trainer.evaluate(DATA, checkpoint="best")


def test_a_subclass_of_the_stock_saver_may_not_take_over_the_run_dir(tmp_path):
    class Own(v1.train.CheckpointSaverHook):
        pass

    trainer = mt.Trainer(classifier, config(tmp_path), hooks=[Own(str(tmp_path), save_steps=5)])
    with pytest.raises(mt.UsageError, match=r"mt\.hooks\.CheckpointSaverHook"):
        trainer.train(DATA)
