"""How `Session.run` reads its arguments, borrowed from TensorFlow so the two cannot disagree."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.client import session
from tensorflow.python.framework import ops
from tensorflow.python.ops import session_ops

from monitrain._tf.graph import editing

# `monitrain run` makes a graph's tensors of a subclass. Building one here to find that out would
# start TensorFlow's random numbers, which every process forked later would then repeat.
SymbolicTensor = getattr(ops.SymbolicTensor, "exact_type", ops.SymbolicTensor)
TensorHandle = session_ops.TensorHandle
Build = Callable[[list[Any]], Any]


def expand_fetch(graph: tf.Graph, fetch: Any) -> tuple[list[Any], Build | None]:
    """The tensors and ops behind one fetch and, for a composite, what joins their results."""
    with graph.as_default():
        mapper = session._FetchMapper.for_fetch(fetch)
    # By name, as some functions (tf.Assert, for one) return a proxy for the op.
    elements = [graph.as_graph_element(element.name) for element in mapper.unique_fetches()]
    for element in elements:
        op = element if isinstance(element, tf.Operation) else element.op
        session._FetchHandler._assert_fetchable(None, graph, op)
    return elements, None if _expansion(fetch)[0] is object else mapper.build_results


def _expansion(key: Any) -> Any:
    return next(row for row in session._REGISTERED_EXPANSIONS if isinstance(key, row[0]))


def expand_feed(key: Any, value: Any) -> list[tuple[Any, Any]]:
    """Split a sparse, ragged or other registered feed into dense ones."""
    return list(_expansion(key)[2](key, value))


def expand_key(key: Any) -> list[Any]:
    """The dense keys behind a sparse, ragged or other registered key."""
    components = _expansion(key)[3]
    return list(components(key)) if components else [key]


def handle_value(handle: Any) -> Any:
    """The array behind a session handle. The first read adds an op to the graph."""
    with editing(handle._session.graph):
        return handle.eval()


def stock_feeds(graph: tf.Graph, feed_dict: Any) -> dict[tf.Tensor, np.ndarray]:
    """The arrays that `Session.run` would feed, or the exception it would raise."""
    feeds = {}

    def record(arrays: dict[Any, np.ndarray], given: dict[bytes, tuple[tf.Tensor, Any]]) -> None:
        for tensor, value in given.values():
            if isinstance(value, TensorHandle):
                feeds[tensor] = np.asarray(handle_value(value), tensor.dtype.as_numpy_dtype)
            else:
                feeds[tensor] = arrays[tensor.ref()]

    # With nothing to fetch, `_run` stops once it has converted the feeds.
    stand_in = SimpleNamespace(_closed=False, graph=graph, _graph=graph, _update_with_movers=record)
    session.BaseSession._run(stand_in, None, [], feed_dict, None, None)
    return feeds
