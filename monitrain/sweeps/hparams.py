"""A trial's settings, for TensorBoard's HParams view."""

import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorboard.plugins.hparams import summary_v2  # The `api` module would load Keras too.

from monitrain.sweeps.grid import text

SUFFIX = ".hparams"


def write(directory: Path, settings: Mapping[str, Any]) -> None:
    shown = {name: _shown(value) for name, value in settings.items()}
    summary = summary_v2.hparams_pb(shown, trial_id=directory.name).SerializeToString()
    event = tf.compat.v1.Event(wall_time=time.time())
    event.summary.ParseFromString(summary)  # TensorBoard has its own classes for the same protos.
    with tf.io.TFRecordWriter(str(directory / f"events.out.tfevents.0{SUFFIX}")) as file:
        file.write(event.SerializeToString())


def _shown(value: Any) -> Any:
    exact = isinstance(value, int) and abs(value) <= 2**53
    return value if exact or (isinstance(value, float) and math.isfinite(value)) else text(value)
