"""The transformations of `tf.contrib.data` that became options of other ones."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

Transformation = Callable[[Any], Any]


def batch_and_drop_remainder(batch_size: Any) -> Transformation:
    return lambda dataset: dataset.batch(batch_size, drop_remainder=True)


def padded_batch_and_drop_remainder(
    batch_size: Any, padded_shapes: Any, padding_values: Any = None
) -> Transformation:
    return lambda dataset: dataset.padded_batch(
        batch_size, padded_shapes, padding_values, drop_remainder=True
    )


def sloppy_interleave(map_func: Any, cycle_length: Any, block_length: Any = 1) -> Transformation:
    return tf.data.experimental.parallel_interleave(
        map_func, cycle_length, block_length, sloppy=True
    )


def sliding_window_batch(
    window_size: Any, stride: Any = None, window_shift: Any = None, window_stride: Any = 1
) -> Transformation:
    """Batches of `window_size` neighbours. `stride` is an older name for `window_shift`."""
    if stride is not None and window_shift is not None:
        raise ValueError("Give sliding_window_batch either stride or window_shift, not both.")
    shift = next(value for value in (stride, window_shift, 1) if value is not None)

    def batch(*window: Any) -> Any:
        return tf.data.Dataset.zip(window if len(window) > 1 else window[0]).batch(window_size)

    return lambda dataset: dataset.window(window_size, shift, window_stride, True).flat_map(batch)
