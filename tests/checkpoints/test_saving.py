import os
import resource
import threading
import time

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format

from monitrain.checkpoints import Checkpointer, find_checkpoint, list_checkpoints, read_variables
from monitrain.errors import CheckpointError, UsageError
from tests.checkpoints.runs import LARGE, contents, running, saved, steps, stock_saved, v1


@pytest.fixture(params=["disk", "ram"])
def directory(request, tmp_path):
    return str(tmp_path) if request.param == "disk" else f"ram://{tmp_path.name}/run"


def test_rotation_keeps_the_recent_and_the_pinned_across_restarts(directory):
    with running(directory, keep=2) as run:
        assert run.restore() is None
        run.save(1, 2, pin=["best"])
        run.save(3, 4)
    with running(directory, keep=2) as run:
        assert run.restore().state() == {"value": 4, "blob": b"bytes"}
        run.save(5)
        assert [(c.step, c.pins) for c in list_checkpoints(directory)] == [
            (2, ("best",)),
            (4, ()),
            (5, ()),
        ]
        run.save(6, pin=["best"])
    assert steps(directory) == [4, 5, 6]
    assert tf.train.latest_checkpoint(directory) == f"{directory}/model.ckpt-6"
    assert not [name for name in tf.io.gfile.listdir(directory) if "-2" in name]


def test_keep_none_keeps_all(tmp_path):
    saved(tmp_path, *range(7), keep=None)
    assert steps(tmp_path) == list(range(7))


def test_a_save_deletes_at_most_one_checkpoint_and_a_repeated_one_none(tmp_path):
    saved(tmp_path, 1, 2, 3, 4, keep=None)
    saved(tmp_path, 4, 5, 5, keep=1)
    assert steps(tmp_path) == [2, 3, 4, 5]


def test_saving_a_step_again_replaces_it_and_its_pins_stay_with_their_weights(directory):
    with running(directory, keep=1) as run:
        run.save(1, pin=["best"])
        run.save(1)
        assert [(c.step, c.pins) for c in list_checkpoints(directory)] == [(1, ("best",))]
        run.save(1, value=7)
        run.set(0)
        assert (run.restore().state()["value"], run.value) == (7, 7)
        assert tf.train.latest_checkpoint(directory) == f"{directory}/model.ckpt-1"
        run.save(2, 3)
    assert dict(read_variables(find_checkpoint(directory, "best").prefix))["w"][0] == 1


def test_negative_steps_are_saved_in_order(tmp_path):
    saved(tmp_path, -3, -2, -1, -1, 0, keep=3)
    assert steps(tmp_path) == [-2, -1, 0]


def test_the_users_graph_file_and_staging_directory_survive(tmp_path):
    (tmp_path / "graph.pbtxt").write_text("mine")
    saved(tmp_path, 1)
    assert (tmp_path / "kept/graph.pbtxt").read_text() == "mine"
    (tmp_path / ".staging").mkdir()
    (tmp_path / ".staging/notes").write_text("mine")
    with pytest.raises(CheckpointError, match="notes is not monitrain's"):
        saved(tmp_path, 2)
    assert (tmp_path / ".staging/notes").read_text() == "mine"


def test_the_last_one_saved_is_the_latest_even_at_a_lower_step(tmp_path):
    saved(tmp_path, 10, 20, 5, keep=2)
    assert steps(tmp_path) == [20, 5]


@pytest.mark.parametrize("size", [3, LARGE])
def test_stock_imports_and_restores_ours_after_a_move(tmp_path, size):
    saved(tmp_path / "a", 1, 2, size=size)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    prefix = tf.train.latest_checkpoint(str(moved))
    with tf.Graph().as_default(), v1.Session() as session:
        v1.train.import_meta_graph(prefix + ".meta").restore(session, prefix)
        assert session.run(v1.global_variables()[0])[-1] == 2
    assert (moved / "model.ckpt-1.meta").samefile(moved / "model.ckpt-2.meta")
    graph = v1.GraphDef()
    text_format.Parse((moved / "graph.pbtxt").read_text(), graph)
    assert "w" in {node.name for node in graph.node}


@pytest.mark.parametrize("resource", [True, False])
def test_updates_during_a_background_save_do_not_reach_it(tmp_path, resource):
    def also():
        v1.get_variable("small", initializer=[0.0, 0.0], use_resource=resource)
        v1.get_variable("text", initializer="abc")
        partitioner, zeros = v1.fixed_size_partitioner(2), v1.zeros_initializer()
        v1.get_variable("parts", [200_000], initializer=zeros, partitioner=partitioner)

    with running(tmp_path, size=LARGE, resource=resource, also=also) as run:
        dense = [v1.assign_add(w, tf.ones(w.shape)).op for w in v1.global_variables()[2:3]]
        sparse = [v1.scatter_add(w, [0], [1.0]).op for w in v1.global_variables()[4:]]
        update = [v1.assign_add(run.weights, tf.ones(LARGE)).op, dense, sparse]
        for step in (1, 3):
            run.session.run(update)
            run.checkpointer.save(run.session, step, {})
            run.session.run(update)
    for checkpoint in list_checkpoints(tmp_path):
        values = dict(read_variables(checkpoint.prefix))
        assert values["text"] == b"abc"
        assert {*np.unique(values["w"]), *values["small"]} == {checkpoint.step}
        assert values["parts"][[0, 1, 100_000]].tolist() == [checkpoint.step, 0, checkpoint.step]


def test_tables_and_iterators_are_saved(tmp_path, graph):
    v1.get_variable("large", [LARGE])
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    iterator = v1.data.make_one_shot_iterator(tf.data.Dataset.range(9))
    v1.add_to_collection(
        "saveable_objects", tf.data.experimental.make_saveable_from_iterator(iterator)
    )
    key = iterator.get_next()
    insert = table.insert(key, np.inf)
    checkpointer = Checkpointer(tmp_path)
    checkpointer.open()
    with v1.Session() as session:
        session.run([v1.global_variables_initializer(), insert])
        checkpointer.save(session, 1, {})
    with v1.Session() as session:
        prefix = checkpointer.restore(session).prefix
        assert session.run([key, table.size()]) == [1, 1]
    checkpointer.close()
    assert "large" in dict(read_variables(prefix))


def test_a_users_saver_sets_names_padding_and_rotation(tmp_path):
    def saver():
        weights = v1.trainable_variables()[0]
        return v1.train.Saver({"renamed": weights}, max_to_keep=1, pad_step_number=True)

    saved(tmp_path, 1, 2, 2, saver=saver, keep=9, size=LARGE, basename="net")
    (checkpoint,) = list_checkpoints(tmp_path)
    assert checkpoint.prefix == str(tmp_path / "net-00000002")
    assert list(dict(read_variables(checkpoint.prefix))) == ["renamed"]


def test_keep_checkpoint_every_n_hours(tmp_path, monkeypatch):
    def saver():
        return v1.train.Saver(max_to_keep=1, keep_checkpoint_every_n_hours=1)

    with running(tmp_path, saver=saver) as run:
        run.save(1)
        clock = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: clock() + 3601)
        run.save(2, 3)
    saved(tmp_path, 4, saver=saver)
    assert steps(tmp_path) == [2, 4]


def test_a_saver_subclass_saves_and_restores_its_own_files(tmp_path):
    restored = []

    class Noting(v1.train.Saver):
        def save(self, *args, **kwargs):
            prefix = super().save(*args, **kwargs)
            for path in (prefix + ".note", os.path.join(os.path.dirname(prefix), "vocabulary")):
                with open(path, "w") as file:
                    file.write(prefix[-1])
            return prefix

        def restore(self, session, prefix):
            super().restore(session, prefix)
            with open(prefix + ".note") as file:
                restored.append(file.read())

    with running(tmp_path, saver=lambda: Noting(max_to_keep=1), size=LARGE) as run:
        run.save(1, 2)
        run.restore()
    assert restored == ["2"]
    assert [path.name for path in tmp_path.glob("*.note")] == ["model.ckpt-2.note"]
    assert (tmp_path / "vocabulary").read_text() == "2"


def test_a_sharded_saver_writes_a_file_for_each_device(tmp_path):
    def also():
        with tf.device("/cpu:0"):
            v1.get_variable("placed", [2])

    with running(tmp_path, also=also, saver=lambda: v1.train.Saver(sharded=True)) as run:
        run.save(1, 1)
        assert run.restore().step == 1
    assert len(list(tmp_path.glob("*.data-*-of-00002"))) == 2


def test_only_our_own_checkpoints_are_deleted(tmp_path):
    stock_saved(tmp_path, {7: 7}, basename="favourite")
    stock_saved(tmp_path, {1: 1})  # Dropped from the list by the next Saver: kept for good.
    stock_saved(tmp_path, {2: 2})
    for name in ("model.ckpt-2.notes", "model.ckpt-2.index.bak", "words.index"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with running(tmp_path, keep=1) as run:
        assert run.restore().step == 2
        run.save(3, 4)
    gone = before.keys() - contents(tmp_path).keys()
    assert gone == {f"model.ckpt-2.{end}" for end in ("index", "meta", "data-00000-of-00001")}


@pytest.mark.parametrize("size", [100_000, LARGE])
def test_a_full_disk_is_named_and_harms_nothing(tmp_path, size):
    with running(tmp_path, size=size, keep=1) as run:
        run.save(1)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
        try:
            for step in (1, 2):
                with pytest.raises(CheckpointError, match=f"save step {step} .*too large.*space"):
                    run.save(step, value=9)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert not (tmp_path / ".staging").exists()
        assert (run.restore().step, run.value) == (1, 1)
        run.save(3)
    assert find_checkpoint(tmp_path).step == 3


def test_a_second_writer_is_refused_until_the_first_closes(directory):
    with running(directory) as run:
        second = Checkpointer(directory + "/")
        with pytest.raises(CheckpointError, match="Another run is writing"):
            second.open()
        second.close()
        run.save(1)
    second.open()
    second.close()


def test_close_leaves_no_thread_or_descriptor(tmp_path):
    with running() as run:
        checkpointer = Checkpointer(tmp_path)
        before = threading.active_count(), len(os.listdir("/dev/fd"))
        checkpointer.open()
        checkpointer.save(run.session, 1, {})
        checkpointer.close()
        checkpointer.close()
        assert (threading.active_count(), len(os.listdir("/dev/fd"))) <= before
        with pytest.raises(CheckpointError, match="not open"):
            checkpointer.save(run.session, 2, {})
    assert steps(tmp_path) == [1]


def test_what_cannot_work_is_refused_at_once(tmp_path, graph):
    with pytest.raises(UsageError, match="no variables"):
        Checkpointer(tmp_path)
    v1.get_variable("w", [1])
    with pytest.raises(UsageError, match="'a/b' must be a plain file name"):
        Checkpointer(tmp_path, basename="a/b")
    with pytest.raises(UsageError, match="write_version"):
        Checkpointer(tmp_path, v1.train.Saver(write_version=1))
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="Could not write to"):
        Checkpointer(tmp_path / "file").open()


def test_without_save_graph_no_graph_is_written(tmp_path):
    with running(tmp_path, save_graph=False) as run:
        run.save(1, 2)
        assert run.restore().step == 2
    assert not [*tmp_path.glob("*.meta"), *tmp_path.glob("*.pbtxt")]


def test_a_lock_in_this_process_is_named_and_a_forgotten_one_is_freed(directory):
    with running(directory) as run:
        other = Checkpointer(directory, run.checkpointer.saver)
        with pytest.raises(CheckpointError, match=r"same process.*save_checkpoint_secs=None"):
            other.open()
        run.checkpointer.close()
        other.open()
        other.cycle = other
        del other
        run.checkpointer.open()
        run.save(1)
    assert steps(directory) == [1]
