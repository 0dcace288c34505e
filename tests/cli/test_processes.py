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
    assert "--learning_rate=NUMBER" in done.stdout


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


def test_a_crash_while_loading_stays_visible_and_kernels_are_chosen_first():
    pathlib.Path("crash.py").write_text(
        "import os, sys\n"
        "assert 'tensorflow' not in sys.modules\n"
        "os.write(2, b'oneDNN custom operations are on\\n')\n"
        "os.write(2, b'last words ' + os.environb.get(b'TF_ENABLE_ONEDNN_OPTS', b'-'))\n"
        "os.kill(os.getpid(), 9)\n"
    )
    done = python("-m", "monitrain", "train", "--model=crash.py:build")
    assert done.stderr == "last words " + ("1" if os.uname().machine == "x86_64" else "-")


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
