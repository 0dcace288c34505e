"""A trial's settings, for TensorBoard's HParams view. Writing them needs no TensorBoard."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import struct_pb2, wrappers_pb2
from tensorflow.compat import v1

from monitrain.sweeps.grid import text

SUFFIX = ".hparams"
_SESSION_START_INFO = 3  # The field of TensorBoard's `HParamsPluginData`.


def write(directory: Path, settings: Mapping[str, Any]) -> None:
    # A `Struct` is encoded like a `SessionStartInfo`: both have a map of `Value`s as field 1.
    info = struct_pb2.Struct()
    info.update({name: _shown(value) for name, value in settings.items()})
    as_field_1 = wrappers_pb2.BytesValue(value=info.SerializeToString()).SerializeToString()
    content = bytes([_SESSION_START_INFO << 3 | 2]) + as_field_1[1:]

    value = v1.Summary.Value(tag="_hparams_/session_start_info", tensor=tf.make_tensor_proto(0.0))
    value.metadata.plugin_data.plugin_name = "hparams"
    value.metadata.plugin_data.content = content
    event = v1.Event(wall_time=time.time(), summary=v1.Summary(value=[value]))
    with tf.io.TFRecordWriter(str(directory / f"events.out.tfevents.0{SUFFIX}")) as file:
        file.write(event.SerializeToString())


def _shown(value: Any) -> Any:
    exact = isinstance(value, int) and abs(value) <= 2**53
    return value if exact or (isinstance(value, float) and math.isfinite(value)) else text(value)
