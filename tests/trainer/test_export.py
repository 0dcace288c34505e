import json
import pathlib
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from tf_keras.src.legacy_tf_layers.normalization import batch_normalization

import monitrain as mt
from monitrain.compiler.randomness import key_random_ops
from monitrain.trainer.export import export_model

v1 = tf.compat.v1


def model_of(inputs, outputs, **parts):
    return mt.Model(inputs=inputs, train_op=tf.no_op(), outputs=outputs, **parts)


def exported(model, path, prepare=(), feed=None, feeds=None):
    """Export `model` after running `prepare`. Returns its outputs for `feed`."""
    with v1.Session() as session:
        session.run([v1.global_variables_initializer(), v1.tables_initializer()])
        for step in prepare:
            session.run(*step)
        before = model.graph.as_graph_def()
        assert export_model(model, session, path, feeds or {}) == str(path)
        assert model.graph.as_graph_def() == before
        return None if feed is None else session.run(model.outputs, feed)


def serve(path, **inputs):
    with tf.__internal__.eager_context.eager_mode():
        loaded = tf.saved_model.load(str(path))
        inputs = {name: tf.constant(value) for name, value in inputs.items()}
        return {k: v.numpy() for k, v in loaded.signatures["serving_default"](**inputs).items()}


def saved_names(path):
    return {name for name, _ in tf.train.list_variables(str(path / "variables" / "variables"))}


@pytest.mark.parametrize("old_style", [False, True])
def test_the_export_is_in_inference_mode_with_the_live_weights_only(graph, tmp_path, old_style):
    x, y = v1.placeholder(tf.float32, [None, 2]), v1.placeholder(tf.float32, [None, 2])
    training, scale = v1.placeholder(tf.bool, []), v1.placeholder(tf.float32, [])
    (v1.disable_control_flow_v2 if old_style else v1.enable_control_flow_v2)()
    try:
        with v1.variable_scope("net", use_resource=not old_style), tf.device("/cpu:0"):
            weight = v1.get_variable("w", [2, 2])
            hidden = batch_normalization(x @ weight, training=training, momentum=0.5, name="norm")
        hidden = tf.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, h @ weight), (0, hidden))[1]
        result = scale * tf.cond(training, lambda: tf.nn.dropout(hidden, 0.5), lambda: hidden)
        train_op = v1.train.AdamOptimizer(0.1).minimize(tf.reduce_sum((result - y) ** 2))
    finally:
        v1.enable_control_flow_v2()
    key_random_ops([train_op])
    step = [train_op, v1.get_collection(v1.GraphKeys.UPDATE_OPS)]
    batch = [[1.0, 2.0], [3.0, -1.0]]
    model = model_of(
        {"x": x, "y": y}, {"result": result, "same": x, "w": weight}, training=training
    )
    expected = exported(
        model,
        tmp_path / "a [1]*" / "export",
        prepare=[(step, {x: batch, y: batch, training: True, scale: 1})] * 2,
        feed={x: batch, training: False, scale: 3},
        feeds={scale: 3},
    )
    path = (tmp_path / "a [1]*" / "export").rename(tmp_path / "moved")
    served = serve(path, x=batch)
    for name, value in expected.items():
        np.testing.assert_allclose(served[name], value, rtol=1e-5)
    statistics = ("gamma", "beta", "moving_mean", "moving_variance")
    assert saved_names(path) == {"net/w", *(f"net/norm/{name}" for name in statistics)}


def test_tables_and_their_files_go_with_the_export(graph, tmp_path):
    words, vocabulary = v1.placeholder(tf.string, [None]), tmp_path / "words.txt"
    vocabulary.write_text("a\nb\n")
    index = tf.lookup.TextFileIndex
    lines = tf.lookup.TextFileInitializer(
        str(vocabulary), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    )
    tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["unused"], [1]), 0)
    learned = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, -1)
    outputs = {"line": tf.lookup.StaticHashTable(lines, -1)[words], "learned": learned[words]}
    insert = learned.insert(["c"], [7])
    exported(model_of({"words": words}, outputs), tmp_path / "export", prepare=[(insert,)])
    vocabulary.unlink()
    served = serve(tmp_path / "export", words=["b", "c"])
    np.testing.assert_equal(served, {"line": [1, -1], "learned": [-1, 7]})


def test_an_input_may_be_sparse_or_come_from_the_training_data(graph, tmp_path):
    x, _ = v1.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(([1.0], 2))).get_next()
    sparse = v1.sparse_placeholder(tf.float32, [None])
    total = tf.sparse.reduce_sum(sparse) + x
    exported(model_of({"x": x, "s": sparse}, {"total": total}), tmp_path)
    parts = {"s_indices": np.array([[1]]), "s_values": [5.0], "s_dense_shape": np.array([3])}
    assert serve(tmp_path, x=[2.0], **parts) == {"total": [7]}


def test_sparse_and_ragged_tensors_are_served_as_named_parts(graph, tmp_path):
    sparse = v1.sparse_placeholder(tf.float32, [None])
    ragged, deep = (v1.ragged.placeholder(tf.float32, rank, []) for rank in (1, 2))
    outputs = {"s": sparse * 2.0, "r": ragged + tf.reduce_sum(deep)}
    exported(model_of({"s": sparse, "r": ragged, "d": deep}, outputs), tmp_path)
    splits = np.array([0, 1])
    parts = {"s_indices": np.array([[1]]), "s_values": [5.0], "s_dense_shape": np.array([3])}
    parts |= {"r_values": [1.0], "r_row_splits": splits}
    expected = parts | {"s_values": [10], "r_values": [3]}
    parts |= {"d_values": [2.0], "d_row_splits_0": splits, "d_row_splits_1": splits}
    np.testing.assert_equal(serve(tmp_path, **parts), expected)
    with v1.Session(graph=tf.Graph()) as session:
        loaded = v1.saved_model.load(session, ["serve"], str(tmp_path))
        signature = loaded.signature_def["serving_default"]
        feeds = {signature.inputs[name].name: value for name, value in parts.items()}
        fetches = {name: info.name for name, info in signature.outputs.items()}
        np.testing.assert_equal(session.run(fetches, feeds), expected)
    with pytest.raises(mt.UsageError, match="exported as 's_values'"):
        exported(model_of({"s": sparse}, {"s": sparse, "s_values": sparse.values}), tmp_path)


def test_the_export_is_written_under_the_sessions_config(graph, tmp_path, monkeypatch):
    model = model_of({}, {"one": tf.constant(1.0)})
    config, seen = v1.ConfigProto(operation_timeout_in_ms=60_000), []
    with v1.Session(config=config) as session:
        start = v1.Session.__init__
        monkeypatch.setattr(
            v1.Session,
            "__init__",
            lambda s, config: (seen.append(config), start(s, config=config))[1],
        )
        export_model(model, session, tmp_path)
    assert seen == [config]


def test_a_model_that_writes_a_ref_variable_keeps_doing_so(graph, tmp_path):
    count = v1.Variable(5.0, use_resource=False)
    exported(model_of({}, {"count": tf.identity(v1.assign_add(count, 1))}), tmp_path)
    assert serve(tmp_path) == {"count": 6}


def test_keyed_noise_is_drawn_afresh_for_each_call(graph, tmp_path):
    noise = tf.random.normal([4])
    key_random_ops([noise])
    exported(model_of({}, {"noise": noise}), tmp_path)
    with tf.__internal__.eager_context.eager_mode():
        loaded = tf.saved_model.load(str(tmp_path))
        first, second = (loaded.signatures["serving_default"]()["noise"].numpy() for _ in "12")
    assert np.all(first != second)


def test_everything_that_cannot_be_exported_is_named(graph, tmp_path):
    rate = v1.placeholder(tf.float32, name="rate")
    batch = v1.data.make_one_shot_iterator(tf.data.Dataset.from_tensors(1.0)).get_next()
    result = tf.numpy_function(np.sin, [rate + batch], tf.float32)
    with pytest.raises(mt.UsageError) as caught:
        exported(model_of({}, {"result": result}), tmp_path / "export")
    for text in ("rate (test_export.py:", "has no value", "calls Python", "the training data"):
        assert text in str(caught.value)
    with pytest.raises(mt.UsageError, match="nothing to export"):
        exported(model_of({}, {}), tmp_path / "export")
    assert list(tmp_path.iterdir()) == []


def constant(value):
    return model_of({}, {"value": tf.Variable(value) + 0})


def test_only_an_earlier_export_is_replaced(graph, tmp_path):
    path = tmp_path / "export"
    for value in (1, 2):
        exported(constant(value), path)
    (path / "variables" / "notes.txt").write_text("mine")
    for taken, message in [
        (path, "holds 'variables/notes.txt'"),
        (tmp_path, "not an earlier export"),
        (path / "saved_model.pb", "not an earlier export"),
        ("gs://bucket/export", "local path"),
    ]:
        with pytest.raises(mt.UsageError, match=message):
            exported(constant(3), taken)
    assert (serve(path), list(tmp_path.iterdir())) == ({"value": 2}, [path])


def test_a_failed_export_leaves_the_earlier_one(graph, tmp_path, monkeypatch):
    path, rename = tmp_path / "export", pathlib.Path.rename
    exported(constant(1), path)

    def failing(source, target):
        if source.name == "new":
            raise OSError("disk full")
        return rename(source, target)

    monkeypatch.setattr(pathlib.Path, "rename", failing)
    with pytest.raises(mt.MonitrainError, match="disk full"):
        exported(constant(2), path)
    assert (serve(path), list(tmp_path.iterdir())) == ({"value": 1}, [path])


def rows(images):
    shape = tf.shape(images)
    return tf.reshape(images, [shape[0], shape[1] * shape[2], 2])


LOAD = """
import json, sys
import tensorflow as tf
for path in sys.argv[2:]:
    serve = tf.saved_model.load(path).signatures["serving_default"]
    print(serve(x=tf.constant(json.loads(sys.argv[1])))["output"].numpy().tolist())
assert "monitrain" not in sys.modules
"""


@pytest.mark.parametrize("name", ["plain", pytest.param("keras", marks=pytest.mark.keras_3)])
def test_run_time_shapes_load_in_a_process_with_only_tensorflow(tmp_path, name):
    def make():
        flatten = keras.layers.Lambda(rows, output_shape=(None, 2))
        dense, dropout = keras.layers.Dense(1), keras.layers.Dropout(0.5)
        return keras.Sequential([keras.Input([None, None, 2]), flatten, dropout, dense])

    def plain():
        x = v1.placeholder(tf.float32, [None, None, None, 2])
        return model_of({"x": x}, {"output": rows(x) @ v1.get_variable("w", [2, 1])})

    images = np.random.default_rng(0).normal(size=(2, 3, 5, 2))
    build, weights = {
        "plain": (plain, {"w"}),
        "keras": (
            mt.Model.from_keras(make, loss="mse", optimizer="adam"),
            {"sequential/dense/kernel", "sequential/dense/bias"},
        ),
    }[name]
    with tf.Graph().as_default():
        model = build()
        outputs = exported(model, tmp_path / name, feed={model.inputs["x"]: images})
    command = [sys.executable, "-c", LOAD, json.dumps(images.tolist()), name]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    np.testing.assert_allclose(json.loads(printed.stdout), outputs["output"], atol=1e-5)
    assert saved_names(tmp_path / name) == weights
