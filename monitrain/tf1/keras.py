"""Makes Keras 2 behave as the Keras inside TensorFlow 1.15 did."""

import importlib
from typing import Any

from monitrain.errors import UsageError
from monitrain.tf1.extra import keras_package


def require_keras_2() -> None:
    """TensorFlow chooses its Keras once, on first use, which may have been before `enable`."""
    import tensorflow as tf

    for keras in (tf.keras, tf.compat.v1.keras):
        if not keras.Model.__module__.startswith(f"{keras_package()}."):
            raise UsageError(
                "TensorFlow has loaded Keras 3 already, and TensorFlow 1 code needs Keras 2. "
                "Restart Python, and call mt.tf1.enable() before importing TensorFlow."
            )


def restore() -> None:
    _share_layer_classes()


def _private(name: str) -> Any:
    return importlib.import_module(f"{keras_package()}.src.{name}")


def _share_layer_classes() -> None:
    """TensorFlow keeps stale copies of tf.layers and the cells, which fail `isinstance`."""
    layers = ("base", "convolutional", "core", "normalization", "pooling")
    cells = ["layers.rnn.legacy_cells", "layers.rnn.legacy_cell_wrappers"]
    homes = {
        **{f"layers.{name}": [f"legacy_tf_layers.{name}"] for name in layers},
        "layers.layers": [f"legacy_tf_layers.{name}" for name in layers],
        "ops.rnn_cell_impl": cells,
        "ops.rnn_cell": cells,
    }
    for name, sources in homes.items():
        stale = vars(importlib.import_module(f"tensorflow.python.{name}"))
        for source in map(_private, sources):
            for member, value in vars(source).items():
                own = getattr(value, "__module__", None) == source.__name__
                if own and not member.startswith("_"):
                    stale[member] = value
