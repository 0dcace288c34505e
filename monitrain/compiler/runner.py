"""`Runner`: `Session.run` with the passes applied, and without its cost for each call."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.compiler import session_config
from monitrain.compiler.backends.session_call import SessionCall, supports
from monitrain.graph import Fetch, Signature

MAX_PREPARED = 1024

# Preparing a large graph takes seconds, so the runners of one session share what they prepare.
_in_use: weakref.WeakValueDictionary[Hashable, SessionCall] = weakref.WeakValueDictionary()


class Runner:
    """Runs signatures on a session, preparing each once. Any number of threads may share it.

    Args:
        fast: If false, every run is a plain one.
        plain_run: Stands for `session.run` in the runs that are not prepared.
    """

    def __init__(
        self,
        session: tf.compat.v1.Session,
        *,
        fast: bool = True,
        plain_run: Callable[..., Any] | None = None,
    ) -> None:
        self._plain_run = plain_run or session.run
        # A debugger's wrapper must see every run, and a cost model is built from run metadata.
        self._fast = (
            fast
            and isinstance(session, tf.compat.v1.Session | tf.compat.v1.InteractiveSession)
            and not session_config(session).graph_options.build_cost_model
        )
        by_content = functools.lru_cache(MAX_PREPARED)(functools.partial(_find, session))
        self._by_content = by_content
        # Tensors are slow to hash, and a signature is quick.
        self._by_identity = functools.lru_cache(MAX_PREPARED)(
            lambda signature: by_content(tuple(signature.feeds), tuple(signature.fetches))
        )

    def run(
        self,
        signature: Signature,
        values: Sequence[Any],
        options: tf.compat.v1.RunOptions | None = None,
        run_metadata: tf.compat.v1.RunMetadata | None = None,
    ) -> list[Any]:
        """What `Session.run` returns for the fetches, given checked and cast `values`."""
        if found := self._fast and self._by_identity(signature):
            chosen = b"" if options is None else options.SerializeToString()
            if call := found.prepared(values, chosen):
                if run_metadata is not None:
                    run_metadata.Clear()
                try:
                    return call(values, run_metadata if chosen else None)
                except tf.errors.OpError:
                    # A `TensorHandle` is refused before anything runs; `Session.run` takes it.
                    if all(isinstance(value, np.ndarray | np.generic) for value in values):
                        raise
        feed_dict = dict(zip(signature.feeds, values, strict=True))
        results = self._plain_run(list(signature.fetches), feed_dict, options, run_metadata)
        if found and options is None:
            found.note_results(results)
        return results

    def close(self) -> None:
        """Release what was prepared. The session stays open."""
        self._by_identity.cache_clear()
        self._by_content.cache_clear()


def _find(
    session: tf.compat.v1.Session, feeds: tuple[tf.Tensor, ...], fetches: tuple[Fetch, ...]
) -> SessionCall | None:
    signature = Signature(feeds, fetches)
    if not supports(signature, session.graph):
        return None
    # The call keeps all these alive. A key that held them would keep the graph from being freed.
    key = (id(session), tuple(map(id, feeds)), tuple(map(id, fetches)))
    call = _in_use[key] = _in_use.get(key) or SessionCall(session, signature)
    return call
