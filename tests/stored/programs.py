"""The programs that made the runs in this directory. Changing one would unmatch it from its run.

Each takes a directory and a last step, and returns all that a resume has to get right.
`python -m tests.stored.programs DIRECTORY` stores a run of each with the installed release, and in
`resumed.json` what that release returns when it resumes them.
"""

import json
import pathlib
import shutil
import sys
import tempfile

import numpy as np
import tensorflow as tf

import monitrain as mt

v1 = tf.compat.v1
X = np.sin(np.arange(60, dtype=np.float32)).reshape(20, 3)
DATA = {"x": X, "y": X @ np.float32([1, -2, 3])}
HELD_OUT = {"x": X, "y": DATA["y"] / 4}  # Training passes its optimum early.


class Tally(mt.hooks.Hook):
    """A user's hook, with each kind of value that the state format has."""

    def __init__(self, amount):
        self.amount = amount
        self.state = {"sums": np.zeros(2, np.int16), "pair": (0, float("inf")), "raw": b"", 7: None}

    def after_run(self, run_context, run_values):
        self.state["sums"] += self.amount
        self.state["pair"] = (self.state["pair"][0] + 1, self.state["pair"][1])
        self.state["raw"] += bytes([self.run.step % 256])

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = dict(state)

    def summary(self):
        return [self.state["sums"].tolist(), str(self.state["pair"]), self.state["raw"].hex()]


def _fit(x, y, optimizer, dropout=0.0):
    weights = v1.get_variable("w", initializer=tf.zeros(3))
    loss = tf.reduce_mean((tf.reduce_sum(x * weights, 1) - y) ** 2)
    if dropout:
        noisy = tf.reduce_mean((tf.reduce_sum(tf.nn.dropout(x, dropout) * weights, 1) - y) ** 2)
    return {"loss": loss, "train_op": optimizer.minimize(noisy if dropout else loss)}


def fed(rate=0.05, dropout=0.0, plateau=False):
    x = v1.placeholder(tf.float32, [None, 3], name="x")
    y = v1.placeholder(tf.float32, [None], name="y")
    hooks = []
    if plateau:
        initial, rate = rate, v1.placeholder(tf.float32, [], name="rate")
        hooks.append(mt.hooks.ReduceOnPlateauHook(rate, initial, factor=0.5, patience=3))
    parts = _fit(x, y, v1.train.MomentumOptimizer(rate, 0.5), dropout)
    return mt.Model(inputs={"x": x, "y": y}, hooks=hooks, **parts)


def _pipeline(cache=False):
    rows = tf.data.Dataset.from_tensor_slices(DATA)
    return (rows.cache() if cache else rows).shuffle(8, seed=1).batch(3)


def _train(build, directory, last_step, data, eval_data=None, params=None, hooks=(), **options):
    options = {"seed": 3, "batch_size": 3, "keep_checkpoints": 1, "log_every_steps": 2, **options}
    config = mt.Config(run_dir=directory, last_step=last_step, progress=False, **options)
    trainer = mt.Trainer(build, config, params=params, hooks=hooks)
    result = trainer.train(data, eval_data)
    found = {"step": result.step, "stop_reason": result.stop_reason, "history": result.history}
    return trainer, found | {"w": trainer.variables()["w"].tolist()}


def arrays(directory, last_step):
    """A seed known only to the directory, dropout, a best checkpoint, and hooks with state."""
    tallies = [Tally(1), Tally(10)]
    extra = mt.hooks.EvalHook(data=DATA, every_steps=4, name="seen")
    best = mt.hooks.KeepBestHook("eval/loss")
    hooks = [*tallies, best, mt.hooks.EarlyStoppingHook("eval/loss", patience=12), extra]
    params = {"dropout": 0.25, "plateau": True}
    options = {"seed": None, "eval_every_steps": 1}
    trainer, found = _train(fed, directory, last_step, DATA, HELD_OUT, params, hooks, **options)
    return found | {
        "best": [best.best_step, trainer.evaluate(HELD_OUT, checkpoint="best")["loss"]],
        "tallies": [tally.summary() for tally in tallies],
        "evaluations": [[step, float(metrics["loss"])] for step, metrics in extra.history],
    }


def batches(directory, last_step):
    data = [{name: DATA[name][start : start + 3] for name in DATA} for start in range(0, 20, 3)]
    return _train(fed, directory, last_step, data, epochs=9)[1]


def dataset(directory, last_step):
    return _train(fed, directory, last_step, _pipeline(), epochs=9)[1]


def cached_dataset(directory, last_step):
    return _train(fed, directory, last_step, _pipeline(cache=True).repeat())[1]


def graph_input(directory, last_step):
    def build():
        batch = v1.data.make_initializable_iterator(_pipeline()).get_next()
        return mt.Model(inputs={}, **_fit(batch["x"], batch["y"], v1.train.AdamOptimizer(0.05)))

    return _train(build, directory, last_step, None, epochs=9)[1]


def compiled(directory, last_step):
    """Long enough to be compiled, under a hook that sees every step."""
    hooks = [v1.train.SessionRunHook(), mt.hooks.Hook(fetches="w/Read/ReadVariableOp:0")]
    options = {"batch_size": 4, "log_every_steps": 500}
    params = {"rate": 1e-4, "dropout": 0.25}
    return _train(fed, directory, last_step, DATA, None, params, hooks, **options)[1]


def session(directory, last_step):
    with tf.Graph().as_default():
        step, tally = v1.train.get_or_create_global_step(), Tally(2)
        parts = _fit(X, DATA["y"], v1.train.AdamOptimizer(0.05))
        with tf.control_dependencies([parts["train_op"]]):
            advance = step.assign_add(1)
        hooks = [tally, v1.train.StopAtStepHook(last_step=last_step)]
        with mt.MonitoredTrainingSession(checkpoint_dir=directory, hooks=hooks) as sess:
            while not sess.should_stop():
                sess.run(advance)
    saved = dict(mt.checkpoints.read_variables(mt.checkpoints.find_checkpoint(directory).prefix))
    return {"w": saved["w"].tolist(), "tally": tally.summary()}


def sweep(directory, last_step):
    config = mt.Config(run_dir=directory, last_step=last_step, keep_checkpoints=1, progress=False)
    data = {"x": np.arange(12.0).reshape(6, 2) / 8, "y": np.arange(6) % 2}
    grid = {"learning_rate": [0.1, 0.01]}
    trials = mt.sweep(mt.builtin.mlp, config, grid, data=data, params={"hidden": 2})
    return [[t.params, t.reused, t.result.step, t.result.metrics] for t in trials]


# The step at which each is stored, and the step that it is resumed to.
STEPS = {
    arrays: (9, 30),
    batches: (9, 20),
    dataset: (9, 20),
    cached_dataset: (9, 20),
    graph_input: (9, 20),
    compiled: (1502, 1600),
    session: (9, 20),
    sweep: (3, 3),
}
# Large, or particular to one machine, and no resume reads them.
_LEFT_OUT = ("*.meta", "graph.pbtxt", "events.*", ".lock", "*.png", "*.log", ".progress.json")


def store(home):
    resumed = {}
    for program, (stored_at, last_step) in STEPS.items():
        place = home / program.__name__
        with tempfile.TemporaryDirectory() as scratch:
            program(f"{scratch}/first", stored_at)
            shutil.copytree(f"{scratch}/first", place, ignore=shutil.ignore_patterns(*_LEFT_OUT))
            resumed[place.name] = program(shutil.copytree(place, f"{scratch}/second"), last_step)
    lines = [f"{json.dumps(k)}: {json.dumps(v, default=float)}" for k, v in resumed.items()]
    (home / "resumed.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    store(pathlib.Path(sys.argv[1]))
