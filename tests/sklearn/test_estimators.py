import functools
import gc
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow.compat.v1 as tf
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import monitrain as mt
from monitrain.builtin.models import mlp
from monitrain.sklearn import Classifier, Regressor

X, Y = make_blobs(90, centers=3 * np.eye(3), cluster_std=0.5, random_state=0)
NAMES = np.array(["setosa", "b", "Öl"])[Y]
QUICK = {"epochs": 15, "batch_size": 30, "random_state": 0}


def linear(input_shape, num_classes, target="index", output="logits"):
    """A user's own graph, with its labels and outputs laid out in one of several ways."""
    x = tf.placeholder(tf.float32, [None, *input_shape])
    logits = x @ tf.get_variable("w", [*input_shape, num_classes], use_resource=False)
    if target == "one_hot":
        y = wanted = tf.placeholder(tf.float32, [None, num_classes])
    else:
        y = tf.placeholder(tf.int64, [None, 1] if target == "column" else [None])
        wanted = tf.one_hot(tf.reshape(y, [-1]), num_classes)
    loss = tf.losses.softmax_cross_entropy(wanted, logits)
    return mt.Model(
        inputs={"labels": y, "features": x},
        train_op=tf.train.AdamOptimizer(0.1).minimize(loss),
        loss=loss,
        outputs={output: tf.nn.softmax(logits) if output == "probabilities" else logits},
    )


def dense(input_shape, units=3, activation=None, loss=None):
    network = keras.Sequential([keras.Input(input_shape), keras.layers.Dense(units, activation)])
    if loss:
        network.compile(keras.optimizers.Adam(0.1), loss)
    return network


@pytest.fixture(scope="module")
def fitted():
    return Classifier(model__hidden=32, model__dropout=0.1, **QUICK).fit(X, NAMES)


def test_string_labels_and_dataframes():
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    estimator = Classifier(**QUICK).fit(frame, pd.Series(NAMES, dtype="category"))
    assert list(estimator.classes_) == ["b", "setosa", "Öl"]
    assert list(estimator.predict(frame)) == list(NAMES)
    with pytest.raises(ValueError, match="same order"):
        estimator.predict(frame[["b", "a", "c"]])


def test_it_learns_what_the_trainer_learns():
    config = mt.Config(epochs=15, batch_size=30, seed=0, progress=False)
    trainer = mt.Trainer(mlp, config, params={"dropout": 0.5})
    result = trainer.train({"x": X, "y": Y})
    estimator = Classifier(model__dropout=0.5, **QUICK).fit(X, Y)
    assert estimator.history_["train/loss"] == result.history["train/loss"]
    expected = trainer.predict({"x": X})["probabilities"]
    np.testing.assert_allclose(estimator.predict_proba(X), expected, rtol=1e-5)


def test_every_fit_starts_clean_and_earlier_ones_keep_working(fitted):
    before = fitted.predict_proba(X)
    other = clone(fitted).fit(X[:, :2], Y == 0)
    np.testing.assert_array_equal(fitted.predict_proba(X), before)
    np.testing.assert_array_equal(other.fit(X, NAMES).predict_proba(X), before)
    other.set_params(random_state=np.random.RandomState(1), model__hidden=4)
    np.testing.assert_array_equal(other.predict_proba(X), before)
    assert not np.allclose(other.fit(X, NAMES).predict_proba(X), before)


def test_a_fitted_estimator_holds_no_graph_session_or_file():
    def alive():
        gc.collect()
        objects = sum(type(each) in (tf.Graph, tf.Session) for each in gc.get_objects())
        return objects, len(tf.io.gfile.glob("ram://*"))

    before = alive()
    estimator = Classifier(**QUICK).fit(X, Y)
    assert estimator.score(X, Y) == 1
    assert alive() <= before


def test_parameters_are_stored_and_routed():
    estimator = Classifier(linear, model__target="nonsense")
    assert clone(estimator).get_params()["model__target"] == "nonsense"
    assert "model__output=1" in repr(estimator.set_params(model__output=1, epochs=2))
    assert estimator.epochs == 2
    with pytest.raises(TypeError, match="model__hidden"):
        Classifier(hidden=3)
    with pytest.raises(mt.UsageError, match="Did you mean 'hidden'"):
        Classifier(model__hiden=3).fit(X, Y)


def test_pipeline_in_cross_val_score():
    pipeline = make_pipeline(StandardScaler(), Classifier(linear, **QUICK))
    assert cross_val_score(pipeline, X * 1000, NAMES, cv=2).min() > 0.95


def test_grid_search_in_other_processes():
    def build(input_shape, num_classes, rate):
        return mlp(input_shape, num_classes, learning_rate=rate)

    pipeline = make_pipeline(StandardScaler(), Classifier(build, **QUICK))
    grid = {"classifier__model__rate": [0.0, 0.01]}
    apart, here = (GridSearchCV(pipeline, grid, cv=2, n_jobs=n).fit(X, NAMES) for n in (2, 1))
    assert apart.best_params_ == {"classifier__model__rate": 0.01}
    assert list(apart.cv_results_["mean_test_score"]) == list(here.cv_results_["mean_test_score"])


def test_pickles_with_lambdas_and_predicts_without_calling_them():
    widths = [8]
    estimator = Classifier(
        lambda input_shape, size: mlp(input_shape, 3, hidden=size()),
        model__size=lambda: widths[0],
        **QUICK,
    ).fit(X, NAMES)
    expected = estimator.predict_proba(X)
    widths[0] = 5
    copy = pickle.loads(pickle.dumps(estimator))
    np.testing.assert_array_equal(copy.predict_proba(X), expected)
    assert copy.model__size() == 5
    assert not np.allclose(copy.fit(X, NAMES).predict_proba(X), expected)


@pytest.mark.parametrize(
    "params",
    [{"model__target": "one_hot"}, {"model__target": "column", "model__output": "probabilities"}],
)
def test_layouts_of_a_build_function_give_one_result(params):
    expected = Classifier(linear, **QUICK).fit(X, Y).predict_proba(X)
    actual = Classifier(linear, **QUICK, **params).fit(X, Y).predict_proba(X)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert list(actual.argmax(axis=1)) == list(Y)


@pytest.mark.filterwarnings("ignore:.*produced by a Softmax")
@pytest.mark.keras_3
def test_layouts_of_a_keras_model_give_one_result():
    logits_loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    made = mt.Model.from_keras(dense, loss=logits_loss, optimizer=keras.optimizers.Adam(0.1))
    estimators = [
        Classifier(made),
        Classifier(dense, model__loss=logits_loss),
        Classifier(dense, model__loss=logits_loss, model__activation="softmax"),
        Classifier(dense, model__loss="categorical_crossentropy", model__activation="softmax"),
    ]
    first, *others = (each.set_params(**QUICK).fit(X, Y).predict_proba(X) for each in estimators)
    assert list(first.argmax(axis=1)) == list(Y)
    for other in others:
        np.testing.assert_allclose(other, first, atol=1e-4)


def own_sparse_loss(labels, scores):
    picked = tf.gather(tf.nn.log_softmax(scores), tf.cast(labels, tf.int32), batch_dims=1)
    return -picked


@pytest.mark.keras_3
def test_a_loss_is_known_by_what_it_does_not_by_its_name():
    sparse = keras.losses.SparseCategoricalCrossentropy
    losses = [
        sparse(from_logits=True, name="ce"),
        [sparse(from_logits=True)],
        functools.partial(keras.losses.sparse_categorical_crossentropy, from_logits=True),
        keras.losses.CategoricalCrossentropy(from_logits=True, name="not_sparse"),
        own_sparse_loss,
    ]
    first, *others = (
        Classifier(dense, model__loss=loss, **QUICK).fit(X, Y).predict_proba(X) for loss in losses
    )
    assert list(first.argmax(axis=1)) == list(Y)
    for other in others:
        np.testing.assert_allclose(other, first, atol=1e-4)


@pytest.mark.parametrize(("units", "activation", "y"), [(3, "softmax", Y), (1, "sigmoid", Y == 1)])
@pytest.mark.keras_3
def test_an_uncompiled_keras_model_may_end_in_logits_or_probabilities(units, activation, y):
    estimator = Classifier(dense, model__units=units, **QUICK).fit(X, y)
    from_logits = estimator.predict_proba(X)
    estimator.set_params(model__activation=activation).fit(X, y)
    assert from_logits.shape == (len(X), len(set(y)))
    np.testing.assert_allclose(estimator.predict_proba(X), from_logits, atol=1e-5)
    loss = -np.log(from_logits[np.arange(len(y)), y.astype(int)]).mean()
    assert estimator.history_["train/loss"][-1][1] == pytest.approx(loss, rel=0.3)


@pytest.mark.keras_3
def test_a_softmax_is_found_wherever_it_is_written():
    class Network(keras.Model):
        def __init__(self, end):
            super().__init__()
            self.inner, self.end = dense([3]), end

        def call(self, x):
            return self.end(self.inner(x))

    ends = (tf.identity, keras.ops.softmax, tf.nn.softmax)
    first, *others = (Classifier(Network, model__end=end, **QUICK).fit(X, Y) for end in ends)
    for other in others:
        np.testing.assert_allclose(other.predict_proba(X), first.predict_proba(X), atol=1e-5)


@pytest.mark.keras_3
def test_a_keras_model_of_sequences_with_state_and_dropout():
    def reader(num_classes):
        layers = keras.layers
        hidden = [layers.Embedding(3, 8), layers.GRU(8), layers.BatchNormalization(momentum=0.5)]
        network = keras.Sequential([*hidden, layers.Dropout(0.2), layers.Dense(num_classes)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        network.compile(keras.optimizers.Adam(0.05), loss, metrics=["accuracy"])
        return network

    tokens = np.column_stack([Y, Y * 0])
    estimator = pickle.loads(pickle.dumps(Classifier(reader, **QUICK).fit(tokens, NAMES)))
    assert estimator.score(tokens, NAMES) == 1
    alone, together = estimator.predict_proba(tokens[:1]), estimator.predict_proba(tokens)
    np.testing.assert_allclose(alone[0], together[0], atol=1e-5)


@pytest.mark.parametrize("shape", [(), (1,), (2,)])
@pytest.mark.parametrize("model", [None, pytest.param("keras", marks=pytest.mark.keras_3)])
def test_predictions_are_laid_out_as_the_targets(model, shape):
    def line(input_shape, num_outputs):
        return dense(input_shape, num_outputs, loss="mse")

    y = X @ np.linspace(-1, 1, 3 * int(np.prod(shape))).reshape(3, *shape)
    estimator = Regressor(model and line, **QUICK).fit(X, y)
    assert estimator.predict(X).shape == y.shape
    assert estimator.score(X, y) > 0.9


def test_a_hooks_evaluation_feeds_hold_in_prediction():
    def build(input_shape):
        x, y = tf.placeholder(tf.float32, [None, *input_shape]), tf.placeholder(tf.float32, [None])
        shift = tf.placeholder(tf.float32, [])
        guess = x[:, 0] * tf.Variable(1.0) + shift
        train_op = tf.train.GradientDescentOptimizer(0.0).minimize(tf.reduce_sum(guess - y))
        hooks = [mt.hooks.Hook(feeds={shift: 0.0}, eval_feeds={shift: 7.0})]
        return mt.Model(
            inputs={"x": x, "y": y}, train_op=train_op, outputs={"guess": guess}, hooks=hooks
        )

    predicted = Regressor(build, epochs=1).fit(X, Y).predict(X)
    np.testing.assert_allclose(predicted, X[:, 0] + 7, rtol=1e-6)


def ending(input_shape, num_classes, end):
    model = linear(input_shape, num_classes)
    logits = end(model.outputs["logits"])
    return mt.Model(inputs=model.inputs, train_op=model.train_op, outputs={"logits": logits})


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"model": linear, "model__output": "scores"}, "named 'probabilities' or 'logits'"),
        pytest.param(
            {"model": dense, "model__units": 5},
            r"is float32\[\?, 5\], but y needs 3",
            marks=pytest.mark.keras_3,
        ),
        ({"model": ending, "model__end": lambda z: tf.py_func(np.copy, [z], z.dtype)}, "PyFunc"),
        ({"model": ending, "model__end": lambda z: tf.ones([1, 3])}, "does not depend"),
        ({"model": "mlp"}, "not a str"),
        ({"model": keras.Sequential()}, r"not model=build\(\)"),
        ({"epochs": 1.5}, "epochs=1.5"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_fitted(fitted, params, message):
    estimator = Classifier()
    vars(estimator).update({k: v for k, v in vars(fitted).items() if "model__" not in k})
    with pytest.raises(mt.UsageError, match=message):
        estimator.set_params(**params).fit(X, Y)
    with pytest.raises(NotFittedError):
        estimator.predict(X)


@pytest.mark.keras_3
def test_logits_are_never_passed_off_as_probabilities():
    estimator = Classifier(dense, model__loss="sparse_categorical_crossentropy", epochs=0)
    with pytest.raises(mt.UsageError, match="from_logits=True"):
        estimator.set_params(random_state=0).fit(X, Y).predict_proba(X)


def test_a_missing_extra_names_the_install_command():
    code = "import sys; sys.modules['sklearn'] = None; import monitrain.sklearn"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[sklearn]"' in result.stderr


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/grid_search.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 0.9


def test_a_fit_never_joins_a_cluster(monkeypatch):
    cluster = '{"worker": ["localhost:1", "localhost:2"]}'
    monkeypatch.setenv(
        "TF_CONFIG", f'{{"cluster": {cluster}, "task": {{"type": "worker", "index": 0}}}}'
    )
    monkeypatch.delattr(mt.Trainer, "train")  # So that a fault here opens no port.
    with pytest.raises(mt.UsageError, match="Unset TF_CONFIG"):
        Classifier().fit([[0], [1]], [0, 1])
