"""One hook as its driver sees it: what it is called, what it wants, and when."""

from collections.abc import Mapping
from typing import Any

from tensorflow.compat import v1

from monitrain.feeds import Request
from monitrain.runtime.view import RunView
from monitrain.schedule import Schedule

PROTOCOL = ("begin", "after_create_session", "before_run", "after_run", "end")


class Driven(v1.train.SessionRunHook):
    """Marks a `Hook`. What drivers keep on one is named `_mt_*`, out of a subclass's way."""


def unadapted(cls: type, name: str) -> Any:
    """The method that `cls` would have if `Hook.__init_subclass__` had wrapped nothing."""
    written = (vars(base).get("_mt_written", vars(base)) for base in cls.__mro__)
    return next(methods[name] for methods in written if name in methods)


def at_step(feeds: Mapping[Any, Any] | None, step: int) -> dict[Any, Any]:
    """Declared feeds, with each function replaced by its value at `step`."""
    values = {k: v(step) if callable(v) else v for k, v in (feeds or {}).items()}
    return Defaults(values) if type(feeds) is Defaults else values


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

    before_run: Any
    after_run: Any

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
            self.before_run = getattr(hook, "before_run", None)
            self.after_run = getattr(hook, "after_run", None)
            return
        state = hook.__dict__  # Not `setattr`, as a hook may be a frozen dataclass.
        state.pop("_mt_adapter", None)
        state.update(run=run, _mt_joining=True)
        try:
            hook.begin()
        finally:
            del state["_mt_joining"]
        if hook.every_steps is not None or hook.every_secs is not None:
            self.schedule = Schedule(hook.every_steps, hook.every_secs)
        state["_mt_schedule"] = self.schedule
        self.before_run, self.after_run = self._direct("before_run"), self._direct("after_run")
        self.opaque, self.listens = map(_is_override, (self.before_run, self.after_run))
        self.asks = self.opaque or hook.fetches is not None or bool(hook.feeds)
        busy = self.opaque or self.listens or hook.fetches is not None
        self.only_feeds = self.asks and not busy and self.schedule is None

    @property
    def sees_every_step(self) -> bool:
        return self.schedule is None and (self.asks or self.listens) and not self.only_feeds

    def is_users(self, name: str) -> bool:
        """Whether the hook's method of this name is the user's own code, which may do anything."""
        method = getattr(self.hook, name, None)
        module = getattr(method, "__module__", None) or ""
        return method is not None and not module.startswith(("monitrain.", "tensorflow."))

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

    def _direct(self, name: str) -> Any:
        """A `Hook`'s method without its wrapper, which only a stock session needs."""
        hook = self.hook
        return hook.__dict__.get(name) or unadapted(type(hook), name).__get__(hook)


def _is_override(method: Any) -> bool:
    return getattr(method, "__module__", None) != "monitrain.hooks.base"
