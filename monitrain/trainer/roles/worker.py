"""What the tasks that take steps have in common, with parameter servers and without."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain.cluster import Task
from monitrain.cluster.notes import abandon
from monitrain.cluster.peers import Peers
from monitrain.config import Config
from monitrain.errors import UsageError
from monitrain.hooks import KeepBestHook
from monitrain.runtime.group import Turn
from monitrain.session.creator import Creator
from monitrain.session.savers import restorer
from monitrain.trainer.curves import GraphSummariesHook
from monitrain.trainer.loop import TrainingSession
from monitrain.trainer.role import Job, Role

_AGREED = (
    *("last_step", "epochs", "batch_size", "shuffle", "seed"),
    *("log_every_steps", "eval_every_steps"),
)
_WRITERS = (
    *(v1.train.CheckpointSaverHook, v1.train.SummarySaverHook, v1.train.StepCounterHook),
    *(v1.train.ProfilerHook, GraphSummariesHook, KeepBestHook),
)


class Worker(Role):
    """The chief is a worker too."""

    def __init__(self, peers: Peers, config: Config) -> None:
        super().__init__(peers.layout.shard)
        self.peers, self.layout = peers, peers.layout
        self._settings = {name: getattr(config, name) for name in _AGREED}
        self._settings["TF_CONFIG.cluster"] = list(map(str, self.layout.tasks))

    def seed(self, own: int) -> int:
        peers, chief = self.peers, self.layout.chief
        if self.is_chief:
            peers.say(seed=own, settings=self._settings)
            return own
        theirs = peers.wait(lambda: peers.status(chief).get("settings"))
        peers.say(follows=peers.status(chief)["life"])
        for name, value in self._settings.items():
            if value != theirs[name]:
                raise UsageError(
                    f"{name} is {value!r} here, but {theirs[name]!r} on {chief}. "
                    "Give every task the same."
                )
        return int(peers.status(chief)["seed"])

    def report(self, error: Exception) -> None:
        """Tell the others of the error that ends this process's part."""
        if self.is_chief:
            self.peers.announce(error=summary(error))

    def own(self, hooks: Iterable[Any]) -> list[Any]:
        """Those of `hooks` that run on this task."""
        return [hook for hook in hooks if self.is_chief or not isinstance(hook, _WRITERS)]


class WorkerCreator(Creator):
    """Connects to this task's own server, once the tasks in `needed` answer.

    Attributes:
        waiting: Called over and over until they do.
    """

    config: v1.ConfigProto

    def __init__(
        self, job: Job, peers: Peers, config: v1.ConfigProto, needed: Sequence[Task]
    ) -> None:
        layout, own = peers.layout, v1.ConfigProto()
        own.CopyFrom(config)
        # A session that knows of a task cannot be made, or recover, while that task is away.
        own.device_filters[:] = [task.device for task in (layout.me, *layout.servers)]
        restore = restorer(job.directory, job.hooks, job.scaffold)
        super().__init__(
            job.run,
            job.scaffold,
            restore,
            master=peers.target,
            is_chief=layout.is_chief,
            config=own,
        )
        self.peers, self.needed = peers, needed
        self.waiting: Callable[[], None] = peers.pause

    def create_session(self) -> v1.Session:
        self.wait_for(self.needed)
        return super().create_session()

    def wait_for(self, tasks: Sequence[Task]) -> None:
        answered = self.peers.answering(tasks)
        self.waiting()
        while not answered():
            self.waiting()


class WorkerSession(TrainingSession):
    """Takes steps one at a time, and turns the loss of a task into the error that names it."""

    def __init__(self, job: Job, creator: WorkerCreator) -> None:
        program, supply, hooks, run, _, config, rules, _ = job
        self._peers, self._layout = creator.peers, creator.peers.layout
        program.replica = self._layout.shard[0]
        self._peers.interrupt = functools.partial(self._interrupt, run)
        super().__init__(program, supply, hooks, run, creator, config, rules)
        creator.waiting = self._wait_to_recover

    def _guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        self._peers.check()
        try:
            return super()._guarded(action, *args)
        except (tf.errors.OpError, RuntimeError) as error:
            if (failure := self._peers.failure) is None or failure is error:
                raise
            self._run.torn = True
            raise failure from None

    def _plan(self, turn: Turn) -> None:
        super()._plan(turn)
        self._fusion = None

    def _wait_to_recover(self) -> None:
        if self._signals.pending:  # With no session, there is nothing to save first.
            self._signals.deliver()
        self._peers.pause()

    @staticmethod
    def _interrupt(run: Any) -> None:
        if run.session:
            abandon(run.session)


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:2000]}"
