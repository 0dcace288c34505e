"""`tf.Session` with checked feeds and the fast step. It adds no update, step or hook."""

import functools
import weakref
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain.feeds import CALLER, FeedChecker, Request
from monitrain.runtime.state import RunState
from monitrain.runtime.stepper import Stepper

_STOCK_RUN = v1.Session.run


class _Checked:
    """What the two plain sessions add to stock's."""

    graph: tf.Graph

    def __init__(
        self,
        target: str = "",
        graph: tf.Graph | None = None,
        config: v1.ConfigProto | None = None,
        *,
        check_feeds: str = "error",
        feed_rules: Any = (),
        fast: bool = True,
    ) -> None:
        super().__init__(target, graph, config)  # type: ignore[call-arg]
        checker = FeedChecker(self.graph, mode=check_feeds, rules=feed_rules, can_skip_hooks=False)
        session = weakref.proxy(self)  # A session that is dropped must free its memory at once.
        stock_run = functools.partial(_STOCK_RUN, session)
        self._stepper = Stepper(session, checker, RunState(), fast=fast, plain_run=stock_run)

    def run(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        """As in stock, but every problem with the feeds is named before anything runs."""
        stepper = self._stepper
        prepared = stepper.checker.prepare([Request(CALLER, fetches, feed_dict)], None)
        return stepper.run_alone(prepared, options, run_metadata)[0]


class Session(_Checked, v1.Session):
    """Takes the place of `tf.compat.v1.Session`, and its arguments.

    Args:
        check_feeds: "error" refuses a bad run, "warn" logs the problem, "off" does neither.
        feed_rules: Functions from a run's feeds to a complaint or None.
        fast: False leaves every run to stock's `run`, after the checks.
    """


class InteractiveSession(_Checked, v1.InteractiveSession):
    """A `Session` that makes itself the default, as stock's of this name does."""
