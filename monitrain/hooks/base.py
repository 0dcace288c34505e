"""`Hook`, the base class for research code."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import tensorflow as tf

from monitrain.runtime.entry import DeclaringHook, Redirect
from monitrain.runtime.shared import Runtime
from monitrain.runtime.stock import LoneHookAdapter
from monitrain.schedule import Schedule


class Hook(DeclaringHook):
    """A `SessionRunHook` with a schedule, declared needs, saved state and a view of the run.

    Override the usual methods. Everything here is optional, and may also be set as a class
    attribute, as a dataclass field or (but for the last two) in `begin`.

    Args:
        every_steps: Call `before_run` and `after_run` only for steps that are multiples of this.
        every_secs: Call them for the first step after this much time. With neither, they are
            called for every run, which keeps the Trainer from running many steps in one call.
        fetches: What the default `before_run` fetches. The Trainer checks it before step 0.
        feeds: What the default `before_run` feeds: values, or functions of the steps completed.
        eval_feeds: What to feed during evaluation and prediction, in the same form.
        eval_carry: `{initial_state: final_state}`: feed each evaluation batch the state that the
            one before ended in.

    Attributes:
        run: The `RunView`, from `begin` on.
    """

    _mt_schedule: Schedule | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        hook = super().__new__(cls)
        # Only a stock session, which knows no schedules, calls this. Our driver goes past it.
        vars(hook)["begin"] = Redirect(functools.partial(LoneHookAdapter.take_over, hook))
        return hook

    def __init__(
        self,
        *,
        every_steps: int | None = None,
        every_secs: float | None = None,
        fetches: Any = None,
        feeds: Mapping[Any, Any] | None = None,
        eval_feeds: Mapping[Any, Any] | None = None,
        eval_carry: Mapping[Any, Any] | None = None,
    ) -> None:
        Schedule(every_steps, every_secs)  # Refuses a bad interval at the line that gave it.
        given = {
            "every_steps": every_steps,
            "every_secs": every_secs,
            "fetches": fetches,
            "feeds": feeds,
            "eval_feeds": eval_feeds,
            "eval_carry": eval_carry,
        }
        self.__dict__.update({name: value for name, value in given.items() if value is not None})

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no run."""
        items = ((k, v) for k, v in vars(self).items() if k not in ("run", "runtime"))
        return {name: value for name, value in items if not isinstance(value, Redirect)}

    def begin(self) -> None:
        """Called once, while ops can still be added to the graph."""

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        """Called when variables and hook state are ready, and again after each recovery."""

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


class BuiltinHook(Hook):
    """The base of monitrain's own hooks, which work together through `runtime`.

    Attributes:
        state_key: What the hook's state is saved under. It is fixed, so that renaming the class
            loses nothing. A user's subclass is saved under its own name.
        chief_only: Whether it writes to the run directory, and so runs on one task of a cluster.
    """

    state_key: str
    chief_only = False
    runtime: Runtime

    def attach(self, runtime: Runtime) -> None:
        super().attach(runtime)
        self.__dict__["runtime"] = runtime
