"""`Role`: the moments at which the Trainer asks a process what its part is."""

import contextlib
import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tensorflow.compat import v1

from monitrain.cluster.gradients import Gradients, require_means, tapping, used_by
from monitrain.cluster.towers import replicate
from monitrain.errors import UsageError
from monitrain.model.building import Built
from monitrain.session.connector import Connector
from monitrain.session.monitored import DrivenSession

if TYPE_CHECKING:
    from monitrain.trainer.input import TrainingInput
    from monitrain.trainer.program import Program


class Action(enum.Enum):
    STEP = enum.auto()
    WAIT = enum.auto()
    STOP = enum.auto()


class Role:
    """The role of a process that is on its own. Its methods are in the order of their calls.

    Args:
        devices: How many of this machine's devices share each batch.
        shard: `(index, count)`: which of the workers this is. The first is the chief.

    Attributes:
        max_wait_secs: How long other tasks may be out of reach; None where there are none.
    """

    max_wait_secs: float | None = None

    def __init__(
        self, devices: int, shard: tuple[int, int] = (0, 1), is_alone: bool = True
    ) -> None:
        self.devices, self.shard, self.is_alone = devices, shard, is_alone
        self.is_chief = shard[0] == 0

    def agree_on_seed(self, own: int) -> int:
        """The job's seed, given the one that this process would choose."""
        return own

    def build(self, build: Callable[[], Built], fed: bool) -> Built:
        """Call `build`, and arrange its model for this process."""
        return build() if self.devices == 1 else build_towers(build, fed, self.devices)[0]

    def extend(self, program: "Program") -> None:
        """Add to the step whatever joins it to the other workers' steps."""

    def select_hooks(
        self, hooks: list[Any], program: "Program", data: "TrainingInput"
    ) -> list[Any]:
        """The hooks that run in this process."""
        self.data = data
        return hooks

    def connection(self, connector: Connector, directory: str) -> Callable[[], v1.Session]:
        """What makes this process's raw session, at the start and after each failure."""
        return connector.as_chief

    def training(self, session: DrivenSession) -> contextlib.AbstractContextManager[None]:
        """Surrounds all the steps. The hooks end after it."""
        return contextlib.nullcontext()

    def session_started(self, session: DrivenSession) -> None:
        """Called when the hooks have seen a new raw session."""

    def next_action(self, session: DrivenSession) -> Action:
        """Called before each step, or block of steps."""
        if reason := session.interrupts.handled or self.data.end_reason:
            session.request_stop(reason)
        return Action.STOP if session.should_stop() else Action.STEP

    def explain(self, error: Exception, session: DrivenSession) -> None:
        """Called when a step has failed. It may raise an error that names the cause better."""

    def finish(self) -> None:
        """Called when the session has closed without an error."""


def build_towers(
    build: Callable[[], Built], fed: bool, devices: int
) -> tuple[Built, list[Gradients]]:
    """Build with each batch split over the devices, and find the step's gradients."""
    if not fed:
        raise UsageError(
            "All-reduce shares out the data, so it cannot train a graph that reads its own "
            "input. Give the Model inputs, and pass the dataset to train()."
        )
    with tapping() as tapped:
        built = build()
    gradients = used_by(built.model, tapped, "All-reduce")
    require_means(built.model, gradients)
    if devices > 1:
        built = Built(replicate(built.model, gradients, devices), built.params)
    return built, gradients
