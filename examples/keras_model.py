"""Train a Keras model on handwritten digits, and get an ordinary Keras model back."""

import keras

import monitrain as mt
from monitrain.builtin import load_data


def make_model(input_shape, num_classes, hidden: int = 128, dropout: float = 0.2):
    return keras.Sequential(
        [
            keras.Input(input_shape),
            keras.layers.Flatten(),
            keras.layers.Dense(hidden, kernel_regularizer=keras.regularizers.L2(1e-4)),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.ReLU(),
            keras.layers.Dropout(dropout),
            keras.layers.Dense(num_classes),
        ]
    )


build = mt.Model.from_keras(
    make_model,
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    optimizer=keras.optimizers.Adam(3e-3),
    metrics=["accuracy"],
)


def main(run_dir=None):
    train, test = load_data("digits")
    trainer = mt.Trainer(build, mt.Config(run_dir=run_dir, epochs=10, seed=0))
    result = trainer.train(train, eval_data=test)
    print(f"Held-out accuracy: {result.metrics['accuracy']:.3f}")

    model = trainer.keras_model()
    guesses = model.predict(test["x"], verbose=0).argmax(axis=1)
    print(f"The same weights in Keras: {(guesses == test['y']).mean():.3f}")


if __name__ == "__main__":
    main()
