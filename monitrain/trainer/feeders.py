"""Lays out, for a block of steps, the values of the hooks that do nothing but feed."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from monitrain.errors import FeedError
from monitrain.feeds import Request
from monitrain.runtime.entry import feeds_at
from monitrain.trainer.planner import Planner


def fill_from_hooks(
    planner: Planner, buffers: Mapping[tf.Tensor, np.ndarray], first: int, steps: int
) -> int:
    """Return how many of `steps` are filled. One whose values are unusual must run by itself."""
    program, feeders = planner.program, [hook for hook in planner.hooks if hook.only_feeds]
    if not feeders:
        return steps
    taken = {program.key, *planner.input.columns}
    free = {feed: rows for feed, rows in buffers.items() if feed not in taken}
    per_step, nothing = len(program.runs), Request("", [], None)
    for index in range(steps):
        requests = [f.request(None, feeds_at(f.hook.feeds, first + index)) for f in feeders]
        try:
            prepared = program.checker.prepare([nothing, *requests], None)
        except FeedError:
            return index
        filled = 0
        for feed, value in zip(prepared.signature.feeds, prepared.values, strict=True):
            if (rows := free.get(feed)) is not None and rows.shape[1:] == value.shape:
                rows[index * per_step : (index + 1) * per_step] = value
                filled += 1
        if filled != len(free):
            return index
    return steps
