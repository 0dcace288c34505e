"""What a hook may know of, and ask of, the run it is part of."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from monitrain.runtime.metrics import MetricLog

if TYPE_CHECKING:
    from monitrain.model import Model


class RunView:
    """A hook's `self.run`.

    Attributes:
        step: The number of steps completed.
        model: The `Model` under a Trainer, else None.
        directory: The run directory, if there is one.
        metrics: The log of metrics so far.
        session: The raw session, which runs no hooks; set from `after_create_session` on.
        stop_reason: Why the run is stopping, or None.
    """

    def __init__(self, *, model: "Model | None" = None, directory: str | None = None) -> None:
        self.step = 0
        self.model = model
        self.directory = directory
        self.metrics = MetricLog()
        self.session: tf.compat.v1.Session = None
        self.stop_reason: str | None = None
        # The rest is how monitrain's own hooks work together.
        self.hooks: dict[str, Any] = {}  # By the key that their state is saved under.
        self.revision = 0  # Grows whenever there is something new to save.
        self.torn = False  # A step failed midway, so the variables must not be saved.
        self.deferred: dict[Callable[[], None], bool] = {}
        self.resources = contextlib.ExitStack()  # Closed with the session.
        self.saving = threading.RLock()  # Threads may share a session.
        self.writers: list[tf.compat.v1.summary.FileWriter] = []
        self.restored: Mapping[str, Any] = {}
        self.signalled: Callable[[], object] = lambda: False  # A signal waits for the step.
        self.eval_noise: Callable[[int], Mapping[Any, Any]] = lambda batch: {}
        self.metrics.subscribe(self._revise)

    def log(self, values: Mapping[str, Any]) -> None:
        """Record scalars at the current step, for the history, TensorBoard and other hooks."""
        self.metrics.write(self.step, values)

    def request_stop(self, reason: str = "requested") -> None:
        """Stop after this step. The first reason given stands."""
        self.stop_reason = self.stop_reason or reason

    def defer(self, action: Callable[[], None]) -> None:
        """Call `action`, once, when every hook has seen this step."""
        self.deferred[action] = True

    def enter(self, hook: Any) -> str:
        """Add a hook, under a key that stays the same when others are added later."""
        key = name = type(hook).__name__
        number = 1
        while self.hooks.setdefault(key, hook) is not hook:
            number += 1
            key = f"{name} #{number}"
        return key

    def find(self, kind: type) -> list[Any]:
        """The run's hooks of this class."""
        return [hook for hook in self.hooks.values() if isinstance(hook, kind)]

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint holds besides variables."""
        savable = {k: hook for k, hook in self.hooks.items() if hasattr(hook, "load_state_dict")}
        states = {key: state for key, hook in savable.items() if (state := hook.state_dict())}
        history = {name: list(map(list, points)) for name, points in self.metrics.history.items()}
        return {"hooks": states, "history": history}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.metrics.load(state.get("history", {}))
        self.restored = state.get("hooks", {})
        for key in self.hooks:
            self.restore_hook(key)

    def restore_hook(self, key: str) -> None:
        if key in self.restored and hasattr(self.hooks[key], "load_state_dict"):
            self.hooks[key].load_state_dict(self.restored[key])

    def _revise(self, step: int, values: Mapping[str, float]) -> None:
        self.revision += 1
