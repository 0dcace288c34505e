"""How many cores a session may give a shard each."""

import os

import tensorflow as tf

from monitrain._tf.threads import HAS_OWN_POOLS

_MOST_CORES = 8  # With more, a usual batch leaves each too few examples.


def free_cores(config: tf.compat.v1.ConfigProto) -> int:
    """All of the process's, or 1 if there are too many or the user has asked for fewer threads."""
    if not HAS_OWN_POOLS or not hasattr(os, "sched_getaffinity"):
        return 1
    cores = len(os.sched_getaffinity(0))
    chosen = [config.intra_op_parallelism_threads, config.inter_op_parallelism_threads]
    variables = (os.environ.get(f"TF_NUM_{kind}OP_THREADS", "") for kind in ("INTRA", "INTER"))
    chosen += map(int, filter(str.isdecimal, variables))
    is_limited = config.session_inter_op_thread_pool or any(n and n < cores for n in chosen)
    return 1 if is_limited or cores > _MOST_CORES else cores
