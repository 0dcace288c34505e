import os
import pathlib
import shlex
import signal
import subprocess
import sys
import time

import pytest

from monitrain import checkpoints

EXAMPLE = pathlib.Path(__file__).parents[2] / "examples/trainer_with_flags.py"


@pytest.fixture(autouse=True)
def as_a_user_has_it(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("TF_CPP_MIN_LOG_LEVEL", "TF_ENABLE_ONEDNN_OPTS"):
        monkeypatch.delenv(name, raising=False)


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)


def test_help_flags_and_typos_need_no_tensorflow():
    script = """
import sys, monitrain as mt
from monitrain.cli.app import COMMANDS, run
assert [run([name, "--help"]) for name in COMMANDS] == [0] * len(COMMANDS)
assert (run([]), run(["train", "--hiden=1"])) == (0, 1)
mt.flags.define()
assert "tensorflow" not in sys.modules
"""
    done = python("-c", script)
    assert done.returncode == 0, done.stderr
    assert "--learning_rate:" in done.stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_process_with_no_noise(number):
    command = [sys.executable, "-m", "monitrain", "train", "--last_step=1e9", "--noprogress"]
    command.append("--save_every_secs=0.1")
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert process.stdout.readline() == "Run directory: runs/mlp-1\n"
            resume = shlex.split(process.stdout.readline().removeprefix("To resume: "))
            while process.poll() is None and len(checkpoints.list_checkpoints("runs/mlp-1")) < 2:
                time.sleep(0.05)
            process.send_signal(number)
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert resume == [*command, "--run_dir=runs/mlp-1"]
    assert process.returncode == -number
    assert [line for line in err.splitlines() if number.name not in line] == []
    assert "To resume: " in out


def test_loading_hides_only_the_known_noise_and_kernels_are_chosen_first():
    pathlib.Path("noisy.py").write_text(
        "import os, sys\n"
        "assert 'tensorflow' not in sys.modules\n"
        "os.write(2, b'oneDNN custom operations are on\\n')\n"
        "os.write(2, b'native ' + os.environb.get(b'TF_ENABLE_ONEDNN_OPTS', b'-'))\n"
        "print('python', file=sys.stderr)\n"
        "def build(): ...\n"
    )
    done = python("-m", "monitrain", "train", "--model=noisy.py:build", "--help")
    assert done.stderr == "python\nnative " + ("1" if os.uname().machine == "x86_64" else "-")


def test_a_crash_while_loading_shows_where_it_happened():
    pathlib.Path("crash.py").write_text("import os\nos.abort()")
    done = python("-m", "monitrain", "train", "--model=crash.py:build")
    assert "Fatal Python error: Aborted" in done.stderr
    assert 'crash.py", line 2' in done.stderr


def test_tf1_files_train_and_the_run_remembers_it():
    pathlib.Path("old.py").write_text(
        "import tensorflow as tf, monitrain as mt\n"
        "def build():\n"
        "    loss = tf.square(tf.get_variable('w', initializer=1.0))\n"
        "    step = tf.train.GradientDescentOptimizer(0.25).minimize(loss)\n"
        "    return mt.Model(inputs={}, train_op=step, loss=loss)\n"
    )
    command = [
        "-m",
        "monitrain",
        "train",
        "--model=old.py:build",
        "--data=none",
        "--run_dir=a",
        "--noprogress",
    ]
    assert python(*command, "--tf1", "--last_step=1").stderr == ""
    done = python(*command, "--last_step=3")
    assert "--tf1" in done.stderr
    assert "loss 0.0625" in done.stdout


def test_the_flags_show_in_a_scripts_own_help():
    pathlib.Path("options.py").write_text("import monitrain as mt\nmt.flags.define(epochs=3)")
    pathlib.Path("script.py").write_text("import options\nfrom absl import app\napp.run(print)")
    assert "--warm_start_include" in python("script.py", "--help").stdout


def test_the_example():
    done = python(EXAMPLE, "--epochs=5", "--noprogress")
    assert done.stdout == "Slopes after 80 steps: 1.00 -2.00 3.00\n", done.stderr


def test_a_sweep_ignores_tf_config_and_its_parent_needs_no_tensorflow(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", "a trial that read this would fail")
    script = """
import sys
from monitrain.cli.app import run
command = "sweep --run_dir=s --grid=hidden=2 --last_step=1 --noprogress".split()
assert run(command) == run(command) == 0
assert "tensorflow" not in sys.modules
"""
    done = python("-c", script)
    assert done.returncode == 0, done.stderr
