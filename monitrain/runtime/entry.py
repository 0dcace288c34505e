"""One hook as its driver sees it: what it is called, what it wants, and when."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from tensorflow.compat import v1

from monitrain.feeds import Request
from monitrain.runtime.shared import Runtime, state_key
from monitrain.runtime.view import RunView
from monitrain.schedule import Schedule

PROTOCOL = ("begin", "after_create_session", "before_run", "after_run", "end")

_STOCK_HOOKS = (
    *(v1.train.CheckpointSaverHook, v1.train.GlobalStepWaiterHook, v1.train.LoggingTensorHook),
    *(v1.train.NanTensorHook, v1.train.ProfilerHook, v1.train.StepCounterHook),
    *(v1.train.StopAtStepHook, v1.train.SummarySaverHook),
)


class DeclaringHook(v1.train.SessionRunHook):
    """The part of `mt.hooks.Hook` that the driver reads. `Hook` documents it."""

    every_steps: int | None = None
    every_secs: float | None = None
    fetches: Any = None
    feeds: Mapping[Any, Any] | None = None
    eval_feeds: Mapping[Any, Any] | None = None
    eval_carry: Mapping[Any, Any] | None = None
    run: RunView

    def before_run(self, run_context: Any) -> Any:
        """Called before each scheduled step; returns a `SessionRunArgs` or None."""
        return v1.train.SessionRunArgs(self.fetches, feeds_at(self.feeds, self.run.step))

    def after_run(self, run_context: Any, run_values: Any) -> None:
        """Called after each scheduled step, with what was fetched in `run_values.results`."""

    def attach(self, runtime: Runtime) -> None:
        self.__dict__["run"] = RunView(runtime)  # Not `setattr`: it may be a frozen dataclass.


@dataclasses.dataclass(eq=False)
class Redirect:
    """Hides a method of one hook, so that a stock session calls `target` in its place.

    Attributes:
        hidden: What the hook itself, not its class, had under that name.
    """

    target: Callable[..., Any]
    hidden: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.target(*args, **kwargs)


def own_method(hook: Any, name: str) -> Any:
    """The hook's method of this name, past any `Redirect`, or None."""
    method = getattr(hook, name, None)
    if isinstance(method, Redirect):
        return method.hidden or getattr(type(hook), name).__get__(hook)
    return method


def is_known(hook: Any) -> bool:
    """Whether it is exactly one of monitrain's or TensorFlow's hooks, and so hides no effects."""
    return state_key(hook) is not None or type(hook) in _STOCK_HOOKS


class DefaultFeeds(dict[Any, Any]):
    """Feeds that give way to anyone else's feed of the same tensor."""


def feeds_at(feeds: Mapping[Any, Any] | None, step: int) -> dict[Any, Any]:
    """Declared feeds, with each function replaced by its value at `step`."""
    values = {k: v(step) if callable(v) else v for k, v in (feeds or {}).items()}
    return DefaultFeeds(values) if type(feeds) is DefaultFeeds else values


class HookEntry:
    """Any hook, plain or duck-typed ones too.

    Attributes:
        schedule: When it is due; None for every run.
        asks: Whether it has anything to say before a run.
        listens: Whether it wants to be told after one.
        opaque: Whether only calling its `before_run` can tell what it asks for.
        only_feeds: Whether all it does is feed declared values to every run.
    """

    def __init__(self, hook: Any, label: str) -> None:
        self.hook, self.label = hook, label
        self._read_declarations()

    def begin(self, runtime: Runtime) -> None:
        if isinstance(self.hook, DeclaringHook):
            self.hook.attach(runtime)
        self.call("begin")
        self._read_declarations()  # `begin` may have set them.
        if self.schedule:
            vars(self.hook)["_mt_schedule"] = self.schedule

    @property
    def sees_every_step(self) -> bool:
        return self.schedule is None and (self.asks or self.listens) and not self.only_feeds

    def overrides(self, name: str) -> bool:
        """Whether the hook has a method of this name that is not a base class's default."""
        method = own_method(self.hook, name)
        defaults = (getattr(base, name) for base in (v1.train.SessionRunHook, DeclaringHook))
        return getattr(method, "__func__", method) not in (None, *defaults)

    def call(self, name: str, *args: Any) -> None:
        if (method := own_method(self.hook, name)) is not None:
            method(*args)

    def request(self, fetches: Any, feeds: Mapping[Any, Any] | None) -> Request:
        if type(feeds) is DefaultFeeds:
            return Request(self.label, fetches, None, feeds)
        return Request(self.label, fetches, feeds)

    def _read_declarations(self) -> None:
        hook = self.hook
        self.before_run = own_method(hook, "before_run")
        self.after_run = own_method(hook, "after_run")
        self.asks = self.opaque = self.overrides("before_run")
        self.listens = self.overrides("after_run")
        self.schedule: Schedule | None = None
        self.only_feeds = False
        if isinstance(hook, DeclaringHook):
            if hook.every_steps is not None or hook.every_secs is not None:
                self.schedule = Schedule(hook.every_steps, hook.every_secs)
            self.asks = self.opaque or hook.fetches is not None or bool(hook.feeds)
            watches = self.opaque or self.listens or hook.fetches is not None
            self.only_feeds = self.asks and not watches and self.schedule is None
