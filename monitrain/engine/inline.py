"""Whether a run's ops go one after another on the calling thread, or to TensorFlow's pool."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from monitrain.graphs import Signature


def runs_inline(
    runs: Sequence[Signature],
    shapes: Mapping[tf.Tensor, tuple[int, ...]],
    config: tf.compat.v1.ConfigProto,
) -> bool:
    if config.operation_timeout_in_ms or config.inter_op_parallelism_threads:
        return False
    waits = ("Queue", "Iterator", "PyFunc", "Collective", "Stage", "Barrier", "Accumulator")
    return not any(word in op.type for run in runs for op in run.ops for word in waits)
