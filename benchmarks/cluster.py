"""Steps a second on two workers and a parameter server: monitrain beside a stock script.

python -m benchmarks.cluster [--rounds 3] [--seconds 3] [WORKLOAD ...]

A TensorFlow server has no authentication, so this moves into a network namespace that has nothing
but loopback. It needs Linux, with `unshare` and `ip`.
"""

import argparse
import itertools
import json
import logging
import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
import time
from typing import Any

import tensorflow.compat.v1 as tf

import monitrain as mt
from benchmarks.workloads import WORKLOADS, Workload

ROWS = 12_800
WARM_UP_STEPS = 50
FORK = multiprocessing.get_context("fork")  # This process imports TensorFlow, but runs nothing.
PORTS = itertools.count(2000)


class Clock(tf.train.SessionRunHook):
    """Times the global step on the chief, once both workers are under way."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.steps, self.start = seconds, 0, None
        self.ready, self.joined, self.rates = FORK.Event(), FORK.Event(), FORK.Queue()
        self.is_chief = False

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        self.step = tf.train.get_global_step(session.graph)
        self.ready.set()

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self.steps += 1
        if not self.is_chief:
            if self.steps == WARM_UP_STEPS:
                self.joined.set()
        elif self.start is None:
            if self.steps >= WARM_UP_STEPS and self.joined.is_set():
                self.start = (run_context.session.run(self.step), time.perf_counter())
        elif (elapsed := time.perf_counter() - self.start[1]) > self.seconds:
            self.rates.put((run_context.session.run(self.step) - self.start[0]) / elapsed)


def trainer(workload: Workload, directory: str, clock: Clock) -> None:
    config = mt.Config(
        run_dir=directory, last_step=10**9, batch_size=workload.batch_size, progress=False
    )
    mt.Trainer(workload.build, config, hooks=[clock]).train(workload.data(ROWS))


def script(session_class: Any, workload: Workload, directory: str, clock: Clock) -> None:
    """The usual between-graph script, with the hooks that do what the Trainer does."""
    config = json.loads(os.environ["TF_CONFIG"])
    job, index = config["task"]["type"], config["task"]["index"]
    server = tf.train.Server(config["cluster"], job, index)
    if job == "ps":
        server.join()
    if not clock.is_chief:
        clock.ready.wait()  # Or a stock worker would look for the chief again only in 30 s.
    device = f"/job:worker/task:{index}"
    with tf.Graph().as_default():
        with tf.device(tf.train.replica_device_setter(1, worker_device=device)):
            model = workload.build()
            tf.summary.scalar("loss", model.loss)
        hooks = [
            tf.train.StopAtStepHook(last_step=10**9),
            tf.train.NanTensorHook(model.loss),
            clock,
        ]
        filters = tf.ConfigProto(device_filters=["/job:ps", device])
        data, size = workload.data(ROWS), workload.batch_size
        with session_class(
            server.target, clock.is_chief, directory, hooks=hooks, config=filters
        ) as session:
            for at in itertools.cycle(range(index * size, ROWS - size, 2 * size)):
                batch = {model.inputs[name]: rows[at : at + size] for name, rows in data.items()}
                session.run(model.train_op, batch)


CONTENDERS = {
    "stock": lambda *args: script(tf.train.MonitoredTrainingSession, *args),
    "mt.MonitoredTrainingSession": lambda *args: script(mt.MonitoredTrainingSession, *args),
    "mt.Trainer": trainer,
}


def measure(who: str, workload: Workload, seconds: float) -> float:
    tasks, clock = [("worker", 0), ("worker", 1), ("ps", 0)], Clock(seconds)
    addresses = [f"127.0.0.1:{next(PORTS)}" for _ in tasks]
    cluster = {"worker": addresses[:2], "ps": addresses[2:]}

    def play(job: str, index: int, directory: str) -> None:
        task = {"type": job, "index": index}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
        clock.is_chief = (job, index) == tasks[0]
        CONTENDERS[who](workload, directory, clock)

    with tempfile.TemporaryDirectory() as directory:
        processes = [FORK.Process(target=play, args=(*task, directory)) for task in tasks]
        for process in processes:
            process.start()
        try:
            return clock.rates.get(timeout=120 + seconds)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["softmax", "mlp"], help=str([*WORKLOADS]))
    parser.add_argument("--rounds", type=int, default=3, help="how many to take the median of")
    parser.add_argument("--seconds", type=float, default=3, help="how long each is timed")
    options = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        spaces = ["--user", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
        again = ["sh", "-c", 'ip link set lo up && "$@"', "sh", sys.executable, *sys.orig_argv[1:]]
        os.execvp("unshare", ["unshare", *spaces, *again])
    logging.disable(logging.WARNING)
    print("| steps a second | " + " | ".join(CONTENDERS) + " |")
    print("| --- " * (1 + len(CONTENDERS)) + "|")
    for name in options.workloads:
        rates: dict[str, list[float]] = {who: [] for who in CONTENDERS}
        for who in [*CONTENDERS] * options.rounds:
            rates[who].append(measure(who, WORKLOADS[name], options.seconds))
        medians = [statistics.median(each) for each in rates.values()]
        cells = (f"{rate:,.0f} ({rate / medians[0]:.2f}x)" for rate in medians)
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
