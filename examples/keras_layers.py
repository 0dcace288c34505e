"""Keras layers inside a graph that is built by hand, with its own loss and optimiser."""

import keras
import tensorflow as tf

import monitrain as mt
from monitrain.builtin import load_data

v1 = tf.compat.v1


def build(input_shape, num_classes, learning_rate: float = 3e-3):
    x = v1.placeholder(tf.float32, [None, *input_shape], name="x")
    y = v1.placeholder(tf.int32, [None], name="y")
    training = v1.placeholder(tf.bool, [], name="training")

    encoder = keras.Sequential(
        [
            keras.layers.Flatten(),
            keras.layers.Dense(128, kernel_regularizer=keras.regularizers.L2(1e-4)),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.ReLU(),
            keras.layers.Dropout(0.2),
        ]
    )
    features = mt.call_layer(encoder, x, training=training)
    logits = features @ v1.get_variable("head", [128, num_classes])

    loss = v1.losses.sparse_softmax_cross_entropy(y, logits) + v1.losses.get_regularization_loss()
    correct = tf.equal(tf.argmax(logits, axis=1, output_type=tf.int32), y)
    return mt.Model(
        inputs={"x": x, "y": y},
        train_op=v1.train.AdamOptimizer(learning_rate).minimize(loss),
        loss=loss,
        metrics={"accuracy": tf.reduce_mean(tf.cast(correct, tf.float32))},
        outputs={"logits": logits},
        training=training,
    )


def main(run_dir=None):
    train, test = load_data("digits")
    trainer = mt.Trainer(build, mt.Config(run_dir=run_dir, epochs=10, seed=0))
    result = trainer.train(train, eval_data=test)
    print(f"Held-out accuracy: {result.metrics['accuracy']:.3f}")


if __name__ == "__main__":
    main()
