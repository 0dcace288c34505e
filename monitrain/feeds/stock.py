"""What stock does with feeds that have a problem, for check_feeds="warn" and "off"."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.feeds import stock_feeds
from monitrain.feeds.requests import Request


def merge_as_stock(graph: tf.Graph, requests: Sequence[Request]) -> dict[tf.Tensor, np.ndarray]:
    """Only equal keys clash. Otherwise the last feed wins, and the caller is last."""
    caller, *hooks = requests
    merged: dict[Any, Any] = {}
    for hook in hooks:
        _update(merged, hook.feed_dict, "Same tensor is fed by two hooks.")
    if not merged:
        return stock_feeds(graph, caller.feed_dict)
    _update(merged, caller.feed_dict, "Same tensor is fed by a SessionRunHook and user.")
    return stock_feeds(graph, merged)


def _update(merged: dict[Any, Any], feed_dict: Any, complaint: str) -> None:
    if clashes := [key for key in feed_dict or () if key in merged]:
        raise RuntimeError(f"{complaint} Conflict(s): {clashes}")
    merged.update(feed_dict or {})
