"""Private parts of Savers and of the variables they save."""

from typing import Any

import tensorflow as tf


def reshapes(saver: tf.compat.v1.train.Saver) -> bool:
    """Whether `saver` was made with `reshape=True`."""
    return bool(saver._reshape)


def pads_step(saver: tf.compat.v1.train.Saver) -> bool:
    """Whether `saver` was made with `pad_step_number=True`."""
    return bool(saver._pad_step_number)


def partition(variable: tf.Variable) -> Any:
    """The `SaveSliceInfo` of one part of a partitioned variable, or None."""
    return variable._save_slice_info
