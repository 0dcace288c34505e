import gc
import os
import signal

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, Phase, settings

# A job that a shell starts in the background ignores Ctrl-C, which many tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # Shrinking a graph test takes minutes.
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "keras_3: skipped where Keras is older than 3")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would search all of TensorFlow's objects again.


def pytest_runtest_setup(item):
    if item.get_closest_marker("keras_3") and keras.__version__.startswith("2."):
        pytest.skip("needs Keras 3, which comes with TensorFlow 2.16 and later")


@pytest.fixture
def graph():
    """A fresh default graph."""
    with tf.Graph().as_default() as fresh:
        yield fresh
