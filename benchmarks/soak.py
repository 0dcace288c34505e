"""Kill one run again and again at random moments; it must end as the unbroken run does.

python -m benchmarks.soak [--kills 200] [--seed 0]
"""

import argparse
import collections
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import monitrain as mt
from monitrain.builtin import load_data, mlp
from monitrain.checkpoints import find_checkpoint, list_checkpoints, read_variables
from monitrain.trainer import Trainer

_FORK = multiprocessing.get_context("fork")  # TensorFlow is loaded here, but has run nothing.


def train(directory: Path, last_step: int) -> None:
    config = mt.Config(
        run_dir=directory,
        last_step=last_step,
        seed=0,
        save_every_steps=23,
        keep_checkpoints=2,
        eval_every_steps=170,
        log_every_steps=40,
        progress=False,
    )
    hooks = [mt.hooks.KeepBestHook("loss")]
    Trainer(mlp, config, params={"dropout": 0.2}, hooks=hooks).train(*load_data("digits"))


def start(directory: Path, last_step: int) -> multiprocessing.Process:
    process = _FORK.Process(target=train, args=(directory, last_step))
    process.start()
    return process


def outcome(directory: Path, last_step: int) -> dict:
    process = start(directory, last_step)
    process.join()
    if process.exitcode:
        sys.exit(f"The run in {directory} failed.")
    latest, best = (find_checkpoint(directory, which) for which in ("latest", "best"))
    return {
        "weights": dict(read_variables(latest.prefix)),
        "best weights": dict(read_variables(best.prefix)),
        "history": latest.state()["history"],
    }


def saved_step(directory: Path) -> int:
    saved = list_checkpoints(directory) if directory.exists() else []
    return saved[-1].step if saved else -1


def kill_once(directory: Path, chance: random.Random) -> str:
    """Kill a run while it starts, or shortly after it has got going. Says when the kill fell."""
    before, process = saved_step(directory), start(directory, 10**9)
    if chance.random() < 0.3:
        time.sleep(chance.uniform(0, 1))
    else:
        while process.is_alive() and saved_step(directory) <= before:
            time.sleep(0.01)
        time.sleep(chance.uniform(0, 0.05))
    if not process.is_alive():
        sys.exit("A run ended by itself.")
    process.kill()
    process.join()
    after, staging = saved_step(directory), directory / ".staging"
    if after < before:
        sys.exit(f"Step {before} was saved, and is lost.")
    if after == before:
        return "before its first save"
    return "during a save" if any(files for _, _, files in os.walk(staging)) else "between saves"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as scratch:
        killed, unbroken = Path(scratch, "killed"), Path(scratch, "unbroken")
        moments = collections.Counter(kill_once(killed, chance) for _ in range(options.kills))
        last_step = saved_step(killed) + 500
        np.testing.assert_equal(outcome(killed, last_step), outcome(unbroken, last_step))
    print(f"{options.kills} kills ({dict(moments)}) over {last_step:,} steps.")
    print("The weights, the best weights and the history equal the unbroken run's, bit for bit.")


if __name__ == "__main__":
    main()
