"""Mixed precision: products and convolutions in bfloat16, and all that is stored in float32.

TensorFlow's graph optimiser adds the casts as it prepares each run. So the graph, the variables
and the checkpoints stay as they are, and bfloat16 has the range of float32, so no loss is scaled.
"""

import copy
import functools
import logging
import pathlib

import tensorflow as tf

from monitrain._tf.runtime import onednn_enabled

NAME = "mixed precision (bfloat16)"  # As a plan lists it, among the passes.

_PROCESSOR = pathlib.Path("/proc/cpuinfo")
_INSTRUCTIONS = {"avx512_bf16", "amx_bf16"}  # Without these, oneDNN imitates bfloat16, slowly.


def with_mixed_precision(config: tf.compat.v1.ConfigProto | None) -> tf.compat.v1.ConfigProto:
    """A copy of `config` that uses bfloat16. Where that cannot be, says why and changes nothing."""
    config = copy.deepcopy(config) or tf.compat.v1.ConfigProto()
    options = config.graph_options.rewrite_options
    if not _PROCESSOR.exists() or not _INSTRUCTIONS & set(_PROCESSOR.read_text().split()):
        _stay_in_float32("it needs Linux and a processor with AVX-512 BF16 or AMX")
    elif not onednn_enabled():
        _stay_in_float32("oneDNN is off. Set TF_ENABLE_ONEDNN_OPTS=1 in the environment")
    elif options.disable_meta_optimizer or options.optimizers:
        _stay_in_float32("the session's config turns off or replaces the graph optimiser")
    else:
        options.auto_mixed_precision_onednn_bfloat16 = options.ON
    return config


def is_mixed(config: tf.compat.v1.ConfigProto) -> bool:
    options = config.graph_options.rewrite_options
    return options.auto_mixed_precision_onednn_bfloat16 == options.ON


@functools.cache  # Once is enough, however many sessions there are.
def _stay_in_float32(reason: str) -> None:
    logging.getLogger("monitrain").warning("Using float32, not mixed precision: %s.", reason)
