"""Export a model that takes images of any size, and serve it with TensorFlow alone.

The reshape in the `Lambda` layer depends on the input's size at run time.
"""

import sys

import keras
import numpy as np
import tensorflow as tf

import monitrain as mt


def pixels_in_a_row(images):
    shape = tf.shape(images)
    return tf.reshape(images, [shape[0], shape[1] * shape[2], 3])


def make_model():
    return keras.Sequential(
        [
            keras.Input([None, None, 3]),
            keras.layers.Lambda(pixels_in_a_row, output_shape=(None, 3)),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(1),
        ]
    )


def main(path="exported"):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(512, 4, 4, 3)).astype(np.float32)
    brightness = images.mean(axis=(1, 2, 3))

    build = mt.Model.from_keras(make_model, loss="mse", optimizer=keras.optimizers.SGD(0.5))
    trainer = mt.Trainer(build, mt.Config(last_step=200, seed=0))
    trainer.train({"x": images, "y": brightness})
    trainer.export(path)

    loaded = tf.saved_model.load(path)
    served = loaded.signatures["serving_default"](x=tf.fill([1, 7, 11, 3], 0.25))
    print(f"Brightness of a 7 x 11 image of 0.25: {served['output'][0, 0]:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
