"""An RNN on long sequences cut into short pieces. A hook carries its state from piece to piece."""

import numpy as np
import tensorflow as tf

import monitrain as mt

v1 = tf.compat.v1
STREAMS, PIECE, DELAY, UNITS = 32, 6, 2, 24


class CarryState(mt.hooks.Hook):
    """Feeds each step the state that the one before ended in, across a resume too."""

    def __init__(self, initial, final):
        zeros = np.zeros((STREAMS, UNITS), np.float32)
        super().__init__(
            fetches=final,
            feeds={initial: lambda step: self.state},
            eval_feeds={initial: zeros},  # An evaluation starts from these,
            eval_carry={initial: final},  # and carries a state of its own.
        )
        self.state = zeros

    def after_run(self, run_context, run_values):
        self.state = run_values.results

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


def build():
    x = v1.placeholder(tf.float32, [STREAMS, PIECE], name="x")
    y = v1.placeholder(tf.float32, [STREAMS, PIECE], name="y")
    state = initial = v1.placeholder(tf.float32, [STREAMS, UNITS], name="state")
    cell, head = v1.get_variable("cell", [UNITS + 1, UNITS]), v1.get_variable("head", [UNITS, 1])
    guesses = []
    for value in tf.split(x, PIECE, axis=1):
        state = tf.tanh(tf.concat([state, value], axis=1) @ cell)
        guesses.append(state @ head)
    loss = tf.reduce_mean(tf.square(tf.concat(guesses, axis=1) - y))
    return mt.Model(
        inputs={"x": x, "y": y},
        train_op=v1.train.AdamOptimizer(0.01).minimize(loss),
        loss=loss,
        hooks=[CarryState(initial, state)],
    )


def pieces(count=400, seed=0):
    """The task is to repeat the input of `DELAY` ticks ago, which may be in the piece before."""
    x = np.random.default_rng(seed).normal(size=(STREAMS, count * PIECE))
    y = np.roll(x, DELAY, axis=1)
    return list(zip(np.hsplit(x, count), np.hsplit(y, count), strict=True))


def main(run_dir=None):
    trainer = mt.Trainer(build, mt.Config(run_dir=run_dir, seed=0))
    result = trainer.train(pieces(), eval_data=pieces(50, seed=1))
    print(f"Loss {result.metrics['loss']:.3f}; with no state it could not beat {DELAY / PIECE:.3f}")


if __name__ == "__main__":
    main()
