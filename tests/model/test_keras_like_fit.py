"""Whatever `fit` trains, `from_keras` trains to the same weights and scores, or refuses by name."""

import functools

import cloudpickle
import keras
import numpy as np
import pytest
import tensorflow as tf

import monitrain as mt
from tests.support import config

if keras.__version__.startswith("2."):
    pytest.skip("needs Keras 3", allow_module_level=True)

from keras import layers, ops, optimizers

v1 = tf.compat.v1
RNG = np.random.default_rng(0)
X = RNG.normal(size=(24, 3)).astype("float32")
DATA = {"x": X, "y": X @ np.float32([[1], [-2], [0.5]])}
IDS = {"x": RNG.integers(0, 5, (24, 4)), "y": DATA["y"]}
WORDS = {"x": RNG.choice(["a cat", "the dog", "a bird sang"], 24).astype(object), "y": DATA["y"]}


def dense(units=1, **options):
    return layers.Dense(units, kernel_initializer=keras.initializers.HeNormal(1), **options)


def stack(*parts, shape=(3,), dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *parts, dense()])


def embedding(**options):
    return layers.Embedding(9, 2, keras.initializers.HeNormal(2), **options)


class Within(keras.metrics.Metric):
    def __init__(self, tolerance):
        super().__init__(name="within")
        self.tolerance = tf.constant(tolerance)
        self.parts = [keras.metrics.Mean(), keras.metrics.Sum()]
        self.least = self.add_variable((), "zeros")

    def update_state(self, y, predicted, sample_weight=None):
        error = ops.abs(y - predicted)
        for part in self.parts:
            part.update_state(ops.cast(error < self.tolerance, "float32"))
        self.least.assign(ops.minimum(self.least, ops.min(error)))

    def reset_state(self):
        super().reset_state()
        self.least.assign(np.inf)

    def result(self):
        mean, count = (part.result() for part in self.parts)
        return {"within": mean, "count": count, "least": self.least + 0}


class Pinball(keras.losses.Loss):
    def __init__(self, quantile=0.5):
        super().__init__()
        self.quantile = tf.constant(quantile)

    def call(self, y, predicted):
        return ops.maximum(self.quantile * (y - predicted), (self.quantile - 1) * (y - predicted))


class Warmup(optimizers.schedules.LearningRateSchedule):
    def __init__(self, peak):
        self.peak = peak

    def __call__(self, step):
        return self.peak * ops.minimum(ops.cast(step + 1, "float32") / 4, 1)


class Signed(optimizers.Optimizer):
    def __init__(self, rate, gain=1.0):
        super().__init__(rate)
        self.gain = gain

    def build(self, variables):
        super().build(variables)
        self.sums = [self.add_variable_from_reference(v, "sum") for v in variables]

    def apply_gradients(self, pairs):
        return super().apply_gradients([(gradient + 0.3, v) for gradient, v in pairs])

    def update_step(self, gradient, variable, learning_rate):
        total = self.sums[self._get_variable_index(variable)]
        self.assign_add(total, gradient)
        self.assign_sub(variable, self.gain * learning_rate * ops.tanh(total))


class Tracked(layers.Layer):
    def __init__(self):
        super().__init__()
        self.size = keras.metrics.Mean(name="size")

    def call(self, x):
        self.size.update_state(ops.mean(x**2))
        self.add_loss(0.1 * x**2)
        return x


class NoMode(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm, self.head = layers.BatchNormalization(), dense()

    def call(self, x):
        return self.head(self.norm(x))


class OwnLoss(NoMode):
    def compile(self, optimizer, power=2):
        super().compile(optimizer)
        self.power, self.error = power, keras.metrics.Mean(name="error")

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        self.error.update_state(ops.abs(y - y_pred))
        return ops.mean(ops.abs(y - y_pred) ** self.power)


class OwnMetrics(NoMode):
    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        return super().compute_metrics(x, y, 2 * y_pred, sample_weight)


class ExtraHead(NoMode):
    def __init__(self):
        super().__init__()
        self.extra = dense(2)

    def call(self, x, training=False):
        if training:
            self.add_loss(ops.mean(self.extra(x) ** 2))
        return self.head(x)


def compiled(network, *arguments, **options):
    network.compile(*arguments, **options)
    return network


def with_rate_set():
    network = compiled(stack(), optimizers.SGD(1.0), "mse", loss_weights=[0.5])
    network.optimizer.learning_rate = 0.05
    return network


def with_scale_frozen():
    network = stack(norm := layers.BatchNormalization(momentum=0.5))
    norm.gamma.trainable = norm.beta.trainable = False
    return network


def with_weights_assigned():
    network = stack()
    network.layers[0].kernel.value.assign(tf.random.stateless_normal([3, 1], [1, 2]))
    return network


def adapted(layer, values):
    layer.adapt(values)
    return layer


def used_optimizer():
    optimizer = optimizers.Adam(0.05)
    optimizer.apply([tf.ones(7)], [keras.Variable(np.ones(7, "float32"))])
    return optimizer


def half_precision():
    network = stack(dense(4, dtype="mixed_float16"))
    inner = optimizers.SGD(0.05)
    return compiled(network, optimizers.LossScaleOptimizer(inner, 2.0**17, 2), "mse")


def case(make=stack, data=DATA, **options):
    """`options` makes the arguments of `compile`; None if `make` compiles."""
    return make, data, options.get("options", dict)


def pooled(*parts):
    return stack(*parts, layers.GlobalAveragePooling1D(), shape=(4,), dtype="int64")


CASES = {
    "subclasses": case(
        options=lambda: {
            "optimizer": Signed(Warmup(0.1), gain=0.5),
            "loss": Pinball(0.9),
            "metrics": [Within(1.5), keras.metrics.R2Score(), "mae"],
        }
    ),
    "functions": case(
        options=lambda: {
            "optimizer": optimizers.Nadam(lambda: 0.05, clipvalue=0.5, weight_decay=0.1),
            "loss": functools.partial(keras.losses.huber, delta=0.1),
            "metrics": [keras.metrics.MeanMetricWrapper(keras.losses.huber, "huber", delta=0.2)],
        }
    ),
    "loss scale": case(
        options=lambda: {"optimizer": optimizers.LossScaleOptimizer(optimizers.SGD(0.1), 4.0, 2)}
    ),
    "overflow": case(half_precision, options=None),
    "layer's metric": case(lambda: stack(dense(2), Tracked())),
    "no training argument": case(NoMode),
    "own compile and loss": case(lambda: compiled(OwnLoss(), "sgd", power=3), options=None),
    "own compute_metrics": case(OwnMetrics, options=lambda: {"metrics": ["mae"]}),
    "layer for training only": case(ExtraHead),
    "rate set later": case(with_rate_set, options=None),
    "scale frozen": case(with_scale_frozen),
    "assigned weights": case(with_weights_assigned),
    "spectral norm": case(lambda: stack(layers.SpectralNormalization(dense(1)))),
    "normalisation": case(lambda: stack(adapted(layers.Normalization(), 2 * X + 1))),
    "one-hot lookup": case(
        lambda: stack(
            layers.IntegerLookup(vocabulary=[1, 2], output_mode="one_hot"), shape=(), dtype="int64"
        ),
        IDS | {"x": IDS["x"][:, 0]},
    ),
    "adapted lookup, mask, constraint": case(
        lambda: pooled(
            adapted(layers.IntegerLookup(mask_token=0), IDS["x"]),
            embedding(mask_zero=True, embeddings_constraint=keras.constraints.UnitNorm(1)),
        ),
        IDS,
        options=lambda: {"optimizer": optimizers.Adam(0.05, clipnorm=0.1)},
    ),
    "text": case(
        lambda: stack(
            adapted(layers.TextVectorization(output_mode="count"), WORDS["x"]),
            shape=(),
            dtype="string",
        ),
        WORDS,
    ),
}


def trained(build, data=DATA):
    trainer = mt.Trainer(build, config(epochs=2, batch_size=8, shuffle=False, fast=False))
    return trainer, trainer.train(data, data)


def assert_same(trainer, result, reference, data):
    reference.fit(data["x"], data["y"], batch_size=8, epochs=2, shuffle=False, verbose=0)
    for ours, theirs in zip(trainer.keras_model().weights, reference.weights, strict=True):
        if ours.name != "vector_u":
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 1e-3, 1e-4, err_msg=ours.path)
    scores = reference.evaluate(data["x"], data["y"], batch_size=8, verbose=0, return_dict=True)
    assert result.metrics == pytest.approx(scores, rel=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_training_and_evaluation_equal_those_of_fit(name):
    make, data, options = CASES[name]
    arguments = (lambda: {"optimizer": "sgd", "loss": "mse", **options()}) if options else dict
    build = mt.Model.from_keras(make, **arguments())
    if name == "subclasses":  # As a sweep sends it to its workers.
        build = cloudpickle.loads(cloudpickle.dumps(build))
    reference = compiled(make(), **arguments()) if options else make()
    assert_same(*trained(build, data), reference, data)


@pytest.mark.skipif(not hasattr(optimizers, "MultiOptimizer"), reason="needs a newer Keras")
def test_each_part_of_a_model_may_have_its_own_optimiser():
    def optimizer():
        choices = optimizers.OptimizerMap(optimizers.Adam(0.05), {".*bias": optimizers.Adam(0.2)})
        return optimizers.MultiOptimizer(choices)

    build = mt.Model.from_keras(stack, loss="mse", optimizer=optimizer())
    assert_same(*trained(build), compiled(stack(), optimizer(), "mse"), DATA)


def test_an_optimiser_that_has_trained_another_model_starts_afresh():
    build = mt.Model.from_keras(stack, loss="mse", optimizer=used_optimizer())
    assert_same(*trained(build), compiled(stack(), optimizers.Adam(0.05), "mse"), DATA)


def test_an_optimisers_variables_are_named_after_its_class():
    build = mt.Model.from_keras(stack, loss="mse", optimizer=optimizers.Adam(name="mine"))
    assert "adam/sequential_dense_kernel_momentum" in trained(build)[0].variables()


def test_a_v1_optimiser_applies_constraints():
    def make():
        return keras.Sequential([dense(kernel_constraint=keras.constraints.NonNeg())])

    def by_hand():
        x, y = v1.placeholder(tf.float32, [None, 3]), v1.placeholder(tf.float32, [None, 1])
        loss = tf.reduce_mean((mt.call_layer(make(), x, training=True) - y) ** 2)
        return mt.Model(inputs={"x": x, "y": y}, loss=loss, train_op=optimizer.minimize(loss))

    optimizer = v1.train.GradientDescentOptimizer(0.1)
    reference = compiled(make(), optimizers.SGD(0.1), "mse")
    reference.fit(*DATA.values(), batch_size=8, epochs=2, shuffle=False, verbose=0)
    for build in (mt.Model.from_keras(make, loss="mse", optimizer=optimizer), by_hand):
        kernel = trained(build)[0].variables()["sequential/dense/kernel"]
        np.testing.assert_allclose(kernel, reference.get_weights()[0], atol=1e-5)


def test_an_assertion_in_a_layer_runs():
    class Positive(layers.Layer):
        def call(self, x):
            tf.debugging.assert_positive(x, "not positive")
            return x

    with pytest.raises(tf.errors.InvalidArgumentError, match="not positive"):
        trained(mt.Model.from_keras(lambda: stack(Positive()), loss="mse", optimizer="sgd"))


class RawState(keras.metrics.Metric):
    def __init__(self):
        super().__init__()
        self.total = tf.Variable(0.0, name="total")

    def update_state(self, y, predicted, sample_weight=None):
        self.total.assign_add(tf.reduce_sum(y))

    def result(self):
        return self.total


class StartsFromWeights(Signed):
    def build(self, variables):
        super().build(variables)
        self.assign(self.sums[0], variables[0])


class OwnPrediction(NoMode):
    def predict_step(self, data):
        return 0


def halved():
    network = stack()
    network.layers[0].kernel.assign(network.layers[0].kernel / 2)
    return network


def copied():
    network = stack()
    network.set_weights(stack().get_weights())
    return network


OUTSIDE = tf.constant(2.0)


def outside(y, predicted):
    return OUTSIDE * (y - predicted) ** 2


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (halved, {}, "kernel is set from a variable"),
        (
            copied,
            {},
            r"copied \(test_\w+.py:\d+: .*get_weights.* needs a tensor's value",
        ),
        (stack, {"loss": outside}, r"outside \(.*OUTSIDE.* made outside the model's graph"),
        (stack, {"metrics": [RawState()]}, "self.add_variable"),
        (stack, {"optimizer": StartsFromWeights(0.1)}, "StartsFromWeights.build assigns"),
        (OwnPrediction, {}, "overrides predict_step"),
        (stack, {"optimizer": None, "loss": None}, "is not compiled"),
        (
            stack,
            {"optimizer": optimizers.LossScaleOptimizer(optimizers.SGD(use_ema=True))},
            "use_ema",
        ),
        (
            lambda: stack(embedding(embeddings_constraint="unit_norm"), layers.Flatten()),
            {"optimizer": v1.train.AdamOptimizer()},
            "constraint of an embedding",
        ),
    ],
)
def test_what_cannot_equal_fit_is_refused_by_name(make, options, message):
    with pytest.raises(mt.UsageError, match=message):
        trained(mt.Model.from_keras(make, **{"loss": "mse", "optimizer": "sgd", **options}))
