"""`Repeats`: gives a session's small runs a faster way, once they have come often enough to pay."""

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
from monitrain.compiler import plan, serial
from monitrain.compiler.backends.session_call import supports
from monitrain.compiler.backends.xla.single import XlaRun
from monitrain.compiler.runner import Runner
from monitrain.compiler.step import Step
from monitrain.graph import Signature

logger = logging.getLogger("monitrain")

_FIRST_LOOK = 300  # Calls, which have saved about what preparing the run once more costs.
_MOST_SHAPES = 64


@dataclasses.dataclass
class _History:
    """The calls of one signature.

    Attributes:
        runner: Makes those that are not compiled.
        due: How many calls with one set of shapes pay for compiling. None if it is out of question.
        counts: The calls since the first look, for each set of shapes.
    """

    runner: Runner | serial.SerialRunner
    calls: int = 0
    due: float | None = None
    counts: collections.Counter[Hashable] = dataclasses.field(default_factory=collections.Counter)
    compiled: dict[Hashable, XlaRun | None] = dataclasses.field(default_factory=dict)


class Repeats:
    """Stands for `runner`, and counts the runs of its session.

    A compiled run writes whole variables at its end, and so would undo another thread's updates.
    Nothing is compiled in a session that a second thread has used.
    """

    def __init__(self, session: tf.compat.v1.Session, runner: Runner) -> None:
        self._session, self._runner = session, runner
        self._history = functools.lru_cache(maxsize=256)(lambda signature: _History(runner))
        self._threads: set[int] = set()

    def run(
        self, signature: Signature, values: Sequence[Any], options: Any = None, metadata: Any = None
    ) -> list[Any]:
        history = self._history(signature)
        history.calls += 1
        self._threads.add(threading.get_ident())
        compiled = None
        try:
            if history.calls == _FIRST_LOOK:
                self._look_at(history, signature, values)
            if history.due and options is metadata is None and len(self._threads) == 1:
                compiled = self._compiled(history, history.due, signature, values)
        except Exception as error:  # Nothing has run, and the user's ops still can.
            logger.debug("A run is not compiled. %r", error)
            history.due = None
        if compiled:
            return compiled(values)
        return history.runner.run(signature, values, options, metadata)

    def _look_at(self, history: _History, signature: Signature, values: Sequence[Any]) -> None:
        if step := self._describe(signature, values):
            if serial.suits(step, session_config(self._session)):
                history.runner = serial.SerialRunner(self._session, step, self._runner)
            if plan.may_compile_alone(step):
                history.due = plan.calls_to_pay(signature)

    def _compiled(
        self, history: _History, due: float, signature: Signature, values: Sequence[Any]
    ) -> XlaRun | None:
        key = tuple([bool(value) if _is_flag(value) else value.shape for value in values])
        if key not in history.compiled:
            history.counts[key] += 1
            if len(history.counts) > _MOST_SHAPES:
                history.due = None
            if history.counts[key] < due:
                return None
            step = self._describe(signature, values)
            if step and plan.compiles_alone(step, session_config(self._session)):
                history.compiled[key] = XlaRun(self._session, step)
        run = history.compiled.setdefault(key, None)
        if run and run.fallback:
            logger.debug("A run is not compiled. %s", run.fallback)
            run = history.compiled[key] = None
        return run

    def _describe(self, signature: Signature, values: Sequence[Any]) -> Step | None:
        session = self._session
        if not isinstance(session, tf.compat.v1.Session) or session.sess_str:
            return None
        fetches = tuple(map(session.graph.as_graph_element, signature.fetches))
        run = Signature(signature.feeds, fetches)
        fed = dict(zip(signature.feeds, values, strict=True))
        if not supports(run, session.graph) or not fed.keys().isdisjoint(fetches):
            return None
        flags = {feed: np.array(value) for feed, value in fed.items() if _is_flag(value)}
        return Step((run,), {feed: value.shape for feed, value in fed.items()}, flags)


def _is_flag(value: Any) -> bool:
    """A compiled run is made for the value of a feed such as `training`."""
    return not value.shape and value.dtype == bool
