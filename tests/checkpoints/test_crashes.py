import contextlib
import os
import random
import select
import shutil
import signal
import subprocess
import sys
import time

import pytest
import tensorflow as tf

from monitrain import files
from monitrain.checkpoints import (
    Checkpointer,
    find_checkpoint,
    list_checkpoints,
    read_variables,
)
from monitrain.errors import CheckpointError
from tests.checkpoints.runs import LARGE, running

# Each run is a fork of a process that has imported TensorFlow, since importing takes seconds.
WRITERS = """
import itertools, os, signal, sys
from tests.checkpoints.runs import LARGE, running

signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for line in sys.stdin:
    if os.fork() == 0:
        with running(line.strip(), size=LARGE, keep=1) as run:
            start = run.restore()
            child = os.fork()
            if child == 0:
                signal.pause()
            first = start.step if start else 0
            run.save(first, pin=["best"])
            os.write(1, f"{os.getpid()} {child}\\n".encode())
            for step in itertools.count(first + 1):
                run.save(step, step)
"""


def test_kill_9_while_saving_loses_nothing_and_leaves_no_lock(tmp_path, request):
    rng = random.Random(0)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", WRITERS]
    with subprocess.Popen(command, cwd=request.config.rootpath, **pipes) as writers:
        for _ in range(4):
            print(tmp_path, file=writers.stdin, flush=True)
            assert select.select([writers.stdout], [], [], 120)[0]
            writer, its_child = map(int, writers.stdout.readline().split())
            try:
                try:
                    with pytest.raises(CheckpointError, match="Another run"), running(tmp_path):
                        pass
                    time.sleep(rng.uniform(0, 0.2))
                    committed = find_checkpoint(tmp_path).step
                finally:
                    os.kill(writer, signal.SIGKILL)
                with contextlib.suppress(ProcessLookupError):
                    while True:
                        os.kill(writer, 0)
                        time.sleep(0.01)
                with running(tmp_path, size=LARGE) as run:
                    checkpoint = run.restore()
                    assert committed <= checkpoint.step == run.value == checkpoint.state()["value"]
            finally:
                os.kill(its_child, signal.SIGKILL)
            assert find_checkpoint(tmp_path, "best").step <= checkpoint.step
    assert not list(tmp_path.glob("damaged*"))


@pytest.mark.parametrize("step", [2, 3], ids=["same step", "next step"])
def test_a_crash_after_any_file_operation_leaves_the_old_save_or_the_new(
    tmp_path, monkeypatch, step
):
    live, crashes = tmp_path / "live", []

    def copying(operation):
        def wrapper(*args):
            operation(*args)
            crashes.append(shutil.copytree(live, tmp_path / str(len(crashes))))

        return wrapper

    with running(live, keep=1) as run:
        run.save(2, pin=["best"])
        with monkeypatch.context() as patch:
            for name in ("move", "remove"):
                patch.setattr(files, name, copying(getattr(files, name)))
            run.save(step, value=9, pin=["best"] if step == 3 else [])

    values = []
    with running() as run:
        saver = tf.compat.v1.train.Saver(max_to_keep=1)
        for directory in crashes:
            assert dict(read_variables(tf.train.latest_checkpoint(str(directory))))["w"][0] in (
                2,
                9,
            )
            run.checkpointer = Checkpointer(directory, saver)
            run.checkpointer.open()
            checkpoint = run.restore()
            assert checkpoint.state()["value"] == run.value
            best = find_checkpoint(directory, "best")
            assert dict(read_variables(best.prefix))["w"][0] == best.state()["value"]
            assert best.state()["value"] == 2 or (step == 3 and best.step == 3)
            values.append(run.value)
            run.save(checkpoint.step)
            run.save(4, pin=["best"])
            run.checkpointer.close()
            whole = tuple(os.path.basename(c.prefix) + "." for c in list_checkpoints(directory))
            assert len(whole) <= 3
            others = {name for name in os.listdir(directory) if not name.startswith(whole)}
            assert others == {".lock", "checkpoint", "graph.pbtxt"}
    assert values == sorted(values) and set(values) == {2, 9}
