import inspect

import cloudpickle
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers

import monitrain as mt
from monitrain.diagnostics.mistakes import Findings, find_mistakes
from monitrain.model.building import build_model
from monitrain.model.keras import to_keras

pytestmark = pytest.mark.keras_3
v1 = tf.compat.v1
RNG = np.random.default_rng(0)
DATA = {"x": RNG.normal(1, 2, (16, 5)).astype("float32"), "y": RNG.integers(0, 3, 16)}
CLASSES = "sparse_categorical_crossentropy"


def body():
    return [
        layers.Dense(
            8,
            use_bias=False,
            kernel_regularizer="l2",
            activity_regularizer=keras.regularizers.L1(1e-3),
            kernel_constraint=keras.constraints.MaxNorm(0.9),
        ),
        layers.BatchNormalization(momentum=0.5),
        layers.Dropout(0.3, seed=1),
        layers.Dense(3, activation="softmax"),
    ]


def sequential():
    return keras.Sequential(body())


def functional():
    hidden = x = keras.Input([5])
    for layer in body():
        hidden = layer(hidden)
    return keras.Model(x, hidden)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.parts = body()
        self.shared = layers.Dropout(0.2, seed=2)

    def call(self, x, training=False):
        x = self.shared(self.shared(x))
        x = x + keras.ops.cast(x == 0, "float32")
        for layer in self.parts:
            x = layer(x)
        self.add_loss(keras.ops.mean(x**2))
        return x


def partly_frozen():
    network = functional()
    network.layers[1].trainable = network.layers[2].trainable = False
    return network


def recurrent():
    lstm = layers.LSTM(4, dropout=0.2, recurrent_dropout=0.2, seed=3)
    return keras.Sequential([layers.Reshape((5, 1)), lstm, layers.Dense(3, activation="softmax")])


def built(build, data=DATA, params=None, seed=0, freeze=()):
    specs = {name: tf.TensorSpec([None, *a.shape[1:]], a.dtype) for name, a in data.items()}
    facts = {"specs": specs, "input_shape": data["x"].shape[1:] if "x" in data else None}
    return build_model(build, params or {}, seed=seed, facts=facts, freeze=freeze).model


def train(model, steps, data=DATA):
    """The first weights, each step's loss, then the last weights and an evaluation."""
    feed = {tensor: data[name] for name, tensor in model.inputs.items()}
    with model.graph.as_default(), v1.Session() as session:
        session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        variables = {v.op.name: v for v in v1.global_variables()}
        first = session.run(variables)
        losses = [session.run([model.train_op, model.step_loss], feed)[1] for _ in range(steps)]
        session.run([v.initializer for v in v1.get_collection(v1.GraphKeys.METRIC_VARIABLES)])
        scores = {
            "loss": session.run([model.loss, [u for _, u in model.metrics.values()]], feed)[0]
        }
        scores |= session.run({name: value for name, (value, _) in model.metrics.items()})
        return first, losses, session.run(variables), scores


def decaying_adamw():
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.5)
    optimizer = keras.optimizers.AdamW(rate, weight_decay=0.5, global_clipnorm=1.0)
    optimizer.exclude_from_weight_decay(var_names=["gamma"])
    return optimizer


@pytest.mark.parametrize(
    ("make", "optimizer"),
    [
        (sequential, lambda: "adam"),
        (functional, decaying_adamw),
        (Subclassed, lambda: keras.optimizers.SGD(0.1, momentum=0.9)),
        (partly_frozen, lambda: keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)),
        (recurrent, lambda: "rmsprop"),
    ],
)
def test_training_equals_fit_from_the_same_weights(make, optimizer):
    metrics = ["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(2, name="top_2")]
    model = built(mt.Model.from_keras(make, loss=CLASSES, optimizer=optimizer(), metrics=metrics))
    first, losses, last, scores = train(model, steps=4)

    reference = to_keras(model, first)
    reference.compile(optimizer(), CLASSES, metrics=metrics, jit_compile=False)
    history = reference.fit(*DATA.values(), batch_size=16, epochs=4, shuffle=False, verbose=0)
    assert losses == pytest.approx(history.history["loss"], rel=1e-4)
    for ours, theirs in zip(to_keras(model, last).weights, reference.weights, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-4, err_msg=ours.path)
    assert scores == pytest.approx(
        reference.evaluate(*DATA.values(), verbose=0, return_dict=True), rel=1e-4
    )
    assert last["global_step"] == 4
    assert find_mistakes([model.train_op], list(model.inputs.values()), model.loss) == Findings()


def test_a_v1_optimiser_takes_the_steps_of_its_keras_twin():
    ours, theirs = (
        train(built(mt.Model.from_keras(functional, loss=CLASSES, optimizer=optimizer)), 3)[1]
        for optimizer in (v1.train.MomentumOptimizer(0.1, 0.9), keras.optimizers.SGD(0.1, 0.9))
    )
    assert ours[0] == theirs[0]
    assert ours == pytest.approx(theirs, rel=0.05)


def unseeded(hidden=4):
    return keras.Sequential([layers.Dense(hidden), layers.Dropout(0.5), layers.Dense(3, "softmax")])


def test_a_later_build_equals_the_first_and_names_are_keras_paths():
    def fresh():
        unseeded()
        return mt.Model.from_keras(unseeded, loss=CLASSES, optimizer=keras.optimizers.SGD(0.1, 0.9))

    first, build = train(built(fresh()), steps=3), fresh()
    np.testing.assert_equal(train(built(cloudpickle.loads(cloudpickle.dumps(build))), 3), first)
    assert {"sequential/dense/kernel", "sequential/dense_1/bias"} < first[0].keys()
    assert not any("learning_rate" in name for name in first[0])
    assert train(built(build, seed=1), steps=1)[1] != first[1][:1]


def test_it_takes_the_parameters_of_the_function_from_wherever_it_is_used():
    direct = mt.Model.from_keras(unseeded, loss=CLASSES, optimizer=keras.optimizers.SGD(0.5))

    def wrapper(rate):
        optimizer = keras.optimizers.SGD(rate)
        return mt.Model.from_keras(lambda: unseeded(7), loss=CLASSES, optimizer=optimizer)

    assert list(inspect.signature(direct).parameters) == ["hidden", "input_shape", "specs"]
    expected = train(built(direct, params={"hidden": 7}), 2)[1]
    assert train(built(wrapper, params={"rate": 0.5}), 2)[1] == expected
    with tf.Graph().as_default() as graph:
        graph.seed = 0
        assert train(direct(hidden=7, input_shape=[5]), 2)[1] == expected


def test_several_inputs_and_outputs_go_by_name():
    def make():
        a, b = keras.Input([2], name="a"), keras.Input([None], name="b", dtype="int32")
        words = layers.GlobalAveragePooling1D()(layers.Embedding(5, 2, mask_zero=True)(b))
        heads = [layers.Dense(1, "sigmoid", name=name)(a + words) for name in ("size", "kind")]
        return keras.Model([a, b], heads)

    data = {"a": DATA["x"][:, :2], "b": RNG.integers(0, 5, (16, 3)), "size": DATA["x"][:, 0]}
    data["kind"] = DATA["y"] % 2
    options = {
        "loss": {"size": "mse", "kind": "binary_crossentropy"},
        "metrics": {"kind": [keras.metrics.AUC(name="auc")]},
    }
    model = built(mt.Model.from_keras(make, optimizer="sgd", **options), data)
    _, _, last, scores = train(model, 2, data)
    assert (list(model.inputs), list(model.outputs)) == (list(data), ["size", "kind"])
    assert model.inputs["b"].shape.as_list() == [None, None]
    reference = to_keras(model, last)
    reference.compile(**options)
    expected = reference.evaluate(
        [data["a"], data["b"]], [data["size"], data["kind"]], verbose=0, return_dict=True
    )
    assert scores == pytest.approx(expected)


def test_freeze_holds_weights_and_batch_norm_statistics():
    build = mt.Model.from_keras(sequential, loss=CLASSES, optimizer="sgd")
    first, _, last, _ = train(built(build, freeze=["/dense/", "batch_norm"]), 2)
    moved = {name for name in first if "sequential" in name and np.any(first[name] != last[name])}
    assert {name for name in moved if "seed" not in name} == {
        "sequential/dense_1/kernel",
        "sequential/dense_1/bias",
    }


def test_weights_loaded_by_the_function_are_the_first_weights(tmp_path):
    pretrained = functional()
    pretrained.save(tmp_path / "a.keras")
    pretrained.save_weights(tmp_path / "a.weights.h5")

    def loaded():
        network = functional()
        network.set_weights([np.zeros(weight.shape) for weight in network.weights])
        network.load_weights(tmp_path / "a.weights.h5")
        return network

    for make in (loaded, lambda: keras.models.load_model(tmp_path / "a.keras")):
        model = built(mt.Model.from_keras(make, loss=CLASSES, optimizer="sgd"))
        first = to_keras(model, train(model, 0)[0])
        np.testing.assert_equal(first.get_weights(), pretrained.get_weights())


class OwnStep(Subclassed):
    def train_step(self, data):
        return {}


OUTSIDE = functional()


@pytest.mark.parametrize(
    ("make", "optimizer", "message"),
    [
        (OUTSIDE, "sgd", r"not make_model\(\)"),
        (lambda: OUTSIDE, "sgd", "is not in this graph"),
        (lambda: None, "sgd", "needs a Keras layer or model, and got None"),
        (lambda: layers.Dense(1), "sgd", "keras.Sequential"),
        (lambda: tf_keras.Sequential(), "sgd", "needs Keras 3"),
        (lambda: keras.Sequential([layers.ReLU()]), "sgd", "no weight to train"),
        (OwnStep, "sgd", "overrides train_step"),
        (sequential, keras.optimizers.Adam, "optimizer=.* is not valid"),
        (sequential, keras.optimizers.Adam(use_ema=True), "use_ema"),
    ],
)
def test_what_would_not_train_as_in_keras_is_refused(make, optimizer, message):
    with pytest.raises(mt.UsageError, match=message):
        built(mt.Model.from_keras(make, loss=CLASSES, optimizer=optimizer))


def test_an_unknown_input_shape_and_an_eager_call_are_explained():
    build = mt.Model.from_keras(sequential, loss=CLASSES, optimizer="sgd")
    with pytest.raises(mt.UsageError, match=r"keras\.Input"):
        built(build, data={})
    with pytest.raises(mt.UsageError, match="without calling it"):
        build()


def test_a_subclassed_model_gets_its_columns_by_name():
    class Columns(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = layers.Dense(3, "softmax")

        def call(self, columns):
            return self.head(columns["a"] - columns["b"])

    build = mt.Model.from_keras(Columns, loss=CLASSES, optimizer="sgd")
    data = {"b": DATA["x"], "a": DATA["x"], "y": DATA["y"]}
    assert train(built(build, data), 1, data)[1] == pytest.approx([np.log(3)])
    with pytest.raises(mt.UsageError, match="the data has 'images', 'labels'"):
        built(build, {"images": DATA["x"], "labels": DATA["y"]})
