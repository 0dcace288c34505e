"""What must hold after `enable`, as in a notebook. test_enabled.py runs this."""

import contextlib
import functools
import json
import pickle
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import pytest

import monitrain as mt

mt.tf1.enable()
LOADED_BY_ENABLE = "tensorflow" in sys.modules

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

LOADED_BY_IMPORT = {"monitrain.session", "tf_slim"} & {*sys.modules}


def case_nothing_loads_before_it_is_used():
    assert not LOADED_BY_ENABLE
    assert not LOADED_BY_IMPORT


def case_each_public_name_of_1_15_resolves_or_names_the_way_forward():
    unexplained = []
    for line in Path(__file__).with_name("names_1_15.txt").read_text().splitlines():
        module, *members = line.split()
        for member in members:
            try:
                functools.reduce(getattr, [*module.split(".")[1:], member], tf)
            except AttributeError as error:
                if "'. " not in str(error):
                    unexplained.append(f"{module}.{member}")
    assert not unexplained, "\n".join(unexplained)


def case_each_name_in_the_tables_resolves():
    from monitrain.tf1 import modules, names

    for module, members in [*names.REPLACED.items(), *names.RESTORED.items()]:
        for member in members:
            modules.import_from(module, member)
    keras = [f"keras.{name}" for name in names.KERAS_SOURCES]
    for module in [*names.RENAMED, *names.SOURCES, *keras]:
        assert dir(modules.serve(module))


def case_a_library_keeps_the_real_tensorflow():
    import modern

    assert modern.tf.__version__.startswith("2.")
    assert not hasattr(modern.tf, "placeholder")
    assert not issubclass(modern.tf.compat.v1.Session, mt.Session)


def case_each_way_to_import_gives_the_same_thing():
    import keras.backend.tensorflow_backend as backend
    import tensorflow.compat.v1 as v1
    import tensorflow.python.keras.layers as layers
    from keras.engine.topology import Layer
    from keras.layers.convolutional import Conv2D
    from keras.utils import np_utils
    from tensorflow.compat.v1 import estimator
    from tensorflow.nn import rnn_cell
    from tensorflow.python.estimator.estimator import Estimator
    from tensorflow.python.ops.rnn_cell_impl import RNNCell
    from tensorflow.train import MonitoredTrainingSession

    assert v1 is tf is tf.compat.v1 is pickle.loads(pickle.dumps(tf))
    assert backend is tf.keras.backend
    assert layers.Conv2D is Conv2D is tf.keras.layers.Conv2D
    assert Layer is tf.keras.layers.Layer
    assert np_utils.to_categorical is tf.keras.utils.to_categorical
    assert Estimator is estimator.Estimator
    assert RNNCell is rnn_cell.RNNCell
    assert MonitoredTrainingSession is tf.train.MonitoredTrainingSession
    assert not hasattr(tf.compat.v2, "placeholder")
    star = {}
    exec("from tensorflow import *; from keras.layers import *; from numpy import *", star)
    assert (star["Session"], star["Conv2D"], star["Inf"]) == (tf.Session, Conv2D, float("inf"))


def case_a_missing_name_fails_with_the_way_forward():
    with pytest.raises(ImportError, match=r"Use tf\.stack"):
        from tensorflow import pack  # noqa: F401
    with pytest.raises(ImportError, match="scikeras"):
        import keras.wrappers.scikit_learn  # noqa: F401
    with pytest.raises(ModuleNotFoundError, match=r"tensorflow\.python\.nothing"):
        import tensorflow.python.nothing  # noqa: F401


def case_flags_are_the_programs_to_define():
    tf.Session().close()
    for name in ("batch_size", "check_feeds", "log_dir", "delta_threshold"):
        tf.app.flags.DEFINE_string(name, "own", "")
    with pytest.raises(SystemExit, match="own 3"):
        flags = tf.flags.FLAGS
        tf.app.run(lambda _: f"{flags.log_dir} {flags.batch_size}", ["x", "--batch_size=3"])


def _unfed():
    tf.train.get_or_create_global_step()
    return tf.placeholder(tf.float32, [2], name="rate") * tf.Variable(1.0)


def _estimator(model, **options):
    return tf.estimator.Estimator(model, tempfile.mkdtemp(dir="."), **options)


def case_every_kind_of_session_names_a_missing_feed():
    def supervised():
        return tf.train.Supervisor().managed_session()

    def managed():
        return tf.train.SessionManager().prepare_session("", tf.global_variables_initializer())

    def interactive():
        return contextlib.closing(tf.InteractiveSession())

    kinds = [tf.Session, interactive, supervised, managed]
    for kind in [*kinds, tf.train.MonitoredSession, tf.train.MonitoredTrainingSession]:
        with tf.Graph().as_default(), pytest.raises(mt.MissingFeedError, match="rate"):
            result = _unfed()
            with kind() as session:
                session.run(result)


def case_slim_and_estimator_name_a_missing_feed():
    with pytest.raises(mt.MissingFeedError, match="rate"):
        tf.contrib.slim.learning.train(_unfed(), None, number_of_steps=1)

    def model(features, mode):
        return tf.estimator.EstimatorSpec(mode, loss=_unfed()[0], train_op=tf.no_op())

    with pytest.raises(mt.MissingFeedError, match="rate"):
        _estimator(model).train(lambda: tf.zeros(1), steps=1)


def case_check_feeds_warn_is_the_way_past_a_refusal():
    labels = tf.placeholder(tf.int32, [1])
    feeds = {labels: np.array([1.5])}
    with pytest.raises(mt.FeedError):
        tf.Session().run(labels + 1, feeds)
    mt.tf1.enable(check_feeds="warn")
    try:
        assert tf.Session().run(labels + 1, feeds) == [2]
    finally:
        mt.tf1.enable(check_feeds="error")


def case_an_estimator_reads_text_from_pandas():
    import pandas

    frame = pandas.DataFrame({"word": list("abab")})
    rows = tf.estimator.inputs.pandas_input_fn(frame, pandas.Series([0, 1, 0, 1]), shuffle=False)
    column = tf.feature_column.categorical_column_with_vocabulary_list("word", ["a", "b"])
    estimator = tf.estimator.LinearClassifier([column], tempfile.mkdtemp(dir="."))
    assert estimator.train(rows).evaluate(rows)["accuracy"] == 1


def case_a_keras_function_may_only_update():
    from keras import backend

    total, amount = backend.variable(1.0), backend.placeholder(())
    assert backend.function([amount], [], [backend.update_add(total, amount)])([2]) == []
    assert backend.get_value(total) == 3


def case_mnist_is_never_downloaded():
    from tensorflow.examples.tutorials.mnist import input_data

    directory = Path(tempfile.mkdtemp(dir="."))
    with pytest.raises(FileNotFoundError, match="downloads nothing"):
        input_data.read_data_sets(directory)
    (directory / "train-images.idx3-ubyte").write_text("<html>")
    with pytest.raises(mt.UsageError, match="not a whole file of MNIST images"):
        input_data.read_data_sets(directory)


def case_a_transposed_convolution_has_the_batch_size_that_it_was_given():
    images, kernel = tf.placeholder(tf.float32, [None, 2, 2, 3]), tf.ones([3, 3, 5, 3])
    fixed = tf.nn.conv2d_transpose(images, kernel, [6, 4, 4, 5], [1, 2, 2, 1])
    assert fixed.shape.as_list() == [6, 4, 4, 5]
    free = tf.nn.conv2d_transpose(images, kernel, [tf.shape(images)[0], 4, 4, 5], [1, 2, 2, 1])
    assert free.shape.as_list() == [None, 4, 4, 5]


def case_an_array_of_one_number_converts_to_that_number_with_no_notice():
    refused = np.lib.NumpyVersion(np.__version__) >= "2.4.0"  # The `tf1` extra pins an older one.
    outcome = pytest.raises(TypeError) if refused else contextlib.nullcontext()
    with warnings.catch_warnings(record=True) as notices, outcome:
        assert float(np.array([0.5])) == 0.5
    assert not notices


def case_the_standard_library_has_the_names_of_python_3_7():
    from fractions import gcd
    from threading import Thread, current_thread

    assert gcd(12, 18) == 6
    assert current_thread().isAlive() and not Thread().isAlive()


def case_tensor_is_the_exact_type_in_a_graph_and_covers_eager_tensors():
    x = tf.placeholder(tf.float32, [])
    assert type(x) is type(x + 1) is tf.Tensor
    assert not isinstance(tf.Variable(1), tf.Tensor) and not isinstance(x.op, tf.Tensor)
    covered = tf.py_function(lambda eager: isinstance(eager, tf.Tensor), [x], tf.bool)
    with tf.Session() as session:
        assert session.run(covered, {x: 1})


failures = {}
for name, case in list(globals().items()):
    if name.startswith("case_"):
        try:
            with tf.Graph().as_default():
                case()
            failures[name.removeprefix("case_")] = None
        except BaseException:
            failures[name.removeprefix("case_")] = traceback.format_exc()
Path("failures.json").write_text(json.dumps(failures))
