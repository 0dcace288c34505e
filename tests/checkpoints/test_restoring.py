import concurrent.futures
import random
import shutil
import threading

import numpy as np
import pytest
import tensorflow as tf

from monitrain.checkpoints import find_checkpoint, list_checkpoints, load, read_variables
from monitrain.errors import CheckpointError
from tests.checkpoints.runs import contents, flip, running, saved, steps, stock_saved, v1

DATA = ".data-00000-of-00001"


def test_a_copy_of_a_stock_directory_resumes_and_spares_the_original(tmp_path):
    stock_saved(tmp_path / "a", {1: 1, 2: 2})
    before = contents(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with running(tmp_path / "b", keep=1) as run:
        checkpoint = run.restore()
        assert (checkpoint.prefix, checkpoint.state()) == (str(tmp_path / "b/model.ckpt-2"), {})
        run.save(3)
    assert (steps(tmp_path / "b"), contents(tmp_path / "a")) == ([2, 3], before)


def test_stock_may_carry_on_from_ours_and_we_from_that(tmp_path):
    saved(tmp_path, 1, 2)
    stock_saved(tmp_path, {3: 3})
    assert steps(tmp_path) == [1, 2, 3]


@pytest.mark.parametrize(
    "pointer", [None, b"", b"\xff\x00garbage", b'model_checkpoint_path: "x-1"']
)
def test_a_lost_checkpoint_file_is_rebuilt(tmp_path, pointer):
    stock_saved(tmp_path, {9: 9, 10: 10}, basename="other")
    (tmp_path / "checkpoint").unlink()
    if pointer is not None:
        (tmp_path / "checkpoint").write_bytes(pointer)
    with running(tmp_path) as run:
        assert (run.restore().step, run.value) == (10, 10)
    assert tf.train.latest_checkpoint(str(tmp_path)).endswith("other-10")


def test_a_checkpoint_file_edited_to_roll_back_is_obeyed(tmp_path):
    saved(tmp_path, 1, 2)
    pointer = tmp_path / "checkpoint"
    text = pointer.read_text().replace("ckpt-2", "ckpt-1", 1)
    pointer.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert find_checkpoint(tmp_path).step == 1


@pytest.mark.parametrize("relative", [True, False])
def test_a_checkpoint_file_rewritten_by_stock_sends_the_run_back(tmp_path, relative):
    saved(tmp_path, 1, 2, 3)
    name = "model.ckpt-2" if relative else str(tmp_path / "model.ckpt-2")
    v1.train.update_checkpoint_state(str(tmp_path), name)
    with running(tmp_path) as run:
        assert (run.restore().step, run.value) == (2, 2)


@pytest.mark.parametrize("place", ["run/sub", "elsewhere"])
def test_a_checkpoint_named_in_another_directory_resumes_and_is_left_alone(tmp_path, place):
    saved(tmp_path / "run", 1)
    stock_saved(tmp_path / place, {5: 5})
    before = contents(tmp_path / place)
    path = "sub" if place == "run/sub" else tmp_path / place
    (tmp_path / "run/checkpoint").write_text(f'model_checkpoint_path: "{path}/model.ckpt-5"')
    with running(tmp_path / "run", keep=1) as run:
        assert (run.restore().step, run.value) == (5, 5)
        run.save(5, 6, 7)
    assert (steps(tmp_path / "run"), contents(tmp_path / place)) == ([7], before)


@pytest.mark.parametrize("left", ["checkpoint", "*.meta", "*.state.json", "*.data-*", "*[!x]"])
def test_any_remains_of_a_run_keep_it_from_starting_again(tmp_path, left):
    saved(tmp_path, 1, 2)
    for path in {*tmp_path.iterdir()} - {*tmp_path.glob(left)}:
        path.unlink()
    with running(tmp_path) as run, pytest.raises(CheckpointError, match="an earlier run left"):
        run.restore()


def test_a_sharded_checkpoint_of_format_v1_resumes(tmp_path):
    stock_saved(tmp_path, {6: 6}, write_version=1, sharded=True)
    with running(tmp_path) as run:
        assert (run.restore().step, run.value) == (6, 6)
        run.save(7)
    assert steps(tmp_path) == [6, 7]


def test_identity_follows_the_content_and_not_the_time_or_place(tmp_path):
    saved(tmp_path / "a", 1)
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    with running(tmp_path / "c") as run:
        run.save(1, value=2)
    a, b, c = (find_checkpoint(tmp_path / name).identity() for name in "abc")
    assert a == b != c


def test_a_checkpoint_file_without_its_checkpoints_is_no_fresh_start(tmp_path):
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "/elsewhere/model.ckpt-5"')
    with running(tmp_path) as run, pytest.raises(CheckpointError, match=r"model\.ckpt-5"):
        run.restore()


@pytest.mark.parametrize("options", [{}, {"write_version": 1}])
def test_an_unnumbered_stock_checkpoint_resumes(tmp_path, options):
    with running() as run:
        run.set(6)
        v1.train.Saver(**options).save(run.session, str(tmp_path / "final"))
    with running(tmp_path) as run:
        assert (run.restore().step, run.value) == (6, 6)


@pytest.mark.parametrize("name", ["run*", "run[1]", "ru\\n1", "run?", "é 1"])
def test_awkward_names_resume_and_spare_their_neighbours(tmp_path, name):
    saved(tmp_path / "run1", 1, 2)
    before = contents(tmp_path / "run1")
    with running(tmp_path / name, keep=1, basename=name) as run:
        run.save(1, 2, value=5)
        run.set(0)
        assert (run.restore().step, run.value) == (2, 5)
    assert (steps(tmp_path / name), contents(tmp_path / "run1")) == ([2], before)


def test_any_damage_falls_back_and_is_set_aside(tmp_path, caplog):
    rng = random.Random(0)
    harms = {
        "flip": lambda path: flip(path, rng.randrange(min(path.stat().st_size, 20))),
        "cut": lambda path: path.write_bytes(path.read_bytes()[: rng.randrange(10)]),
        "delete": lambda path: path.unlink(),
    }
    cases = [
        (e, h) for e in (DATA, ".index", ".state.json", ".state.bin", ".info.json") for h in harms
    ]
    with running(tmp_path) as run:
        run.save(1)
        for ending, harm in cases:
            run.save(2)
            harms[harm](tmp_path / f"model.ckpt-2{ending}")
            before = contents(tmp_path)
            assert (load(run.session, tmp_path, saver=run.checkpointer.saver).step, run.value) == (
                1,
                1,
            )
            assert contents(tmp_path) == before
            caplog.clear()
            assert (run.restore().step, run.value) == (1, 1), (ending, harm)
            assert "model.ckpt-2 is damaged" in caplog.text
            assert tf.train.latest_checkpoint(str(tmp_path)).endswith("-1")
            assert not list(tmp_path.glob("model.ckpt-2*"))
    assert len(list(tmp_path.glob("damaged*/model.ckpt-2.meta"))) == len(cases)


@pytest.mark.parametrize("harm", [lambda p: flip(p.with_name(p.stem + DATA)), lambda p: p.unlink()])
def test_when_all_are_damaged_every_start_is_refused(tmp_path, harm):
    saved(tmp_path, 1, 2)
    for index in list(tmp_path.glob("*.index")):
        harm(index)
    before = contents(tmp_path)
    for _ in range(2):
        with running(tmp_path) as run, pytest.raises(CheckpointError, match="No checkpoint in"):
            run.restore()
    assert contents(tmp_path) == before


def test_stocks_nan_checkpoint_is_passed_over_only_for_a_good_one(tmp_path, caplog):
    stock_saved(tmp_path / "a", {1: 1, 2: np.nan, 3: np.nan})
    with running(tmp_path / "a") as run:
        assert (run.restore().step, run.value) == (1, 1)
    assert steps(tmp_path / "a/diverged") == [2, 3]
    stock_saved(tmp_path / "b", {2: np.nan, 3: np.nan})
    with running(tmp_path / "b") as run:
        assert run.restore().step == 3
    assert "no better one" in caplog.text


def test_a_changed_model_gets_one_table(tmp_path):
    saved(tmp_path, 1, also=lambda: v1.get_variable("old", [2]))
    with running(tmp_path, size=4, also=lambda: v1.get_variable("new", [])) as run:
        for restore in (run.restore, lambda: load(run.session, tmp_path)):
            with pytest.raises(CheckpointError) as error:
                restore()
            assert [line.split() for line in str(error.value).splitlines()[2:5]] == [
                ["missing", "new", "float32[]", "-"],
                ["reshaped", "w", "float32[4]", "float32[3]"],
                ["extra", "old", "-", "float32[2]"],
            ]
    assert steps(tmp_path) == [1]


def test_a_reshaping_saver_may_change_a_shape(tmp_path):
    saved(tmp_path, 1, also=lambda: v1.get_variable("m", [2, 3]))
    options = {
        "also": lambda: v1.get_variable("m", [6]),
        "saver": lambda: v1.train.Saver(reshape=True),
    }
    with running(tmp_path, **options) as run:
        assert run.restore().step == 1


def test_extra_variables_resume_and_are_never_lost(tmp_path, caplog):
    saved(tmp_path, 1, also=lambda: v1.get_variable("old", initializer=8.0))
    with running(tmp_path, keep=1) as run:
        assert load(run.session, tmp_path).step == run.restore().step == run.restore().step == 1
        run.save(1, 2)
    assert "lacks: old" in caplog.text
    (kept,) = tmp_path.glob("kept*")
    assert dict(read_variables(find_checkpoint(kept).prefix))["old"] == 8


def test_find_checkpoint(tmp_path):
    with pytest.raises(CheckpointError, match="holds no checkpoint"):
        find_checkpoint(tmp_path)
    with running(tmp_path) as run:
        run.save(1)
        with pytest.raises(CheckpointError, match=r"no best.*KeepBestHook.*--keep_best"):
            find_checkpoint(tmp_path, "best")
        run.save(2, pin=["best"])
        run.save(3)
    assert [find_checkpoint(tmp_path, w).step for w in ("latest", "best", 1, "1")] == [3, 2, 1, 1]
    for ending in ("", ".index", ".meta", DATA):
        assert find_checkpoint(tmp_path / f"model.ckpt-2{ending}").pins == ("best",)
    assert find_checkpoint(tmp_path / "checkpoint").step == 3
    with pytest.raises(CheckpointError, match=r"holds: model\.ckpt-1, model\.ckpt-2"):
        find_checkpoint(tmp_path / "model.ckpt-9")
    assert list_checkpoints(tmp_path / "nowhere") == []


def test_a_chosen_checkpoint_never_falls_back(tmp_path):
    saved(tmp_path, 1, 2)
    flip(tmp_path / f"model.ckpt-2{DATA}")
    with running() as run, pytest.raises(CheckpointError, match="damaged"):
        load(run.session, tmp_path, 2)


def test_a_reader_keeps_up_with_a_rotating_writer(tmp_path, caplog):
    with running(tmp_path, keep=1) as writer, running() as reader:
        saver = v1.train.Saver()
        writer.save(0)
        thread = threading.Thread(target=writer.save, args=[n // 2 for n in range(80)])
        thread.start()
        try:
            while thread.is_alive():
                assert load(reader.session, tmp_path, saver=saver).step == reader.value
        finally:
            thread.join()
    assert find_checkpoint(tmp_path).step == 39
    assert "damaged" not in caplog.text


def test_read_variables_of_an_object_checkpoint(tmp_path):
    layer = tf.train.Checkpoint(kernel=tf.Variable([1.0, 2.0]))
    tf.train.Checkpoint(layer=layer).save(str(tmp_path / "ckpt"))
    values = read_variables(find_checkpoint(tmp_path).prefix)
    assert {name: value.tolist() for name, value in values} == {
        "layer/kernel": [1, 2],
        "save_counter": 1,
    }


def test_a_file_that_cannot_be_opened_is_not_taken_for_damage(tmp_path):
    saved(tmp_path, 1, 2)
    index = tmp_path / "model.ckpt-2.index"
    index.unlink()
    index.mkdir()  # Unreadable even to root, unlike a file with no permissions.
    with running(tmp_path) as run, pytest.raises(CheckpointError, match="Could not read"):
        run.restore()
    assert steps(tmp_path) == [1, 2]


def test_read_variables_names_damage(tmp_path):
    saved(tmp_path, 1)
    flip(tmp_path / f"model.ckpt-1{DATA}")
    with pytest.raises(CheckpointError, match="is damaged"):
        list(read_variables(tmp_path / "model.ckpt-1"))


def test_a_change_to_any_byte_of_the_index_never_gives_wrong_weights(tmp_path):
    with running(tmp_path) as run:
        run.save(1, 2)
        index = tmp_path / "model.ckpt-2.index"
        good = index.read_bytes()
        for place in range(len(good)):
            for mask in (0x01, 0x80):
                index.write_bytes(good[:place] + bytes([good[place] ^ mask]) + good[place + 1 :])
                run.set(0)
                assert load(run.session, tmp_path, saver=run.checkpointer.saver).step == run.value


def test_saving_and_restoring_work_outside_the_graph_context(tmp_path):
    with running(tmp_path) as run, concurrent.futures.ThreadPoolExecutor(1) as elsewhere:
        elsewhere.submit(run.save, 1).result()
        run.set(2)
        assert elsewhere.submit(run.restore).result().step == run.value == 1
