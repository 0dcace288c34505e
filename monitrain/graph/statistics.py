"""Recognises the moving statistics of normalisation layers."""

import re

import tensorflow as tf

_NAMES = re.compile(r"(moving|running)_(mean|var)")


def is_statistic(variable: tf.Operation) -> bool:
    """Whether its name is that of a normalisation's moving mean or variance."""
    return bool(_NAMES.search(variable.name))
