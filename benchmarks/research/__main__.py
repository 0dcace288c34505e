"""Time the research models, and print the table of docs/performance.md.

python -m benchmarks.research [MODEL ...] [--who NAME] [--rounds 3] [--seconds 1]
"""

import argparse
import collections
import functools
import importlib.util
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from benchmarks.research import timing

SIX = ["lenet", "resnet20", "vae", "lstm_lm", "lstm_classifier", "bert"]
MODELS = [*SIX, "text_cnn", "audio_cnn", "speech_cnn", "mlp_2017"]
STOCK = functools.partial(timing.in_session, ours=False)
# Contenders that can share a process, with that process's oneDNN setting.
PROCESSES = [
    # oneDNN joins ops under other names, which would hide them from the count of arithmetic.
    ("0", {"stock, oneDNN off": STOCK, "arithmetic alone": timing.arithmetic_limit}),
    (
        "1",
        {
            "stock, oneDNN on": STOCK,
            "session": functools.partial(timing.in_session, ours=True),
            "Trainer": timing.in_trainer,
            "Trainer, bfloat16": functools.partial(timing.in_trainer, mixed_precision=True),
        },
    ),
    ("1", {"PyTorch": timing.in_torch} if importlib.util.find_spec("torch") else {}),
]


def measure(options: argparse.Namespace) -> dict[tuple[str, str], float]:
    samples = collections.defaultdict(list)
    for onednn, contenders in PROCESSES * options.rounds:
        chosen = {who: f for who, f in contenders.items() if who in (options.who or contenders)}
        settings = {"TF_ENABLE_ONEDNN_OPTS": onednn, "TF_CPP_MIN_LOG_LEVEL": "3"}
        context = multiprocessing.get_context("spawn")
        with mock.patch.dict(os.environ, settings), ProcessPoolExecutor(1, context) as pool:
            for name in options.models or MODELS:
                for who, function in chosen.items():
                    if seconds := pool.submit(function, name, options.seconds).result():
                        samples[name, who].append(seconds)
    return {key: statistics.median(values) for key, values in samples.items()}


def report(found: dict[tuple[str, str], float]) -> None:
    names, whose = (list(dict.fromkeys(part)) for part in zip(*found, strict=True))
    stock = {
        name: min(
            (s for (n, who), s in found.items() if n == name and "stock" in who), default=None
        )
        for name in names
    }

    def cell(name: str, who: str) -> str:
        if (seconds := found.get((name, who))) is None:
            return ""
        gain = f" ({stock[name] / seconds:.2f}x)" if stock[name] and "stock" not in who else ""
        return f"{seconds * 1e3:.3g}{gain}" if seconds < 1 else f"{seconds * 1e3:,.0f}{gain}"

    def mean(who: str) -> str:
        if "stock" in who or not all((name, who) in found and stock[name] for name in SIX):
            return ""
        return f"{statistics.geometric_mean(stock[n] / found[n, who] for n in SIX):.2f}x"

    rows = [[name, *(cell(name, who) for who in whose)] for name in names]
    rows.append(["the six, geometric mean", *map(mean, whose)])
    for row in (["ms a step", *whose], ["---"] * (len(whose) + 1), *rows):
        print("| " + " | ".join(row) + " |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.research", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--who", action="append", help="time only this contender")
    parser.add_argument("--rounds", type=int, default=3, help="how many to take the median of")
    parser.add_argument("--seconds", type=float, default=1, help="how long to time each for")
    report(measure(parser.parse_args()))
