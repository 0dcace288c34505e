"""The packages of the `tf1` extra, found without importing them."""

import functools
import importlib.util
from pathlib import Path

from monitrain.errors import MissingExtraError


@functools.cache
def keras_package() -> str:
    """The package that holds Keras 2: `keras` up to TensorFlow 2.15, then `tf_keras`."""
    if importlib.util.find_spec("tf_keras"):
        return "tf_keras"
    keras = importlib.util.find_spec("keras")
    if keras and keras.origin and (Path(keras.origin).parent / "api" / "_v1").is_dir():
        return "keras"
    raise _missing("TensorFlow 1 code", "tf-keras")


def require_estimator() -> None:
    if not importlib.util.find_spec("tensorflow_estimator"):
        raise _missing("tf.estimator", "tensorflow-estimator")


def _missing(feature: str, package: str) -> MissingExtraError:
    return MissingExtraError(
        f"{feature} needs {package}, which is not installed. "
        'In the monitrain checkout, run: pip install ".[tf1]"'
    )
