"""Programs that leave the loop to Estimator."""

import os

import tensorflow as tf
from parts import X, Y, minimize, network

Modes = tf.estimator.ModeKeys


def _input(params=None):
    features = {"x": X, "word": ["ab"[label % 2] for label in Y]}
    return tf.data.Dataset.from_tensor_slices((features, Y)).batch(4)


def _model(features, labels, mode):
    return _spec(tf.estimator.EstimatorSpec, features, labels, mode)


def _spec(spec, features, labels, mode):
    logits = network(features["x"], mode == Modes.TRAIN)
    if mode == Modes.PREDICT:
        return spec(mode, predictions={"logits": logits})
    loss, train_op = minimize(logits, labels)
    return spec(mode, loss=loss, train_op=train_op)


def _outcome(estimator):
    return {"metrics": estimator.evaluate(_input), "variables": estimator.get_variable_names()}


def custom_estimator(directory):
    estimator = tf.estimator.Estimator(_model, directory)
    for _ in range(2):  # Each call starts the input again.
        estimator.train(_input)
    estimator.train(_input, steps=2)
    estimator.train(_input, max_steps=8)  # There already.
    return {**_outcome(estimator), "first": next(estimator.predict(_input))}


def train_evaluate_export(directory):
    inputs = {"x": tf.placeholder(tf.float32, [None, 4])}
    serving = tf.estimator.export.build_raw_serving_input_receiver_fn(inputs)
    config = tf.estimator.RunConfig(directory, save_checkpoints_steps=2, keep_checkpoint_max=2)
    estimator = tf.estimator.Estimator(_model, config=config)
    metrics, exports = tf.estimator.train_and_evaluate(
        estimator,
        tf.estimator.TrainSpec(lambda: _input().repeat(), max_steps=5),
        tf.estimator.EvalSpec(
            _input, exporters=tf.estimator.FinalExporter("final", serving), throttle_secs=0
        ),
    )
    with tf.Session(graph=tf.Graph()) as session:
        loaded = tf.saved_model.loader.load(session, ["serve"], exports[0])
        signature = loaded.signature_def["serving_default"]
        logits = session.run(signature.outputs["logits"].name, {signature.inputs["x"].name: X[:1]})
    return {
        "metrics": metrics,
        "served": logits,
        "evaluated": sorted(
            event.step
            for name in os.listdir(estimator.eval_dir())
            for event in tf.train.summary_iterator(os.path.join(estimator.eval_dir(), name))
            if event.summary.value
        ),
        "kept": sorted(name for name in os.listdir(directory) if name.endswith(".index")),
    }


def early_stopping(directory):
    """The hook sees the evaluation of its own step, because the saver comes before it."""
    config = tf.estimator.RunConfig(directory, save_checkpoints_steps=3)
    estimator = tf.estimator.Estimator(_model, config=config)
    stop = tf.estimator.experimental.stop_if_lower_hook(
        estimator, "loss", 99, run_every_secs=None, run_every_steps=1
    )
    return tf.estimator.train_and_evaluate(
        estimator,
        tf.estimator.TrainSpec(lambda: _input().repeat(), 9, [stop]),
        tf.estimator.EvalSpec(_input, throttle_secs=0),
    )[0]


def tpu_estimator(directory):
    tpu = tf.estimator.tpu

    def model(features, labels, mode, params):
        return _spec(tpu.TPUEstimatorSpec, features, labels, mode)

    config = tpu.RunConfig(model_dir=directory, tpu_config=tpu.TPUConfig(2))
    estimator = tpu.TPUEstimator(
        model, config=config, use_tpu=False, train_batch_size=4, eval_batch_size=4
    )
    return _outcome(estimator.train(_input, max_steps=3))


def _columns():
    columns = tf.feature_column
    word = columns.categorical_column_with_vocabulary_list("word", ["a", "b"])
    embedded = columns.embedding_column(word, 2, initializer=tf.glorot_uniform_initializer(seed=1))
    return columns.numeric_column("x", 4), word, embedded


def canned_linear(directory):
    estimator = tf.estimator.LinearClassifier(_columns()[:2], directory, n_classes=3)
    return _outcome(estimator.train(_input))


def canned_dnn(directory):
    """It takes no initializer, so only its names compare."""
    x, _, embedded = _columns()
    estimator = tf.estimator.DNNClassifier([3], [x, embedded], directory, n_classes=3)
    estimator.train(
        tf.estimator.inputs.numpy_input_fn({"x": X, "word": Y.astype("S")}, Y, 4, 1, True)
    )
    return {
        "step": estimator.get_variable_value("global_step"),
        "names": estimator.get_variable_names(),
    }


PROGRAMS = [
    custom_estimator,
    train_evaluate_export,
    early_stopping,
    tpu_estimator,
    canned_linear,
    canned_dnn,
]
