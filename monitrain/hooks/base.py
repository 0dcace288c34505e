"""`Hook`, the base class for research code."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from monitrain.runtime.member import PROTOCOL, Driven, at_step, unadapted
from monitrain.runtime.stock import LoneHookAdapter
from monitrain.runtime.view import RunView
from monitrain.schedule import Schedule


def _adapted(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Route a stock session's call through an adapter, which knows schedules and the run."""

    @functools.wraps(method)
    def call(hook: "Hook", *args: Any, **kwargs: Any) -> Any:
        state = hook.__dict__
        if name == "begin" and "_mt_joining" not in state:
            state["_mt_adapter"] = LoneHookAdapter([hook])
        adapter = state.pop("_mt_adapter", None)  # Absent while the adapter calls back.
        if adapter is None:
            return method(hook, *args, **kwargs)
        try:
            return getattr(adapter, name)(*args, **kwargs)
        finally:
            if name != "end":
                state["_mt_adapter"] = adapter

    return call


class Hook(Driven):
    """A `SessionRunHook` with a schedule, declared needs, saved state and a view of the run.

    Override the usual methods. Everything here is optional, and may also be set as a class
    attribute, as a dataclass field or (but for `eval_feeds`) in `begin`.

    Args:
        every_steps: Call `before_run` and `after_run` only for steps that are multiples of this.
        every_secs: Call them for the first step after this much time. With neither, they are
            called for every run, which keeps the Trainer from running many steps in one call.
        fetches: What the default `before_run` fetches. The Trainer checks it before step 0.
        feeds: What the default `before_run` feeds: values, or functions of the steps completed.
        eval_feeds: What to feed during evaluation and prediction, in the same form.

    Attributes:
        run: The `RunView`, from `begin` on.
    """

    every_steps: int | None = None
    every_secs: float | None = None
    fetches: Any = None
    feeds: Mapping[Any, Any] | None = None
    eval_feeds: Mapping[Any, Any] | None = None
    run: RunView

    def __init__(
        self,
        *,
        every_steps: int | None = None,
        every_secs: float | None = None,
        fetches: Any = None,
        feeds: Mapping[Any, Any] | None = None,
        eval_feeds: Mapping[Any, Any] | None = None,
    ) -> None:
        Schedule(every_steps, every_secs)  # Refuses a bad interval at the line that gave it.
        given = {
            "every_steps": every_steps,
            "every_secs": every_secs,
            "fetches": fetches,
            "feeds": feeds,
            "eval_feeds": eval_feeds,
        }
        self.__dict__.update({name: value for name, value in given.items() if value is not None})

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._mt_written = {name: vars(cls)[name] for name in PROTOCOL if name in vars(cls)}
        for name in PROTOCOL:
            setattr(cls, name, _adapted(name, unadapted(cls, name)))

    def begin(self) -> None:
        """Called once, while ops can still be added to the graph."""

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        """Called when variables and hook state are ready, and again after each recovery."""

    def before_run(self, run_context: Any) -> Any:
        """Called before each scheduled step; returns a `SessionRunArgs` or None."""
        return tf.compat.v1.train.SessionRunArgs(self.fetches, at_step(self.feeds, self.run.step))

    def after_run(self, run_context: Any, run_values: Any) -> None:
        """Called after each scheduled step, with what was fetched in `run_values.results`."""

    def end(self, session: tf.compat.v1.Session) -> None:
        """Called when training has finished. The Trainer then takes its final checkpoint."""

    def on_exception(self, error: BaseException) -> None:
        """Called in place of `end` when an exception or a signal ends the run."""

    def state_dict(self) -> dict[str, Any]:
        """What to save with each checkpoint: JSON values, bytes and NumPy arrays."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Called with a checkpoint's `state_dict`, before `after_create_session`."""

    def also_run_at(self, step: int) -> None:
        """Add one step to the schedule. Call it in `after_create_session` or later."""
        if self._mt_schedule:
            self._mt_schedule.also_at(step)
