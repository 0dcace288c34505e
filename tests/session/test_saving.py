"""However a session ends, and wherever its directory has been, the work is there."""

import faulthandler
import gc
import os
import resource
import shutil
import signal
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from monitrain.session.training import MonitoredSession
from tests.support import Acts, Asks, counter, curve_steps, raises, saved_steps, start_python

v1 = tf.compat.v1


def train(directory, last_step, *, session=mt.MonitoredTrainingSession, hooks=(), x=1.0, **options):
    """Returns the step that it started from."""
    with tf.Graph().as_default():
        net = counter()
        v1.summary.scalar("sum", net.total)
        hooks = [v1.train.StopAtStepHook(last_step=last_step), *hooks]
        with session(checkpoint_dir=directory, hooks=hooks, **options) as sess:
            first = sess.run(net.step)
            while not sess.should_stop():
                sess.run(net.train_op, {net.x: x})
    return first


def total_in(directory):
    return tf.train.load_variable(str(directory), "total")


def files_of(directory):
    return {path.name: path.read_bytes() for path in directory.glob("model.ckpt*")}


@pytest.mark.parametrize("writer", [v1.train.MonitoredTrainingSession, mt.MonitoredTrainingSession])
def test_a_copy_resumes_from_itself_and_leaves_the_original(tmp_path, writer):
    train(str(tmp_path / "a"), 4, session=writer, save_checkpoint_steps=2)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    original = files_of(tmp_path / "a")
    assert train(tmp_path / "b", 20, save_checkpoint_steps=2) == 4
    assert (files_of(tmp_path / "a"), total_in(tmp_path / "b")) == (original, 20)


def test_stock_resumes_what_we_wrote(tmp_path):
    train(tmp_path / "a", 4)
    (tmp_path / "a").rename(tmp_path / "moved")
    assert train(str(tmp_path / "moved"), 6, session=v1.train.MonitoredTrainingSession) == 4


@pytest.mark.parametrize("name", ["run*", "run[1]", "a\\b", "ram://session-test"])
def test_any_name_resumes_and_spares_its_neighbours(tmp_path, name):
    train(tmp_path / "run1", 2)
    neighbour = files_of(tmp_path / "run1")
    directory = name if "://" in name else tmp_path / name
    train(directory, 8, save_checkpoint_steps=1)
    assert train(directory, 9) == 8
    assert files_of(tmp_path / "run1") == neighbour


def test_a_restart_rewrites_nothing_and_needs_no_pointer_file(tmp_path):
    train(tmp_path, 3)
    (tmp_path / "checkpoint").write_text("garbage")
    times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("model.ckpt*")}
    assert train(tmp_path, 3) == 3
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("model.ckpt*")} == times


def test_a_damaged_checkpoint_is_passed_over_and_its_steps_show_once(tmp_path, caplog):
    options = {"save_checkpoint_steps": 2, "save_summaries_steps": 1}
    train(tmp_path, 4, **options)
    (data,) = tmp_path.glob("model.ckpt-4.data*")
    data.write_bytes(bytes(byte ^ 1 for byte in data.read_bytes()))
    assert train(tmp_path, 6, **options) == 2
    assert "resuming from step 2" in caplog.text
    steps = curve_steps(tmp_path, "sum")
    assert steps[-4:] == [3, 4, 5, 6]
    assert len(steps) == len(set(steps))


def test_nan_weights_replace_no_checkpoint(tmp_path):
    train(tmp_path, 2)
    with pytest.raises(mt.DivergedError, match="total"):
        train(tmp_path, 20, x=np.nan, save_checkpoint_steps=1)
    assert total_in(tmp_path) == 2


@pytest.mark.parametrize("options", [{}, {"save_checkpoint_secs": None}])
def test_a_run_whose_checkpoints_lost_their_indexes_does_not_start_again(tmp_path, options):
    train(tmp_path, 2)
    for path in [*tmp_path.glob("*.index"), tmp_path / "checkpoint"]:
        path.unlink()
    with pytest.raises(mt.CheckpointError, match="an earlier run left"):
        train(tmp_path, 4, **options)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("stock_first", [False, True])
def test_a_disk_too_full_for_events_is_one_error_and_the_weights_are_saved(
    graph, tmp_path, stock_first
):
    net, limits = counter(), resource.getrlimit(resource.RLIMIT_FSIZE)
    v1.summary.text("long", tf.strings.reduce_join(tf.fill([50_000], "x")))
    options = {"checkpoint_dir": tmp_path, "save_summaries_steps": 1, "save_graph_def": False}
    if stock_first:  # It opens the directory's writer before the session's own hooks do.
        options["hooks"] = [v1.train.StepCounterHook(output_dir=str(tmp_path))]
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, limits[1]))
    try:
        with (
            pytest.raises(mt.CheckpointError, match=r"TensorBoard's events.*free space"),
            mt.MonitoredTrainingSession(**options) as sess,
        ):
            for _ in range(100):
                sess.run(net.train_op, {net.x: 1.0})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert total_in(tmp_path) == sess.step > 1


def test_a_nan_hook_that_only_stops_still_only_stops(graph, tmp_path):
    net = counter()
    hooks = [v1.train.NanTensorHook(net.x, fail_on_nan_loss=False)]
    with mt.MonitoredTrainingSession(checkpoint_dir=tmp_path, hooks=hooks) as sess:
        sess.run(net.train_op, {net.x: np.nan})
        assert sess.should_stop()
    assert saved_steps(tmp_path) == [0]


class OwnSaver(v1.train.CheckpointSaverHook):
    pass


@pytest.mark.parametrize("kind", [v1.train.CheckpointSaverHook, OwnSaver])
@pytest.mark.parametrize("also_checkpoint_dir", [False, True])
def test_a_users_saver_hook_is_the_one_writer_and_resumes(tmp_path, kind, also_checkpoint_dir):
    for start, last_step in ((0, 4), (4, 6)):
        hooks = [kind(str(tmp_path), save_steps=2, checkpoint_basename="mine")]
        assert train(tmp_path if also_checkpoint_dir else None, last_step, hooks=hooks) == start
    assert not files_of(tmp_path)


@pytest.mark.parametrize(
    "session", [v1.train.MonitoredTrainingSession, mt.MonitoredTrainingSession]
)
def test_a_later_hook_sees_what_a_listener_did_at_the_same_step(tmp_path, session):
    heard, seen = [], []

    class Listener(v1.train.CheckpointSaverListener):
        def after_save(self, session, step):
            heard.append(step)

    class Later(v1.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            seen.append(heard[-1])

    saver = v1.train.CheckpointSaverHook(str(tmp_path), save_steps=1, listeners=[Listener()])
    train(None, 3, session=session, hooks=[saver, Later()])
    assert seen[-1] == 3 and heard.count(3) == 1


def test_a_second_writer_is_refused_and_a_reader_is_not(tmp_path):
    def intrude():
        with pytest.raises(mt.CheckpointError, match=str(tmp_path)):
            train(tmp_path, 9)
        readers.append(train(tmp_path, 0, save_checkpoint_secs=None, save_summaries_steps=None))

    readers = []
    train(tmp_path, 4, hooks=[Acts(3, intrude)], save_checkpoint_steps=2)
    assert readers == [2]


def test_an_exception_saves_the_last_step_and_is_raised_as_it_was(tmp_path):
    error, later = KeyError("mine"), Asks()
    with pytest.raises(KeyError) as caught:
        train(tmp_path, 9, hooks=[Acts(3, raises(error)), later])
    assert caught.value is error
    assert (total_in(tmp_path), len(later.results)) == (3, 4)


def test_a_failing_end_does_not_cost_the_final_save(tmp_path):
    class Fails(v1.train.SessionRunHook):
        def end(self, session):
            raise OSError("mine")

    with pytest.raises(OSError, match="mine"):
        train(tmp_path, 3, chief_only_hooks=[Fails()])
    assert total_in(tmp_path) == 3


@pytest.mark.parametrize(("guards_the_update", "saved"), [(True, [0, 2]), (False, [0])])
def test_a_failed_step_is_saved_only_if_it_changed_nothing(
    graph, tmp_path, guards_the_update, saved
):
    x = v1.placeholder(tf.float32, ())
    step = v1.train.get_or_create_global_step()
    check = tf.debugging.Assert(x > 0, [x])
    with tf.control_dependencies([check] * guards_the_update):
        train_op = tf.group(step.assign_add(1), check)
    with (
        pytest.raises(tf.errors.InvalidArgumentError),
        mt.MonitoredTrainingSession(checkpoint_dir=tmp_path) as sess,
    ):
        for value in (1.0, 1.0, -1.0):
            sess.run(train_op, {x: value})
    assert saved_steps(tmp_path) == saved


def test_our_saver_in_a_stock_session_saves_on_an_exception_and_lets_go(tmp_path):
    def stock(checkpoint_dir, hooks):
        saver = mt.hooks.CheckpointSaverHook(checkpoint_dir, save_steps=100)
        return v1.train.MonitoredTrainingSession(hooks=[saver, *hooks])

    with pytest.raises(KeyError):
        train(tmp_path, 9, session=stock, hooks=[Acts(3, raises(KeyError()))])
    assert train(tmp_path, 9, session=stock) == 3


def send(number, times=1):
    def action():
        for _ in range(times):
            signal.raise_signal(number)

    return action


def test_ctrl_c_finishes_the_step_saves_and_raises(tmp_path):
    before, later = signal.getsignal(signal.SIGINT), Asks()
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, 9, hooks=[Acts(3, send(signal.SIGINT)), later])
    assert (total_in(tmp_path), len(later.results)) == (3, 4)
    assert signal.getsignal(signal.SIGINT) is before


def test_ctrl_c_between_steps_is_answered_at_once(graph, tmp_path):
    net = counter()
    began = time.monotonic()
    with pytest.raises(KeyboardInterrupt), mt.MonitoredTrainingSession("", True, tmp_path) as sess:
        sess.run(net.train_op, {net.x: 1.0})
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        time.sleep(60)
    assert time.monotonic() - began < 50
    assert total_in(tmp_path) == 1


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    later = Asks()
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, 9, hooks=[Acts(3, send(signal.SIGINT, times=2)), later])
    assert (len(later.results), saved_steps(tmp_path)) == (3, [0])


SCHEDULERS = [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2]


@pytest.mark.parametrize("number", SCHEDULERS)
def test_the_users_handler_is_called_after_the_save_and_put_back(tmp_path, number):
    seen = []
    previous = signal.signal(number, lambda *_: seen.append(total_in(tmp_path)))
    try:
        train(tmp_path, 9, hooks=[Acts(3, send(number))])  # It lets the loop go on.
        signal.raise_signal(number)
    finally:
        signal.signal(number, previous)
    assert seen == [3, 9]


def test_a_signal_that_comes_while_another_waits_is_delivered_too(tmp_path):
    seen, numbers = [], [signal.SIGUSR1, signal.SIGTERM]
    previous = {n: signal.signal(n, lambda number, _: seen.append(number)) for n in numbers}
    try:
        train(tmp_path, 4, hooks=[Acts(3, send(number)) for number in numbers])
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    assert seen == numbers


def test_a_signal_that_dumps_the_stack_still_only_does_that(tmp_path):
    def check_and_send():
        assert signal.getsignal(signal.SIGUSR2) == signal.SIG_DFL
        signal.raise_signal(signal.SIGUSR2)

    with (tmp_path / "stack").open("w") as file:
        faulthandler.register(signal.SIGUSR2, file)
        try:
            train(tmp_path, 4, hooks=[Acts(3, check_and_send)])
        finally:
            faulthandler.unregister(signal.SIGUSR2)
    assert total_in(tmp_path) == 4 and "check_and_send" in (tmp_path / "stack").read_text()


def test_it_works_off_the_main_thread(tmp_path):
    thread = threading.Thread(target=train, args=(tmp_path, 3))
    thread.start()
    thread.join()
    assert total_in(tmp_path) == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_and_then_kills_the_process(tmp_path, number):
    code = """
        import sys
        from tests.session.test_saving import train
        from tests.support import Acts
        train(sys.argv[1], 10**9, hooks=[Acts(5, lambda: print("training", flush=True))])
        print("went on")
    """
    process = start_python(code, tmp_path)
    assert process.stdout.readline() == "training\n"
    process.send_signal(number)
    assert process.communicate()[0] == ""
    assert process.returncode == -number
    assert total_in(tmp_path) == saved_steps(tmp_path)[-1] >= 5


def test_a_session_that_is_dropped_unclosed_lets_go_of_its_directory(graph, tmp_path):
    counter()
    mt.MonitoredTrainingSession(checkpoint_dir=tmp_path)
    gc.collect()
    assert train(tmp_path, 2) == 0


def test_a_second_directory_is_not_resumed_in_place_of_a_new_checkpoint_dir(tmp_path):
    for name in ("first", "second"):
        backup = v1.train.CheckpointSaverHook(str(tmp_path / "backup"), save_steps=2)
        assert train(tmp_path / name, 4, hooks=[backup]) == 0


def test_a_saver_of_some_variables_is_not_resumed_from_and_replaces_no_other(graph, tmp_path):
    net = counter()

    def open_session(**options):
        partial = v1.train.CheckpointSaverHook(
            str(tmp_path), save_steps=1, saver=v1.train.Saver([net.total])
        )
        return mt.MonitoredTrainingSession(hooks=[partial], **options)

    for _ in range(2):
        with open_session() as sess:
            sess.run(net.train_op, {net.x: 1.0})
        assert (sess.step, total_in(tmp_path)) == (1, 1)
    with pytest.raises(mt.UsageError, match="only some variables"):
        open_session(checkpoint_dir=tmp_path)


def test_steps_that_another_thread_takes_during_a_save_are_in_the_last_checkpoint(graph, tmp_path):
    net = counter()

    class StepsMeanwhile(v1.train.Saver):
        def save(self, *args, global_step, **kwargs):
            path = super().save(*args, global_step=global_step, **kwargs)
            if global_step == 2:
                other = threading.Thread(target=sess.run, args=(net.train_op, {net.x: 1.0}))
                other.start()
                other.join()
            return path

    options = {"save_checkpoint_steps": 2, "scaffold": v1.train.Scaffold(saver=StepsMeanwhile())}
    with mt.MonitoredTrainingSession(checkpoint_dir=tmp_path, **options) as sess:
        for _ in range(2):
            sess.run(net.train_op, {net.x: 1.0})
    assert saved_steps(tmp_path) == [0, 2, 3] and total_in(tmp_path) == 3


def test_our_saver_resumes_in_a_session_whose_creator_restores_nothing(graph, tmp_path):
    net = counter()
    for _ in range(2):
        with MonitoredSession(hooks=[mt.hooks.CheckpointSaverHook(tmp_path)]) as sess:
            sess.run(net.train_op, {net.x: 1.0})
    assert saved_steps(tmp_path) == [0, 1, 2] and total_in(tmp_path) == 2
