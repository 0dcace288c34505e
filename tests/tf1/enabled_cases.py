"""What must hold after `enable`, as in a notebook. test_enabled.py runs this."""

import functools
import json
import pickle
import sys
import tempfile
import traceback
from pathlib import Path

import pytest

import monitrain as mt
import monitrain.tf1

mt.tf1.enable()
LOADED_BY_ENABLE = "tensorflow" in sys.modules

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


def case_mnist_is_never_downloaded():
    from tensorflow.examples.tutorials.mnist import input_data

    directory = Path(tempfile.mkdtemp(dir="."))
    with pytest.raises(FileNotFoundError, match="downloads nothing"):
        input_data.read_data_sets(directory)
    (directory / "train-images.idx3-ubyte").write_text("<html>")
    with pytest.raises(mt.UsageError, match="not a whole file of MNIST images"):
        input_data.read_data_sets(directory)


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
