"""`Runtime`: what the hook driver and monitrain's own hooks share during one run."""

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from monitrain.runtime.metrics import MetricLog
from monitrain.runtime.state import RunState

if TYPE_CHECKING:
    from monitrain.model import Model


class Runtime:
    """Users' hooks see only a `RunView` of it.

    Args:
        model: The `Model` under a Trainer.
        directory: The run directory, if there is one.
        user_loop: Whether the user's own code runs between the steps, as it does in a session.

    Attributes:
        session: The raw session, which runs no hooks; set from `after_create_session` on.
        first_step: The global step when this process had restored or initialised the variables.
        resumed: Whether it restored them.
        hooks: Every hook, by the key that its state is saved under.
        restored: The hooks' states in the checkpoint, by those keys.
        deferred: The actions that wait until every hook has seen the step.
        resources: Closed with the session.
        saving: Held during a save, as threads may share a session.
        writers: The open summary writers.
        signalled: Whether a signal is waiting for the step to end.
        final_step: Where training will stop, if that is known.
        eval_noise: What to feed so that an evaluation's nth batch has random numbers of its own.
    """

    def __init__(
        self, *, model: "Model | None" = None, directory: str | None = None, user_loop: bool = True
    ) -> None:
        self.model, self.directory, self.user_loop = model, directory, user_loop
        self.state = RunState()
        self.metrics = MetricLog()
        self.session: tf.compat.v1.Session = None
        self.first_step = 0
        self.resumed = False
        self.hooks: dict[str, Any] = {}
        self.restored: Mapping[str, Any] = {}
        self.deferred: dict[Callable[[], None], bool] = {}
        self.resources = contextlib.ExitStack()
        self.saving = threading.RLock()
        self.writers: list[tf.compat.v1.summary.FileWriter] = []
        self.signalled: Callable[[], object] = lambda: False
        self.final_step: Callable[[], int | None] = lambda: None
        self.eval_noise: Callable[[int], Mapping[Any, Any]] = lambda batch: {}
        self.metrics.subscribe(lambda step, values: self.state.note_change())

    def defer(self, action: Callable[[], None]) -> None:
        """Call `action`, once, when every hook has seen this step."""
        self.deferred[action] = True

    def add_hook(self, hook: Any) -> str:
        """Return the hook's key, which stays the same when others are added later."""
        key = name = state_key(hook) or type(hook).__name__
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
        # One start without a hook must not lose what that hook had stored.
        states |= {key: state for key, state in self.restored.items() if key not in self.hooks}
        history = {name: list(map(list, points)) for name, points in self.metrics.history.items()}
        return {"hooks": states, "history": history}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.metrics.load(state.get("history", {}))
        self.restored, self.resumed = state.get("hooks", {}), True
        for key in self.hooks:
            self.restore_hook(key)

    def restore_hook(self, key: str) -> None:
        if key in self.restored and hasattr(self.hooks[key], "load_state_dict"):
            self.hooks[key].load_state_dict(self.restored[key])


def state_key(hook: Any) -> str | None:
    """The fixed key of one of monitrain's own hooks. A user's subclass does not inherit it."""
    return vars(type(hook)).get("state_key")
