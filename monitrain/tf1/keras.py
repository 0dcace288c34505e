"""Makes Keras 2 behave as the Keras inside TensorFlow 1.15 did."""

import contextlib
import importlib
import re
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
    _private("utils.generic_utils").to_snake_case = _default_layer_name
    for name in ("base_rnn", "stacked_rnn_cells"):
        _private(f"layers.rnn.{name}").backend = _BackendWithoutScopes()
    for name in ("base_layer", "base_layer_v1"):
        _private(f"engine.{name}").Layer.apply = apply
    sequential = _private("engine.sequential").Sequential
    sequential.predict_classes, sequential.predict_proba = predict_classes, predict_proba


class _BackendWithoutScopes:
    """1.15 gave a cell no name scope: its variable was `lstm/kernel`, not `lstm/lstm_cell/...`."""

    name_scope = contextlib.nullcontext

    def __getattr__(self, name: str) -> Any:
        return getattr(_private("backend"), name)


def _default_layer_name(class_name: str) -> str:
    """In 1.15 a capital and a digit began a word, so ConvLSTM2D was `conv_lst_m2d`."""
    words = re.sub(r"(.)([A-Z][a-z0-9]+)", r"\1_\2", class_name)
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", words).lower()
    return f"private{name}" if name.startswith("_") else name


def apply(self: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    return self(inputs, *args, **kwargs)


def predict_proba(self: Any, x: Any, batch_size: int = 32, verbose: int = 0) -> Any:
    return self.predict(x, batch_size=batch_size, verbose=verbose)


def predict_classes(self: Any, x: Any, batch_size: int = 32, verbose: int = 0) -> Any:
    scores = self.predict(x, batch_size=batch_size, verbose=verbose)
    return scores.argmax(-1) if scores.shape[-1] > 1 else (scores > 0.5).astype("int32")


def function(inputs: Any, outputs: Any, updates: Any = None, **kwargs: Any) -> Any:
    """Standalone Keras took no outputs, for a function that only updates."""
    backend = _private("backend")
    if not isinstance(outputs, list | tuple) or outputs:
        return backend.function(inputs, outputs, updates, **kwargs)
    update = backend.function(inputs, [backend.constant(0)], updates, **kwargs)
    return lambda values: update(values)[:0]


def image_dim_ordering() -> str:
    return "th" if _private("backend").image_data_format() == "channels_first" else "tf"


def set_image_dim_ordering(dim_ordering: str) -> None:
    formats = {"th": "channels_first", "tf": "channels_last"}
    _private("backend").set_image_data_format(formats.get(dim_ordering, dim_ordering))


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
    stale = vars(importlib.import_module("tensorflow.python.layers.normalization"))
    stale.update(BatchNorm=stale["BatchNormalization"], batch_norm=stale["batch_normalization"])
