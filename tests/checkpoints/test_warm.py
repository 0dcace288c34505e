import keras
import numpy as np
import pytest
import tensorflow as tf

from monitrain.checkpoints import warm_start
from monitrain.config import WarmStart
from monitrain.errors import UsageError

v1 = tf.compat.v1


def build(start, body="body", head="head", classes=3, parts=None):
    shared = tf.fill([2], start)
    v1.Variable(shared, name=f"{body}/moving_mean", trainable=False)
    v1.Variable(shared, name=f"{body}/frozen", trainable=False, use_resource=False)
    partitioner = parts and v1.fixed_size_partitioner(parts)
    initial = v1.zeros_initializer() if parts else v1.constant_initializer(np.arange(4) + start)
    kernel = v1.get_variable(f"{body}/kernel", [4], initializer=initial, partitioner=partitioner)
    weights = v1.get_variable(head, initializer=tf.fill([classes], start))
    loss = tf.reduce_sum(kernel) + tf.reduce_sum(weights)
    return v1.train.AdamOptimizer(0.0).minimize(loss, v1.train.get_or_create_global_step())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    with tf.Graph().as_default(), v1.Session() as session:
        train = build(7.0)
        session.run(v1.global_variables_initializer())
        session.run(train)
        v1.train.Saver().save(session, str(directory / "model"), 1)
    return directory


def started(spec):
    """Warm start the default graph; return the report and each variable's first element."""
    initializer = v1.global_variables_initializer()
    v1.get_default_graph().finalize()
    with v1.Session() as session:
        session.run(initializer)
        report = warm_start(session, spec)
        return report, {v.op.name: np.ravel(session.run(v))[0] for v in v1.global_variables()}


def test_weights_load_and_training_state_starts_afresh(source, graph):
    build(0.0, head="new_head")
    report, values = started(WarmStart(source))
    assert report.loaded == ["body/moving_mean", "body/frozen", "body/kernel"]
    assert {values[name] for name in report.loaded} == {7}
    assert values["global_step"] == values["body/kernel/Adam"] == values["new_head"] == 0
    assert values["beta1_power"] == np.float32(0.9)
    assert "skipped, not in the checkpoint (1): new_head" in str(report)


def test_rename_exclude_and_partitions(source, graph):
    build(0.0, body="encoder", classes=2, parts=2)
    spec = WarmStart(source / "model-1", rename={"^body/": "encoder/"}, exclude=["head"])
    report, values = started(spec)
    assert (values["encoder/kernel/part_0"], values["encoder/kernel/part_1"]) == (7, 9)
    assert (report.skipped["head"], values["head"]) == ("excluded", 0)


def test_optimiser_state_loads_only_when_a_pattern_asks_for_nothing_else(source, graph):
    build(0.0)
    report, _ = started(WarmStart(source, include=["kernel", "head/Adam"]))
    assert report.loaded == ["body/kernel", "head/Adam", "head/Adam_1"]


@pytest.mark.parametrize(
    ("model", "spec", "message"),
    [
        ({}, {"include": ["body", "haed"]}, "include pattern matches nothing.*mean 'head'"),
        ({}, {"exclude": ["tail"]}, "exclude pattern matches nothing"),
        ({}, {"rename": ["tail=head"]}, "rename pattern matches nothing"),
        ({}, {"rename": ["head"]}, "OLD=NEW"),
        ({}, {"rename": ["body/.*=head"]}, "gives both"),
        ({}, {"rename": [r"head=\3"]}, "is wrong"),
        ({}, {"include": ["*"]}, "not a regular expression"),
        ({"body": "b", "head": "h"}, {}, "nothing at all"),
        ({"body": "b"}, {"include": ["head", "^b/"]}, "nothing for the include pattern"),
        ({"classes": 2}, {}, r"(?s)float32\[2\] in the model.*exclude=\['\^head\$'\]"),
    ],
)
def test_mistakes_are_named(source, graph, model, spec, message):
    build(0.0, **model)
    with pytest.raises(UsageError, match=message):
        started(WarmStart(source, **spec))


def test_an_imported_graphs_slots_start_afresh(source, graph):
    v1.train.import_meta_graph(str(source / "model-1.meta"))
    report, _ = started(WarmStart(source))
    assert report.loaded == ["body/moving_mean", "body/frozen", "body/kernel", "head"]


def test_keras_optimiser_state_starts_afresh(tmp_path, graph):
    layer = keras.layers.BatchNormalization(name="norm")
    layer(tf.ones([1, 2]))
    keras.optimizers.Adam().build(layer.trainable_variables)
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "model"))
    report, _ = started(WarmStart(tmp_path))
    assert len(report.loaded) == 4 and all(name.startswith("norm/") for name in report.loaded)


def test_an_object_checkpoint_matches_by_name_or_path(tmp_path):
    named, unnamed = tf.Variable([5.0], name="body/kernel"), tf.Variable([6.0])
    tf.train.Checkpoint(first=named, head=unnamed).write(str(tmp_path / "ckpt"))
    with tf.Graph().as_default():
        v1.get_variable("body/kernel", [1]), v1.get_variable("head", [1])
        assert started(WarmStart(tmp_path))[1] == {"body/kernel": 5, "head": 6}


def test_averages_and_copies_start_from_the_loaded_weights(source, graph):
    head = v1.get_variable("head", [3])
    copy = tf.cond(v1.is_variable_initialized(head), head.read_value, lambda: tf.zeros(3))
    v1.Variable(copy, False, name="target")
    v1.train.ExponentialMovingAverage(0.9).apply([head])
    _, values = started(WarmStart(source))
    assert len(values) == 3 and set(values.values()) == {7}


def test_a_saved_average_is_loaded_unless_its_variable_is_excluded(tmp_path):
    def averaged(start):
        pair = [v1.get_variable(name, initializer=start) for name in "ab"]
        v1.train.ExponentialMovingAverage(0.9, name="mean").apply(pair)
        return pair

    with tf.Graph().as_default(), v1.Session() as session:
        pair = averaged(1.0)
        session.run(v1.global_variables_initializer())
        session.run([variable.assign(2.0) for variable in pair])
        v1.train.Saver().save(session, str(tmp_path / "model"))
    with tf.Graph().as_default():
        averaged(0.0)
        _, values = started(WarmStart(tmp_path, exclude=["^b$"]))
    assert values == {"a": 2, "a/mean": 1, "b": 0, "b/mean": 0}


def test_tables_are_loaded_renamed_and_reported(tmp_path):
    def tables(*names):
        kinds = tf.lookup.experimental
        dense = kinds.DenseHashTable(tf.int64, tf.float32, 0.0, -1, -2, 4, name="dense")
        return [dense, *(kinds.MutableHashTable(tf.int64, tf.float32, 0.0, n) for n in names)]

    with tf.Graph().as_default(), v1.Session() as session:
        key = tf.constant([3], tf.int64)
        session.run([table.insert(key, [5.0]) for table in tables("old", "unwanted")])
        v1.train.Saver().save(session, str(tmp_path / "model"))
    with tf.Graph().as_default(), v1.Session() as session:
        key = tf.constant(3, tf.int64)
        found = [table.lookup(key) for table in tables("new", "unwanted", "added")]
        spec = WarmStart(tmp_path, rename={"^old": "new"}, exclude=["unwanted"])
        report = warm_start(session, spec)
        assert session.run(found) == [5, 5, 0, 0]
    assert report.skipped == {"unwanted": "excluded", "added": "not in the checkpoint"}


def test_a_saved_model_is_a_source(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        weights = tf.identity(v1.get_variable("head", initializer=4.0))
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(
            session, str(tmp_path / "export"), {"a": weights}, {"b": weights}
        )
    with tf.Graph().as_default():
        v1.get_variable("head", [])
        assert started(WarmStart(tmp_path / "export"))[1] == {"head": 4}
