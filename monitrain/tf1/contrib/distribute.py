"""The strategy of `tf.contrib.distribute` whose arguments differ from TensorFlow's own."""

from typing import Any

import tensorflow as tf


class MirroredStrategy(tf.compat.v1.distribute.MirroredStrategy):
    """Takes a number of GPUs in place of their names. None is all, and 0 is the CPU."""

    def __init__(
        self,
        devices: Any = None,
        num_gpus: int | None = None,
        num_gpus_per_worker: int | None = None,
        cross_device_ops: Any = None,
        *,
        cross_tower_ops: Any = None,
    ) -> None:
        count = num_gpus_per_worker if num_gpus is None else num_gpus
        if count is not None:
            if devices is not None:
                raise ValueError("Give MirroredStrategy either devices or a number of GPUs.")
            devices = [f"/gpu:{index}" for index in range(count)] or ["/cpu:0"]
        super().__init__(devices, cross_device_ops or cross_tower_ops)
