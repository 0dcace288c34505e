"""What the tasks that take steps have in common, with parameter servers and without."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tensorflow.compat import v1

from monitrain.cluster.layout import Task
from monitrain.cluster.notes import abandon
from monitrain.cluster.peers import Peers
from monitrain.cluster.roles.role import Role
from monitrain.config import Config
from monitrain.errors import UsageError
from monitrain.hooks import CheckpointSaverHook
from monitrain.session.connector import Connector
from monitrain.session.monitored import DrivenSession
from monitrain.session.signals import SignalGuard

if TYPE_CHECKING:
    from monitrain.trainer.input import TrainingInput
    from monitrain.trainer.program import Program

_AGREED = (
    *("last_step", "epochs", "batch_size", "shuffle", "seed"),
    *("log_every_steps", "eval_every_steps"),
)
_STOCK_WRITERS = (
    *(v1.train.CheckpointSaverHook, v1.train.SummarySaverHook),
    *(v1.train.StepCounterHook, v1.train.ProfilerHook),
)


class Worker(Role):
    """The chief is a worker too."""

    max_wait_secs = 7200

    def __init__(self, peers: Peers, config: Config) -> None:
        super().__init__(config.devices, peers.layout.shard, is_alone=False)
        self.peers, self.layout, self.config = peers, peers.layout, config
        self._signals: SignalGuard | None = None

    def agree_on_seed(self, own: int) -> int:
        peers, chief = self.peers, self.layout.chief
        settings = {name: getattr(self.config, name) for name in _AGREED}
        settings["TF_CONFIG.cluster"] = list(map(str, self.layout.tasks))
        if self.is_chief:
            peers.say(seed=own, settings=settings)
            return own
        theirs = peers.wait(lambda: peers.status(chief).get("settings"))
        peers.say(follows=peers.status(chief)["life"])
        for name, value in settings.items():
            if value != theirs[name]:
                raise UsageError(
                    f"{name} is {value!r} here, but {theirs[name]!r} on {chief}. "
                    "Give every task the same."
                )
        return int(peers.status(chief)["seed"])

    def select_hooks(
        self, hooks: list[Any], program: "Program", data: "TrainingInput"
    ) -> list[Any]:
        program.replica = self.shard[0]
        own = [hook for hook in hooks if self.is_chief or not _writes(hook)]
        return super().select_hooks(own, program, data)

    def session_started(self, session: DrivenSession) -> None:
        self._signals = session.interrupts.signals
        runtime = session.hooks.runtime
        for saver in runtime.find(CheckpointSaverHook):  # The others start from what it saves.
            saver.open(runtime.session.graph).wait()

    def explain(self, error: Exception, session: DrivenSession) -> None:
        if (failure := self.peers.failure) is not None and failure is not error:
            session.hooks.runtime.state.mark_partial_update()
            raise failure from None

    def report(self, error: Exception) -> None:
        """Tell the others of the error that ends this process's part."""
        if self.is_chief:
            self.peers.announce(error=summary(error))

    def on_own_server(self, connector: Connector) -> Connector:
        """`connector`, pointed at this task's server."""
        config, runtime = v1.ConfigProto(), connector.runtime
        if not self.is_chief:  # The chief's hooks log the same, and it writes the events.
            runtime.metrics.media_sink = lambda step, name, value: None
        config.CopyFrom(connector.config)
        # A session that knows of a task cannot be made, or recover, while that task is away.
        config.device_filters[:] = [task.device for task in (self.layout.me, *self.layout.servers)]
        self.peers.interrupt = lambda: abandon(runtime.session) if runtime.session else None
        return dataclasses.replace(connector, config=config, master=self.peers.target)

    def wait_for(self, tasks: Sequence[Task]) -> None:
        """Return when each of `tasks` has answered."""
        answered = self.peers.answering(tasks)
        while True:
            if self._signals and self._signals.pending:
                self._signals.deliver()  # With no session, there is nothing to save first.
            self.peers.pause()
            if answered():
                return


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:2000]}"


def _writes(hook: Any) -> bool:
    return isinstance(hook, _STOCK_WRITERS) or getattr(hook, "chief_only", False) is True
