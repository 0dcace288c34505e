"""What is compared with what, and how one measurement is taken."""

import functools
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from tensorflow.compat import v1

import monitrain as mt
from benchmarks import contenders, costs
from benchmarks.workloads import WORKLOADS, images
from monitrain.builtin import load_data

partial = functools.partial
STOCK = partial(contenders.own_loop, session=v1.train.MonitoredTrainingSession)
OURS = {
    "stock": STOCK,
    "session": partial(contenders.own_loop, session=mt.MonitoredTrainingSession),
    "Trainer": contenders.trainer,
}
WIDE = {**OURS, "Trainer, use_fast_kernels": partial(contenders.trainer, fast_kernels=True)}
PEERS = {
    **OURS,
    "command line": contenders.command_line,
    "Trainer, plain hook": partial(contenders.trainer, hooks=(contenders.EveryStep(),)),
    "stock, FeedValidatorHook": partial(STOCK, validate=True),
    "stock, oneDNN off": STOCK,
    "Keras": contenders.keras_fit,
    "Keras, 50 steps a call": partial(contenders.keras_fit, steps_per_execution=50),
    "Keras, the same with XLA": partial(
        contenders.keras_fit, steps_per_execution=50, jit_compile=True
    ),
    "tensorpack, fed": partial(contenders.tensorpack, queue=False),
    "tensorpack, queued": partial(contenders.tensorpack, queue=True),
}
MAIN = ["softmax", "mlp", "cnn"]
# Steps to warm up for, which takes the Trainer past compiling, and steps to time.
STEPS = {
    "softmax": (2000, 4000),
    "mlp": (2000, 3000),
    "cnn": (100, 200),
    "mlp-batch-8": (2000, 3000),
    "mlp-batch-1024": (100, 400),
    "mlp-dropout": (2400, 2000),
    "mlp-wide": (100, 200),
    "cnn-batch-norm": (100, 100),
    "lstm": (100, 200),
    "embedding": (2400, 2000),
    "transformer": (100, 100),
    "300-variables": (100, 200),
}


def each(function: Callable, *whose: str, **options: object) -> dict[str, Callable]:
    return {who: partial(function, who=who, **options) for who in whose}


# A table is its unit, its scale from seconds, its workloads and its contenders.
TABLES = {
    "peers": ("µs a step", 1e6, MAIN, PEERS),
    "wide": ("µs a step", 1e6, [name for name in WORKLOADS if name not in MAIN], WIDE),
    "tf.data": ("µs a step", 1e6, ["mlp"], {k: partial(f, tf_data=True) for k, f in OURS.items()}),
    "evaluate": (
        "µs a batch",
        1e6,
        MAIN,
        each(costs.inference, "stock", "Trainer", task="evaluate"),
    ),
    "predict": ("µs a batch", 1e6, MAIN, each(costs.inference, "stock", "Trainer", task="predict")),
    "start": (
        "ms",
        1e3,
        [*MAIN, "lstm", "transformer", "300-variables"],
        each(costs.short_run, *OURS),
    ),
    "resume": ("ms", 1e3, [*MAIN, "mlp-dropout", "transformer"], each(costs.resume, *OURS)),
    "checkpoint": ("ms lost", 1e3, ["mlp"], each(costs.checkpoint_stall, "stock", "session")),
    "memory": ("MB gained", 1, ["softmax"], each(costs.memory_growth, "Trainer")),
}


@functools.cache
def data_for(maker: Callable, directory: str | None) -> dict:
    if maker is not images or directory is None:
        return maker(60_000)
    train, _ = load_data(directory)
    return {"x": train["x"].reshape(-1, 784), "y": train["y"].astype("int32")}


def measure(table: str, who: str, name: str, directory: str | None) -> float:
    with tempfile.TemporaryDirectory() as scratch, open(os.devnull, "w") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
        data = data_for(WORKLOADS[name].data, directory)
        return TABLES[table][3][who](contenders.Job(name, data, *STEPS[name], Path(scratch)))


def in_own_process(table: str, who: str, name: str, directory: str | None) -> float:
    """Forked from this one, which has loaded TensorFlow and the data but has run nothing."""
    data_for(WORKLOADS[name].data, directory)
    changes = {"TF_ENABLE_ONEDNN_OPTS": "0"} if "oneDNN off" in who else {}
    context = multiprocessing.get_context("spawn" if changes else "fork")
    with mock.patch.dict(os.environ, changes), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(measure, table, who, name, directory).result()
