"""What a hook may know of, and ask of, the run it is part of."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import tensorflow as tf

from monitrain.result import History
from monitrain.runtime.shared import Runtime

if TYPE_CHECKING:
    from monitrain.model import Model


class Metrics(NamedTuple):
    history: History


class RunView:
    """A hook's `self.run`."""

    __slots__ = ("_runtime",)

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @property
    def step(self) -> int:
        """The global step."""
        return self._runtime.state.step

    @property
    def model(self) -> "Model | None":
        """The `Model` under a Trainer, else None."""
        return self._runtime.model

    @property
    def directory(self) -> str | None:
        """The run directory, if there is one and this process writes to it."""
        return self._runtime.directory

    @property
    def session(self) -> tf.compat.v1.Session:
        """The raw session, which runs no hooks; there from `after_create_session` on."""
        return self._runtime.session

    @property
    def metrics(self) -> Metrics:
        """`metrics.history` holds the `(step, value)` pairs logged so far, by name."""
        return Metrics(self._runtime.metrics.history)

    def log(self, values: Mapping[str, Any]) -> None:
        """Record values at the current step, for the history, TensorBoard and other hooks."""
        self._runtime.metrics.write(self.step, values)

    def request_stop(self, reason: str = "requested") -> None:
        """Stop after this step. The first reason given stands."""
        self._runtime.state.request_stop(reason)
