import json
import pathlib
import re
import shlex
import sys

import numpy as np
import pytest
from absl import flags

import monitrain as mt
from monitrain import checkpoints

LINE = "--model=line.py:build --data=line.py:load"


def read(path):
    return json.loads(pathlib.Path(path).read_text())


def weights(run_dir):
    return dict(checkpoints.read_variables(checkpoints.find_checkpoint(run_dir).prefix))


def last_build():
    return sys.modules["line"].calls[-1]


def test_plain_train_learns_the_digits_in_a_fresh_directory(cli):
    pathlib.Path("runs/mlp-1").mkdir(parents=True)
    out = cli("train").out
    assert read("runs/mlp-2/result.json")["metrics"]["accuracy"] >= 0.96
    assert re.search(r"Path: (xla|loop) ", out)
    assert out.count("To resume: monitrain train --run_dir=runs/mlp-2\n") == 2


def test_a_resume_needs_only_the_directory_and_is_exact(cli, monkeypatch):
    x = np.random.default_rng(0).normal(size=(40, 8, 8)).astype(np.float32)
    np.savez("my data.npz", x=x, y=np.arange(40) % 3)
    pathlib.Path("f").write_text(
        "model = cnn\nhidden = 5\ndata = my data.npz\nbatch-size 8\nseed 1"
    )
    cli("train --flagfile=f --run_dir=whole --epochs=2")
    out = cli("""train --flagfile f --run_dir "it's half" --last_step=3""").out
    resume = shlex.split(re.search("To resume: (.*)", out)[1])
    assert resume[-3:] == ["--run_dir", "it's half", "--last_step=3"]
    monkeypatch.chdir("whole")
    assert "--model=cnn" in cli("""train --run_dir="../it's half" --epochs=2""").err
    np.testing.assert_equal(weights("../it's half"), weights("."))


def test_parameters_are_typed_and_remembered(cli):
    cli(f"train {LINE} --run_dir=a --rate 1e-2 --sign=minus --output=5 --size=12 --model_freeze")
    assert last_build() == {"rate": 0.01, "sign": -1, "batch_size": 4, "output": 5}
    assert read("a/result.json")["step"] == 3
    cli(f"predict {LINE} --run_dir=a --output=p.npz --batch_size=6")
    assert last_build() == {"rate": 0.01, "sign": -1, "batch_size": 6, "output": 5}
    assert np.load("p.npz")["file"].shape == (12,)


@pytest.mark.parametrize("command", ["train", "check", "evaluate", "predict", "export"])
def test_code_that_a_directory_names_is_not_run(cli, command):
    pathlib.Path("a").mkdir()
    pathlib.Path("a/trap.py").write_text("open('ran', 'w')")
    memory = {"model": "a/trap.py:f", "data": "a.trap:f", "options": {}, "params": {}, "own": {}}
    checkpoints.write_json("a/command.json", {**memory, "format_version": 1})
    assert f"{command} --run_dir=a --model=a/trap.py:f" in cli(f"{command} --run_dir=a", 1).err
    if command != "export":
        assert "--data=a.trap:f" in cli(f"{command} --run_dir=a --model=mlp", 1).err
    assert not pathlib.Path("ran").exists()


def test_a_run_made_in_python_keeps_its_settings_and_asks_for_its_model(cli):
    sys.path.append(".")
    line = __import__("line")
    config = mt.Config(run_dir="a", epochs=1, batch_size=2, progress=False)
    mt.Trainer(line.build, config, params={"rate": 0.25, "batch_size": 2}).train(line.load())
    assert "Give --model and --data" in cli("train --run_dir=a", 1).err
    cli("train --model=line:build --data=line:load --run_dir=a --epochs=2")
    assert last_build()["rate"] == 0.25
    assert read("a/result.json")["step"] == 8


def test_a_refused_resume_leaves_the_remembered_flags(cli):
    cli("train --run_dir=a --hidden=4 --last_step=1")
    assert "does not match" in cli("train --run_dir=a --hidden=5", 1).err
    assert "nothing to watch" in cli("train --run_dir=a --keep_best=accurcy", 1).err
    assert cli("train --run_dir=a").err.startswith(
        "From the run: --model=mlp --data=digits --last_step=1 --hidden=4\n"
    )
    pathlib.Path("a/command.json").write_text('{"format_version": 1, "model": 3}')
    assert "damaged" in cli("train --run_dir=a", 1).err


def test_the_best_is_kept_and_patience_stops_the_run(cli):
    np.savez("d.npz", x_train=np.eye(2), y_train=[0, 1], x_test=np.eye(2), y_test=[1, 0])
    out = cli("train --data=d.npz --run_dir=a --epochs=50 --keep_best=loss --patience=3").out
    assert "Stopped at step 4 (early_stopping)" in out
    best = json.loads(cli("evaluate --run_dir=a --checkpoint=best --json").out)
    assert best["step"] == 1
    assert best["metrics"]["loss"] < read("a/result.json")["metrics"]["loss"]


def test_a_model_files_own_flags_work_and_their_text_is_not_stored(cli):
    with open("line.py", "a") as file:
        file.write(
            "from absl import flags\n"
            "WIDTH = flags.DEFINE_integer('width', 1, 'How wide.')\n"
            "KEY = flags.DEFINE_string('key', '', 'A secret.')\n"
            "EPOCHS = flags.DEFINE_integer('epochs', 2, 'Mine.')\n"
        )
    assert "How wide." in cli(f"train {LINE} --help").out
    cli(f"train {LINE} --run_dir=a --width 3 --key=hunter2")
    line = sys.modules["line"]
    assert (line.WIDTH.value, line.KEY.value, read("a/result.json")["step"]) == (3, "hunter2", 4)
    assert "hunter2" not in pathlib.Path("a/command.json").read_text()
    for name in ("width", "key"):
        flags.FLAGS[name].unparse()
    assert "trained with --key" in cli(f"train {LINE} --run_dir=a --epochs=3", 1).err
    cli(f"train {LINE} --run_dir=a --epochs=3 --key=")
    assert (line.WIDTH.value, line.EPOCHS.value) == (3, 3)
    cli(f"train {LINE} --run_dir=a --epochs=4")  # The key was at its default.


@pytest.mark.keras_3
def test_a_keras_model_is_named_by_its_attribute(cli):
    pathlib.Path("net.py").write_text(
        "import keras, monitrain as mt\n"
        "def make(num_classes, width: 'int' = 2):\n"
        "    layers = keras.layers\n"
        "    head = layers.Dense(num_classes, activation='softmax')\n"
        "    return keras.Sequential([layers.Flatten(), layers.Dense(width), head])\n"
        "loss = 'sparse_categorical_crossentropy'\n"
        "model = mt.Model.from_keras(make, loss=loss, optimizer='sgd')\n"
    )
    cli("train --model=net.py:model --width=7 --last_step=1 --run_dir=a")
    assert (64, 7) in [value.shape for value in weights("a").values()]


def test_main_gives_a_script_every_command(cli, capfd):
    sys.path.append(".")
    line = __import__("line")
    steps = []

    class Counter(mt.hooks.Hook):
        def after_run(self, run_context, run_values):
            steps.append(self.run.step)

    def main(*argv):
        with pytest.raises(SystemExit) as ended:
            mt.main(line.build, line.load, hooks=[Counter()], argv=argv, epochs=2, run_dir="a")
        assert ended.value.code == 0
        return capfd.readouterr().out

    main("--sign=minus")
    assert steps == [1, 2, 3, 4]
    main("--last_step=6")
    assert steps[4:] == [5, 6]
    assert main("evaluate").startswith("step 6  loss ")
    assert last_build()["sign"] == -1
    assert re.search(r"(?s)evaluate.*--rate:.*NUMBER.*--epochs:.*default: .2.", main("--help"))


def test_check_names_the_path_and_writes_nothing(cli):
    assert re.search(r"No problems found.\nPath: \w+", cli("check").out)
    assert not pathlib.Path("runs").exists()


def test_a_file_of_all_absls_flags_is_read_as_absl_reads_it(cli):
    with open("line.py", "a") as file:
        file.write("from absl import flags\nNOTE = flags.DEFINE_string('note', '', 'Why.')\n")
    cli(f"check {LINE} --note='\"a\" fix --rate=2 for #12'")
    flags.FLAGS.append_flags_into_file("saved.flags")
    flags.FLAGS["note"].unparse()
    cli(f"check {LINE} --flagfile=saved.flags")
    assert sys.modules["line"].NOTE.value == '"a" fix --rate=2 for #12'
    assert last_build()["rate"] == 0.1
