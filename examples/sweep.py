"""Try six settings, two at a time, then load the best model.

Run it again and it trains nothing; add a value to the grid and it trains only what is new.
"""

import tensorflow as tf

import monitrain as mt
from monitrain.builtin import load_data

v1 = tf.compat.v1


def build(learning_rate=1e-3, hidden=64):
    x = v1.placeholder(tf.float32, [None, 8, 8], name="x")
    y = v1.placeholder(tf.int32, [None], name="y")
    features = tf.nn.relu(tf.reshape(x, [-1, 64]) @ v1.get_variable("hidden", [64, hidden]))
    logits = features @ v1.get_variable("output", [hidden, 10])
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
    correct = tf.equal(tf.argmax(logits, 1, tf.int32), y)
    return mt.Model(
        inputs={"x": x, "y": y},
        train_op=v1.train.AdamOptimizer(learning_rate).minimize(loss),
        loss=loss,
        metrics={"accuracy": tf.reduce_mean(tf.cast(correct, tf.float32))},
    )


def main(run_dir="runs/digits-sweep"):
    train, test = load_data("digits")
    config = mt.Config(run_dir=run_dir, last_step=500, eval_every_steps=50, log_every_steps=50)
    grid = {"learning_rate": [1e-3, 3e-3, 1e-2], "hidden": [16, 128]}
    trials = mt.sweep(build, config, grid, data=train, eval_data=test, metric="accuracy", jobs=2)

    best = trials.best
    trainer = mt.Trainer(build, mt.Config(run_dir=best.run_dir), params=best.params)
    print(best.params, trainer.evaluate(test))


if __name__ == "__main__":
    main()
