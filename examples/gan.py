"""A small GAN. One step is five critic updates and one generator update, each on its own batch."""

import numpy as np
import tensorflow as tf

import monitrain as mt

v1 = tf.compat.v1


def network(name, x, hidden=32):
    with v1.variable_scope(name, reuse=v1.AUTO_REUSE):
        h = x @ v1.get_variable("w1", [x.shape[1], hidden]) + v1.get_variable("b1", [hidden])
        return tf.tanh(h) @ v1.get_variable("w2", [hidden, 1]) + v1.get_variable("b2", [1])


def build(learning_rate: float = 3e-3, critic_updates: int = 5):
    real = v1.placeholder(tf.float32, [None, 1], name="real")
    fake = network("generator", tf.random.normal([tf.shape(real)[0], 4]))
    on_real, on_fake = network("critic", real), network("critic", fake)
    critic_loss = tf.reduce_mean(tf.nn.softplus(-on_real) + tf.nn.softplus(on_fake))
    generator_loss = tf.reduce_mean(tf.nn.softplus(-on_fake))

    def update(loss, scope):
        optimiser = v1.train.AdamOptimizer(learning_rate, beta1=0.5)
        return optimiser.minimize(loss, var_list=v1.trainable_variables(scope))

    critic, generator = update(critic_loss, "critic"), update(generator_loss, "generator")
    return mt.Model(
        inputs={"real": real},
        train_op=mt.InOrder([critic] * critic_updates + [generator]),
        loss=generator_loss,
        metrics={"critic_loss": critic_loss},
        outputs={"sample": fake},
    )


def main(run_dir=None):
    data = {"real": np.random.default_rng(0).normal(2.0, 0.5, (4096, 1))}
    trainer = mt.Trainer(build, mt.Config(run_dir=run_dir, last_step=600, seed=0))
    trainer.train(data)
    samples = trainer.predict(data)["sample"]
    print(f"Wanted mean 2.0 and deviation 0.5; got {samples.mean():.2f} and {samples.std():.2f}")


if __name__ == "__main__":
    main()
