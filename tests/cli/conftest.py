import shlex
import sys
import types

import pytest
from absl import flags

from monitrain.cli.app import run

LINE = """
from __future__ import annotations
import enum
import numpy as np
import tensorflow.compat.v1 as tf
import monitrain as mt

class Sign(enum.Enum):
    PLUS = 1
    MINUS = -1

calls = []

def build(rate: float = 0.1, sign: Sign = Sign.PLUS, batch_size=4, output=2, freeze=False):
    calls.append(dict(rate=rate, sign=sign.value, batch_size=batch_size, output=output))
    x, y = tf.placeholder(tf.float32, [None]), tf.placeholder(tf.float32, [None])
    guess = sign.value * x * tf.get_variable("w", initializer=0.0)
    loss = tf.reduce_mean(tf.square(guess - y))
    outputs = {"file": guess, "=name": tf.fill(tf.shape(x), "=1+1")}
    train_op = tf.train.GradientDescentOptimizer(rate).minimize(loss)
    return mt.Model(inputs={"x": x, "y": y}, train_op=train_op, loss=loss, outputs=outputs)

def load(size: int = 8):
    x = np.linspace(-1, 1, size, dtype=np.float32)
    return {"x": x, "y": 3 * x}
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs a command line in this process, in a directory that holds line.py."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    sys.modules.pop("line", None)  # Another test may have loaded a file of this name.
    (tmp_path / "line.py").write_text(LINE)
    known = set(flags.FLAGS)

    def call(line, status=0):
        capfd.readouterr()
        returned = run(shlex.split(line))
        out, err = capfd.readouterr()
        assert returned == status, err
        return types.SimpleNamespace(out=out, err=err)

    yield call
    flags.FLAGS.remove_flag_values(set(flags.FLAGS) - known)
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
