"""`Repeats`: compiles a session's small runs, once they have come often enough to pay for it."""

import collections
import dataclasses
import functools
import logging
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.compiler import session_config
from monitrain.compiler import plan
from monitrain.compiler.backends.session_call import supports
from monitrain.compiler.backends.xla.single import XlaRun
from monitrain.compiler.step import Step
from monitrain.graph import Signature

logger = logging.getLogger("monitrain")

_FIRST_LOOK = 2000  # Calls. No run pays sooner, so until then they are only counted.
_MOST_SHAPES = 64


@dataclasses.dataclass
class _History:
    """The calls of one signature. After the first look, each set of shapes is counted apart."""

    calls: int = 0
    is_hopeless: bool = False
    counts: collections.Counter[Hashable] = dataclasses.field(default_factory=collections.Counter)
    compiled: dict[Hashable, XlaRun | None] = dataclasses.field(default_factory=dict)


class Repeats:
    """Counts the runs of one session.

    A compiled run writes whole variables at its end, and so would undo another thread's updates.
    Nothing is compiled in a session that a second thread has used.
    """

    def __init__(self, session: tf.compat.v1.Session) -> None:
        self._session = session
        self._history = functools.lru_cache(maxsize=256)(lambda signature: _History())
        self._threads: set[int] = set()

    def compiled(self, signature: Signature, values: Sequence[Any]) -> XlaRun | None:
        """Count a run that is about to be made, and return its compiled form if it has one."""
        history = self._history(signature)
        history.calls += 1
        self._threads.add(threading.get_ident())
        if history.calls <= _FIRST_LOOK or history.is_hopeless or len(self._threads) > 1:
            return None
        key = tuple(map(_kind_of, values))
        if key not in history.compiled:
            history.counts[key] += 1
            history.is_hopeless = None in key or len(history.counts) > _MOST_SHAPES
            if history.is_hopeless or _FIRST_LOOK + history.counts[key] < plan.calls_to_pay(
                signature
            ):
                return None
            try:
                history.compiled[key] = self._compile(signature, values)
            except Exception as error:  # A fault in studying the run must not stop the program.
                logger.debug("A run is not compiled. %r", error)
                history.compiled[key] = None
            history.is_hopeless = not any(history.compiled.values())
        run = history.compiled[key]
        if run and run.fallback:
            logger.debug("A run is not compiled. %s", run.fallback)
            run = history.compiled[key] = None
        return run

    def _compile(self, signature: Signature, values: Sequence[Any]) -> XlaRun | None:
        session = self._session
        if not isinstance(session, tf.compat.v1.Session) or session.sess_str:
            return None
        fetches = tuple(map(session.graph.as_graph_element, signature.fetches))
        run, fed = (
            Signature(signature.feeds, fetches),
            dict(zip(signature.feeds, values, strict=True)),
        )
        flags = {feed: np.array(value) for feed, value in fed.items() if _is_flag(value)}
        step = Step((run,), {feed: value.shape for feed, value in fed.items()}, flags)
        is_plain = supports(run, session.graph) and fed.keys().isdisjoint(fetches)
        if is_plain and plan.compiles_alone(step, session_config(session)):
            return XlaRun(session, step)
        return None


def _kind_of(value: Any) -> Hashable:
    """What a compiled run is made for: a feed's shape, or the value of one such as `training`."""
    if not isinstance(value, np.ndarray | np.generic):
        return None
    return bool(value) if _is_flag(value) else value.shape


def _is_flag(value: Any) -> bool:
    return not value.shape and value.dtype == bool
