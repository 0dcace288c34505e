"""Runs scenarios on real clusters, inside a network namespace that has nothing but loopback.

One process imports TensorFlow, runs nothing, and forks every task.
"""

import contextlib
import importlib
import itertools
import json
import logging
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SECONDS = 60
_FORK = multiprocessing.get_context("fork")
_ports = itertools.count(2000)


def isolated(*command):
    """`command` in new network and process namespaces. Nothing that it starts outlives it."""
    user = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    unshare = ["unshare", *user, "--net", "--pid", "--fork", "--kill-child"]
    return [*unshare, "sh", "-c", 'ip link set lo up && "$@"', "sh", *map(str, command)]


class Stage:
    """The process in the namespace, as the tests see it."""

    def __init__(self):
        if not shutil.which("unshare"):
            pytest.skip("No network namespace can be made: unshare is not installed.")
        trial = subprocess.run(isolated("true"), capture_output=True, text=True, timeout=10)
        if trial.returncode:
            pytest.skip(f"No network namespace can be made: {trial.stderr.strip()}")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = isolated(sys.executable, "-c", f"import {__name__} as s; s.serve()")
        self._process = subprocess.Popen(command, cwd=ROOT, text=True, **pipes)

    def play(self, scenario, directory):
        print(
            json.dumps([scenario.__module__, scenario.__name__, str(directory)]),
            file=self._process.stdin,
            flush=True,
        )
        if problem := json.loads(self._process.stdout.readline()):
            logs = (
                f"--- {log.name}\n{log.read_text()[-1500:]}"
                for log in sorted(directory.glob("*.log"))
            )
            pytest.fail("\n".join([problem, *logs]), pytrace=False)

    def close(self):
        self._process.kill()
        self._process.communicate()


def on_stage(scenario):
    """Make a test of a function of a directory. It may run TensorFlow only in a `Process`."""

    def test(stage, tmp_path):
        stage.play(scenario, tmp_path)

    test.scenario = scenario
    return test


def serve():
    for line in sys.stdin:
        module, name, directory = json.loads(line)
        scenario = getattr(importlib.import_module(module), name).scenario
        importlib.import_module("monitrain.trainer.tasks")
        try:
            scenario(Path(directory))
            problem = None
        except Exception:
            problem = traceback.format_exc()
        for child in multiprocessing.active_children():
            child.kill()
            child.join()
        print(json.dumps(problem), flush=True)


class Process:
    """Calls `function` in a fork, with its output in a log."""

    _numbers = itertools.count()

    def __init__(self, directory, name, function, environment=()):
        self._stem = directory / f"{next(self._numbers):03}-{name}"
        self._stem.with_suffix(".log").touch()
        self._process = _FORK.Process(target=self._main, args=(function, environment))
        self._process.start()

    def _main(self, function, environment):
        os.environ.update(environment)
        log = os.open(self._stem.with_suffix(".log"), os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1), os.dup2(log, 2)
        logging.getLogger("monitrain").addHandler(logging.StreamHandler())
        self._stem.with_suffix(".result").write_bytes(pickle.dumps(function()))

    @property
    def log(self):
        return self._stem.with_suffix(".log").read_text()

    def signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join()

    def exit_code(self):
        self._process.join(SECONDS)
        assert self._process.exitcode is not None, f"{self._stem.name} has not exited."
        return self._process.exitcode

    def result(self):
        assert self.exit_code() == 0, f"{self._stem.name} exited with {self.exit_code()}."
        return pickle.loads(self._stem.with_suffix(".result").read_bytes())


class Cluster:
    """`Cluster(directory, chief=1, ps=2)`. Tasks are named like "chief0" and "ps1"."""

    def __init__(self, directory, patience=30, **counts):
        self._directory, self._patience = directory, patience
        self.jobs = {j: [f"127.0.0.1:{next(_ports)}" for _ in range(n)] for j, n in counts.items()}
        self.names = [f"{job}{index}" for job, count in counts.items() for index in range(count)]

    def start(self, name, function):
        config = {"cluster": self.jobs, "task": {"type": name[:-1], "index": int(name[-1])}}
        environment = {
            "TF_CONFIG": json.dumps(config),
            "MONITRAIN_PEER_TIMEOUT": str(self._patience),
        }
        return Process(self._directory, name, function, environment)

    def start_all(self, function):
        return {name: self.start(name, function) for name in self.names}

    def run(self, function):
        return {name: task.result() for name, task in self.start_all(function).items()}


def task_name():
    task = json.loads(os.environ["TF_CONFIG"])["task"]
    return f"{task['type']}{task['index']}"


def until(condition):
    deadline = time.monotonic() + SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError):
            if value := condition():
                return value
        time.sleep(0.02)
    raise TimeoutError("What the scenario waits for did not happen.")
