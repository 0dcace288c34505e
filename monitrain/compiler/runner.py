"""`Runner`: `Session.run` without its cost for each call."""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.compiler import PreparedRun, session_config
from monitrain.compiler.costs import elements, runs_inline
from monitrain.graph import Signature, op_of

Call = Callable[[Sequence[Any]], list[Any]]

MAX_PREPARED = 128
_RUNS_TO_EARN_A_PLACE = 100
_MAX_COPIED = 250_000  # Elements. `Session.run` is slower to call, but hands results over uncopied.
_SESSION_HANDLE_OPS = {"GetSessionHandle", "GetSessionHandleV2", "GetSessionTensor"}

# Preparing a large graph takes seconds, so the runners of one session share what they prepare.
_in_use: weakref.WeakValueDictionary[Hashable, Call] = weakref.WeakValueDictionary()


class Runner:
    """Runs signatures on a session, preparing each once. Any number of threads may share it."""

    def __init__(self, session: tf.compat.v1.Session, *, fast: bool = True) -> None:
        self._session = session
        # A debugger's wrapper must see every run, and a cost model is built from run metadata.
        self._fast = (
            fast
            and isinstance(session, tf.compat.v1.Session)
            and not session_config(session).graph_options.build_cost_model
        )
        self._by_identity: dict[Signature, Call] = {}
        self._by_content: dict[Hashable, Call] = {}
        self._waiting: collections.Counter[Hashable] = collections.Counter()
        self._lock = threading.Lock()

    def run(
        self,
        signature: Signature,
        values: Sequence[Any],
        options: tf.compat.v1.RunOptions | None = None,
        run_metadata: tf.compat.v1.RunMetadata | None = None,
    ) -> list[Any]:
        """What `Session.run` returns for the fetches, given checked and cast `values`."""
        if options is None or not options.ByteSize():
            call = self._by_identity.get(signature) or self._find(signature, values)
            if call is not None:
                if run_metadata is not None:
                    run_metadata.Clear()
                try:
                    return call(values)
                except tf.errors.OpError:
                    # A `TensorHandle` is refused before anything runs; `Session.run` takes it.
                    if all(isinstance(value, np.ndarray | np.generic) for value in values):
                        raise
        return _run_plainly(self._session, signature, values, options, run_metadata)

    def close(self) -> None:
        """Release what was prepared. The session stays open."""
        with self._lock:
            self._by_identity.clear()
            self._by_content.clear()
            self._waiting.clear()

    def _find(self, signature: Signature, values: Sequence[Any]) -> Call | None:
        """The prepared form of `signature`, or None to leave this run to `Session.run`."""
        if not self._fast:
            return None
        content = ([self._session], signature.feeds, signature.fetches)
        key = tuple(tuple(map(id, part)) for part in content)  # A call keeps them all alive.
        call = self._by_content.get(key)
        if call is None:
            if not (_can_prepare(signature, self._session.graph) and self._make_room(key)):
                return None
            call = _in_use[key] = _in_use.get(key) or _prepare(self._session, signature, values)
        with self._lock:
            if len(self._by_identity) >= 4 * MAX_PREPARED:
                self._by_identity.clear()
            self._by_identity[signature] = self._by_content[key] = call
        return call

    def _make_room(self, key: Hashable) -> bool:
        """Preparing is slow, so only a signature that keeps coming back pushes out another."""
        with self._lock:
            if len(self._by_content) < MAX_PREPARED:
                return True
            self._waiting[key] += 1
            if self._waiting[key] < _RUNS_TO_EARN_A_PLACE:
                return False
            self._waiting.clear()
            del self._by_content[next(iter(self._by_content))]
            self._by_identity.clear()
            return True


def _run_plainly(
    session: tf.compat.v1.Session, signature: Signature, values: Sequence[Any], *options: Any
) -> list[Any]:
    feed_dict = dict(zip(signature.feeds, values, strict=True))
    return session.run(list(signature.fetches), feed_dict, *options)


def _can_prepare(signature: Signature, graph: tf.Graph) -> bool:
    """False for what only `Session.run` converts, or refuses in the right words."""
    ops = [op_of(fetch) for fetch in signature.fetches]
    users = [op for feed in signature.feeds if feed.dtype == tf.string for op in feed.consumers()]
    return (
        not set(signature.fetches) <= set(signature.feeds)
        and all(op.graph is graph and graph.is_fetchable(op) for op in ops)
        and all(feed.graph is graph and graph.is_feedable(feed) for feed in signature.feeds)
        and not any(op.type in _SESSION_HANDLE_OPS for op in ops + users)
    )


def _prepare(session: tf.compat.v1.Session, signature: Signature, values: Sequence[Any]) -> Call:
    feeds = signature.feeds
    fetches = [session.graph.as_graph_element(fetch) for fetch in signature.fetches]
    fed = set(feeds)
    computed = [fetch for fetch in dict.fromkeys(fetches) if fetch not in fed]
    tensors = [fetch for fetch in computed if not isinstance(fetch, tf.Operation)]
    targets = [fetch for fetch in computed if isinstance(fetch, tf.Operation)]
    shapes = {feed: np.shape(value) for feed, value in zip(feeds, values, strict=True)}
    if elements(tensors, shapes) > _MAX_COPIED:
        return functools.partial(_run_plainly, session, signature)
    inline = not session.sess_str and runs_inline(signature, shapes, session_config(session))
    run = PreparedRun(session, feeds, tensors, targets, inline=inline).run
    place = {tensor: i for i, tensor in enumerate([*tensors, *feeds])}
    places = [place.get(fetch, -1) for fetch in fetches]

    def call(values: Sequence[Any]) -> list[Any]:
        # An array from a prepared run may be the very memory of a variable, a constant or a feed.
        found = [value.copy() if type(value) is np.ndarray else value for value in run(values)]
        found += (*values, None)
        return [found[i] for i in places]

    return call
