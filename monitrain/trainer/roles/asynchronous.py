"""Workers that each update the variables on parameter servers, at their own pace."""

import functools
import logging
import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain.cluster.notes import pack, unpack
from monitrain.cluster.peers import Peers
from monitrain.cluster.placement import placed
from monitrain.hooks import CheckpointSaverHook, EvalHook, Hook, StopAtStepHook
from monitrain.hooks.watcher import MetricWatcher
from monitrain.runtime.member import at_step
from monitrain.trainer.role import Job
from monitrain.trainer.roles.ledger import Ledger
from monitrain.trainer.roles.worker import Worker, WorkerCreator, WorkerSession

logger = logging.getLogger("monitrain")

_OUT_OF_DATA = ("epochs", "end_of_data")


class Asynchronous(Worker):
    def train(self, job: Job, session_config: v1.ConfigProto) -> None:
        if job.supply.source is None and self.shard[1] > 1:
            logger.warning("The graph reads its own input, so it must take this worker's share.")
        job.supply.pace = self.shard[1]
        ledger, (supply, *hooks) = Ledger(job, self.layout), self.own(job.hooks)
        if not self.is_chief:  # The chief evaluates, judges and says when to stop.
            watchers = [hook for hook in job.hooks if isinstance(hook, MetricWatcher)]
            hooks = [
                h for h in hooks if not isinstance(h, EvalHook | StopAtStepHook | MetricWatcher)
            ]
            hooks += [_Echo(each, self.peers, i) for i, each in enumerate(watchers) if each.feeds]
        job = job._replace(hooks=[supply, ledger, *hooks])
        creator = _Creator(job, self.peers, session_config, ledger)
        with (_Chief if self.is_chief else _Follower)(job, creator) as session:
            session.train()
        self.peers.say(finished=True)


class _Echo(Hook):
    """Feeds what one of the chief's metric watchers feeds, such as a learning rate."""

    def __init__(self, watcher: MetricWatcher, peers: Peers, number: int) -> None:
        keys = watcher.feeds or ()
        super().__init__(feeds={key: functools.partial(self._value, key) for key in keys})
        self._watcher, self._peers, self._number = watcher, peers, number
        self._known = None

    def _value(self, key: Any, step: int) -> Any:
        states = self._peers.status(self._peers.layout.chief).get("watchers")
        if states and states is not self._known:
            self._known = states
            self._watcher.load_state_dict(unpack(states[self._number]))
        return at_step(self._watcher.feeds, step)[key]


class _Creator(WorkerCreator):
    def __init__(self, job: Job, peers: Peers, config: v1.ConfigProto, ledger: Ledger) -> None:
        super().__init__(job, peers, config, peers.layout.tasks if peers.layout.is_chief else ())
        self.ledger, self._placed = ledger, False

    def generation(self, session: v1.Session) -> bytes | None:
        """That of the variables, if every server has its own."""
        return self.ledger.current(session) if self._live.owner(session) else None

    def _place(self) -> None:
        # After the Saver is built, so that the chief writes checkpoints and the servers do not.
        if not self._placed:
            self._run.resources.enter_context(placed(self._graph, self.peers.layout.servers))
        self._placed = True

    def _chief(self) -> v1.Session:
        self._place()
        self.needed = self.peers.layout.servers  # A recovery need not wait for the workers.
        session = super()._chief()
        self.ledger.kept = self.kept
        return session

    def _worker(self) -> v1.Session:
        self._place()
        layout = self.peers.layout
        while True:
            self.wait_for([layout.chief, *layout.servers])
            if wanted := self.peers.status(layout.chief).get("generation"):
                with v1.Session(self._master, self._graph, self.config) as session:
                    if self.generation(session) == wanted:
                        return super()._worker()


class _Session(WorkerSession):
    """The last few steps are left to the chief, so that the job ends on `last_step` exactly."""

    def __init__(self, job: Job, creator: _Creator) -> None:
        self._ledger, self._generation = creator.ledger, creator.generation
        super().__init__(job, creator)

    def _start(self, session: v1.Session, coord: Any) -> None:
        self._dry: str | None = None  # Why this worker's share of the data has ended.
        super()._start(session, coord)
        self._note_dryness()

    def _step(self) -> None:
        super()._advance()
        self._note_dryness()

    def _note_dryness(self) -> None:
        if self._run.stop_reason in _OUT_OF_DATA:
            self._dry, self._run.stop_reason = self._run.stop_reason, None

    def _may_step(self, last_step: float) -> bool:
        """Whether all the workers could take one more step and still fall short of the last."""
        return not self._dry and self._run.step < last_step - len(self._layout.trainers)

    def _idle(self) -> None:
        self._peers.pause()
        if self._generation(self._run.session) != self._ledger.generation:
            raise tf.errors.AbortedError(None, None, "The servers' variables were replaced.")
        self._executor.read_step()


class _Follower(_Session):
    def _start(self, session: v1.Session, coord: Any) -> None:
        self._peers.say(idle=None)
        super()._start(session, coord)

    def _advance(self) -> None:
        orders = self._peers.status(self._layout.chief)
        if "stop" in orders:
            self._run.request_stop(orders["stop"])
        elif self._may_step(orders.get("last_step", 0)):
            self._step()
            if self._run.stop_reason:  # A hook here has asked, and the chief must hear of it.
                self._peers.say(stop=self._run.stop_reason)
        else:
            self._peers.say(idle=self._ledger.generation if "last_step" in orders else None)
            self._idle()


class _Chief(_Session):
    def train(self) -> None:
        super().train()
        peers = self._peers
        peers.say(stop=self._run.stop_reason)
        peers.wait(lambda: all(status.get("finished") for status in self._others()))

    def _start(self, session: v1.Session, coord: Any) -> None:
        super()._start(session, coord)
        run, self._alone = self._run, False
        self._last = min((hook.last_step for hook in run.find(StopAtStepHook)), default=math.inf)
        for saver in run.find(CheckpointSaverHook):  # So that there is something to go back to.
            saver.open(self._graph).wait()
        run.metrics.subscribe(self._share_judgements)
        self._share_judgements()
        self._peers.say(generation=self._ledger.generation, last_step=self._last)

    def _advance(self) -> None:
        run, generation = self._run, self._ledger.generation
        if asked := next((s["stop"] for s in self._others() if "stop" in s), None):
            run.request_stop(asked)
        elif run.step >= self._last:
            run.request_stop("last_step")
        elif self._may_step(self._last) or (self._alone and not self._dry):
            self._step()
        elif self._alone and self._dry:
            run.request_stop(self._dry)
        else:
            resting = (s.get("idle") == generation or s.get("finished") for s in self._others())
            self._alone = all(resting)
            self._idle()
            self._save_if_due()

    def _others(self) -> list[Mapping[str, Any]]:
        return [self._peers.status(task) for task in self._layout.trainers[1:]]

    def _save_if_due(self) -> None:
        for member in self._group.members:
            schedule = isinstance(member.hook, CheckpointSaverHook) and member.schedule
            if schedule and schedule.due(self._run.step):
                member.hook.request()
                schedule.restart(self._run.step)
        self._group.settle()

    def _share_judgements(self, *_: Any) -> None:
        watchers = self._run.find(MetricWatcher)
        self._peers.say(watchers=[pack(watcher.state_dict()) for watcher in watchers])
