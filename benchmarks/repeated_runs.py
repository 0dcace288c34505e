"""Many Trainer runs in one process: does anything grow, and is the last run the first? Linux only.

python -m benchmarks.repeated_runs [--runs 200] [--only plain keras plain-xla keras-xla]
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import monitrain as mt
from monitrain.builtin.datasets import load_data
from monitrain.builtin.models import mlp

STEPS = 50


class Usage(NamedTuple):
    megabytes: float
    threads: int
    descriptors: int


def usage() -> Usage:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd"))
    return Usage(pages * os.sysconf("SC_PAGE_SIZE") / 1e6, *counts)


def plain(input_shape: tuple[int, ...], num_classes: int) -> mt.Model:
    return mlp(input_shape, num_classes, hidden=32, dropout=0.1)


def network(input_shape: tuple[int, ...], num_classes: int) -> Any:
    import keras

    layers = keras.layers
    hidden = [layers.Dense(32, activation="relu"), layers.BatchNormalization()]
    return keras.Sequential(
        [keras.Input(input_shape), layers.Flatten(), *hidden, layers.Dense(num_classes, "softmax")]
    )


with_keras = mt.Model.from_keras(
    network, loss="sparse_categorical_crossentropy", optimizer="adam", metrics=["accuracy"]
)

CASES = {"plain": plain, "keras": with_keras, "plain-xla": plain, "keras-xla": with_keras}


def first_compiled_step(build: Callable[..., Any]) -> int:
    plan = mt.Trainer(build, mt.Config(last_step=10**6)).check(load_data("digits")[0]).plan
    if plan.path != "xla":
        raise SystemExit(f"No step would be compiled here. {plan.reason}")
    return plan.first_step


def run_once(build: Callable[..., Any], steps: int, run_dir: str | None) -> dict[str, np.ndarray]:
    """Train, evaluate and read the weights, with none of the tidying that a user could forget."""
    train, test = load_data("digits")
    config = mt.Config(run_dir=run_dir, last_step=steps, seed=0, progress=False)
    trainer = mt.Trainer(build, config)
    trainer.train(train, eval_data=test)
    return trainer.variables()


def same(first: dict[str, np.ndarray], last: dict[str, np.ndarray]) -> bool:
    return first.keys() == last.keys() and all(np.array_equal(first[k], last[k]) for k in first)


def growth(seen: list[Usage]) -> str:
    """Compare the last quarter with the second; the first loads code and fills pools."""
    quarter = len(seen) // 4
    early, late = seen[quarter : 2 * quarter], seen[-quarter:]
    before, after = (Usage(*map(max, zip(*part, strict=True))) for part in (early, late))
    each = (after.megabytes - before.megabytes) / (len(seen) - 2 * quarter)
    return (
        f"memory {before.megabytes:.0f} -> {after.megabytes:.0f} MB ({each:+.2f} a run), "
        f"threads {before.threads} -> {after.threads}, "
        f"descriptors {before.descriptors} -> {after.descriptors}"
    )


def measure(name: str, runs: int) -> None:
    build = CASES[name]
    steps = STEPS + (first_compiled_step(build) if name.endswith("xla") else 0)
    seen, times, first = [], [], None
    with tempfile.TemporaryDirectory() as root:
        for number in range(runs):
            began = time.perf_counter()
            last = run_once(build, steps, os.path.join(root, str(number)))
            times.append(time.perf_counter() - began)
            seen.append(usage())
            first = first or last
    print(
        f"{name:10} {runs} runs of {statistics.median(times):.2f} s: {growth(seen)}, "
        f"last run {'equals' if same(first, last) else 'DIFFERS FROM'} the first",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    for case in arguments.only:
        measure(case, arguments.runs)
