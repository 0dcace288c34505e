"""One hook as its driver sees it: what it is called, what it wants, and when."""

from collections.abc import Mapping
from typing import Any

from tensorflow.compat import v1

from monitrain.feeds import Request
from monitrain.hooks.core.view import RunView
from monitrain.schedule import Schedule


class Driven(v1.train.SessionRunHook):
    """The side of `Hook` that only drivers use."""

    label: str | None = None  # How errors name the hook, if not by its class.

    def join(self, run: RunView) -> None:
        """Begin as part of `run`. Writing to `__dict__` lets a hook be a frozen dataclass."""
        state = self.__dict__
        state.pop("_adapter", None)
        state.update(run=run, _joining=True)
        try:
            self.begin()
            state["schedule"] = self.make_schedule()
        finally:
            del state["_joining"]

    def make_schedule(self) -> Schedule | None:
        """When the hook is due; None for every run."""
        if self.every_steps is None and self.every_secs is None:
            return None
        return Schedule(self.every_steps, self.every_secs)


class Defaults(dict[Any, Any]):
    """Feeds that give way to anyone else's feed of the same tensor."""


class Member:
    """Any hook, plain or duck-typed ones too.

    Attributes:
        schedule: When it is due; None for every run.
        asks: Whether it has anything to say before a run.
        listens: Whether it wants to be told after one.
        opaque: Whether only calling its `before_run` can tell what it asks for.
        only_feeds: Whether all it does is feed declared values to every run.
    """

    def __init__(self, hook: Any, label: str) -> None:
        self.hook = hook
        self.label = label
        self.schedule: Schedule | None = None
        self.asks = self.opaque = self._has_own("before_run")
        self.listens = self._has_own("after_run")
        self.only_feeds = False

    def begin(self, run: RunView) -> None:
        hook = self.hook
        if not isinstance(hook, Driven):
            self.call("begin")
            return
        hook.join(run)
        self.schedule = hook.schedule
        self.opaque, self.listens = hook.overrides("before_run"), hook.overrides("after_run")
        self.asks = self.opaque or hook.fetches is not None or bool(hook.feeds)
        busy = self.opaque or self.listens or hook.fetches is not None
        self.only_feeds = self.asks and not busy and self.schedule is None

    @property
    def sees_every_step(self) -> bool:
        return self.schedule is None and (self.asks or self.listens) and not self.only_feeds

    def call(self, name: str, *args: Any) -> None:
        if (method := getattr(self.hook, name, None)) is not None:
            method(*args)

    def request(self, fetches: Any, feeds: Mapping[Any, Any] | None) -> Request:
        if type(feeds) is Defaults:
            return Request(self.label, fetches, None, feeds)
        return Request(self.label, fetches, feeds)

    def _has_own(self, name: str) -> bool:
        method = getattr(self.hook, name, None)
        inherited = getattr(v1.train.SessionRunHook, name)
        return getattr(method, "__func__", method) not in (None, inherited)
