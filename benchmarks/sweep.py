"""Time 12 short trials: `mt.sweep` against one stock subprocess for each, equally many at a time.

Both sides are timed from the start of Python, load the same file, train the same graph with
checkpoints, and evaluate. The sweep also writes its table and its plot. It is timed twice, as a
script that imports TensorFlow itself pays for that import as well as the trials' one.
"""

import argparse
import concurrent.futures
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

GRID = {"learning_rate": [3e-4, 1e-3, 3e-3, 1e-2], "hidden": [32, 64, 128]}
STEPS, BATCH = 200, 64


def network(learning_rate, hidden):
    import tensorflow.compat.v1 as tf

    x, y = tf.placeholder(tf.float32, [None, 784]), tf.placeholder(tf.int32, [None])
    features = tf.nn.relu(x @ tf.get_variable("w1", [784, hidden]))
    logits = features @ tf.get_variable("w2", [hidden, 10])
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits))
    step = tf.train.get_or_create_global_step()
    return x, y, loss, tf.train.AdamOptimizer(learning_rate).minimize(loss, step)


def write_data(directory):
    random = np.random.default_rng(0)
    y = random.integers(10, size=21_000, dtype=np.int32)
    x = random.random((10, 784), np.float32)[y] / 10 + random.random((len(y), 784), np.float32)
    np.savez(directory / "data.npz", x=x - 0.55, y=y)


def load_data(directory):
    data = dict(np.load(directory / "data.npz"))
    return {k: v[1000:] for k, v in data.items()}, {k: v[:1000] for k, v in data.items()}


def stock_trial(directory, learning_rate, hidden):
    import tensorflow.compat.v1 as tf

    train, test = load_data(directory)
    with tf.Graph().as_default():
        x, y, loss, train_op = network(learning_rate, hidden)
        run_dir = str(directory / f"stock-{learning_rate}-{hidden}")
        with tf.train.MonitoredTrainingSession(checkpoint_dir=run_dir) as session:
            for rows in np.random.permutation(len(train["y"]))[: STEPS * BATCH].reshape(-1, BATCH):
                session.run(train_op, {x: train["x"][rows], y: train["y"][rows]})
            return float(session.run(loss, {x: test["x"], y: test["y"]}))


def sweep(directory, jobs, imports_tensorflow):
    import monitrain as mt

    if imports_tensorflow:
        import tensorflow  # noqa: F401

    def build(learning_rate, hidden):
        x, y, loss, train_op = network(learning_rate, hidden)
        return mt.Model(inputs={"x": x, "y": y}, train_op=train_op, loss=loss)

    train, test = load_data(directory)
    run_dir = tempfile.mkdtemp(dir=directory)
    config = mt.Config(run_dir=run_dir, last_step=STEPS, batch_size=BATCH, progress=False)
    trials = mt.sweep(build, config, GRID, data=train, eval_data=test, jobs=jobs)
    return [trial.result.metrics["loss"] for trial in trials]


def in_subprocess(function, directory, *arguments):
    call = json.dumps([function.__name__, str(directory), *arguments])
    done = subprocess.run(
        [sys.executable, __file__, "--call", call], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def stock_loop(directory, jobs):
    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        points = itertools.product(*GRID.values())
        return list(pool.map(lambda point: in_subprocess(stock_trial, directory, *point), points))


def timed(name, run, stock_secs=None):
    start = time.perf_counter()
    losses = run()
    secs = time.perf_counter() - start
    ratio = f"  {stock_secs / secs:.1f}x sooner" if stock_secs else ""
    print(f"{name:44}{secs:6.1f} s  best loss {min(losses):.3f}{ratio}", flush=True)
    return secs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="trials at a time, on both sides")
    parser.add_argument("--call", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.call:
        name, directory, *rest = json.loads(arguments.call)
        print(json.dumps(globals()[name](Path(directory), *rest)))
        return
    with tempfile.TemporaryDirectory() as temporary:
        directory, jobs = Path(temporary), arguments.jobs
        write_data(directory)
        print(f"12 trials of {STEPS} steps, {jobs} at a time")
        stock = timed("stock subprocesses", lambda: stock_loop(directory, jobs))
        timed("mt.sweep", lambda: in_subprocess(sweep, directory, jobs, False), stock)
        timed(
            "mt.sweep, after the script's own TF import",
            lambda: in_subprocess(sweep, directory, jobs, True),
            stock,
        )


if __name__ == "__main__":
    main()
