"""`Step`: the description of a training step that passes and backends work from."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from monitrain.graph import Signature

Shapes = Mapping[tf.Tensor, tuple[int, ...]]


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """What one step runs.

    Attributes:
        runs: The step's runs, in order.
        shapes: The usual shape of each feed.
        constants: The feeds that have the same value at every step, such as `training`.
        loss: A fetch of the last run. A block of steps ends when it is NaN or infinite.
        readers: The iterator ops whose outputs are among the feeds. See `reading.fed`.
    """

    runs: tuple[Signature, ...]
    shapes: Shapes
    constants: Mapping[tf.Tensor, np.ndarray] = dataclasses.field(default_factory=dict)
    loss: tf.Tensor | None = None
    readers: tuple[tf.Operation, ...] = ()
