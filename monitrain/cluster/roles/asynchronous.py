"""Workers that each update the variables on parameter servers, at their own pace.

The last few steps are left to the chief, so that the job ends on `last_step` exactly.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain.cluster.peers import Peers
from monitrain.cluster.placement import placed
from monitrain.cluster.roles.ledger import Ledger
from monitrain.cluster.roles.role import Action
from monitrain.cluster.roles.worker import Worker
from monitrain.hooks import CheckpointSaverHook, EvalHook, FeedHook, StopAtStepHook
from monitrain.hooks.watcher import MetricWatcher
from monitrain.runtime.entry import feeds_at
from monitrain.session.connector import Connector
from monitrain.session.monitored import DrivenSession

if TYPE_CHECKING:
    from monitrain.trainer.input import TrainingInput
    from monitrain.trainer.program import Program

logger = logging.getLogger("monitrain")


class AsyncWorker(Worker):
    """What the chief and the other workers share."""

    def select_hooks(
        self, hooks: list[Any], program: "Program", data: "TrainingInput"
    ) -> list[Any]:
        if not data.source.fed and self.shard[1] > 1:
            logger.warning("The graph reads its own input, so it must take this worker's share.")
        data.workers = self.shard[1]
        self.ledger = Ledger(program, data, self.layout, self.config.batch_size)
        own = super().select_hooks(hooks, program, data)
        own.insert(own.index(data) + 1, self.ledger)
        return own

    def use_servers(self, connector: Connector) -> None:
        self.connector = self.on_own_server(connector)
        # After the Saver is built, so that the chief writes checkpoints and the servers do not.
        self.connector.finalize()
        graph = v1.get_default_graph()
        connector.runtime.resources.enter_context(placed(graph, self.layout.servers))

    def generation(self, session: v1.Session) -> bytes | None:
        """That of the variables, if every server has its own."""
        return self.ledger.current(session) if self.connector.live.owner(session) else None

    def may_step(self, session: DrivenSession, last_step: float) -> bool:
        """Whether all the workers could take one more step and still fall short of the last."""
        return not self.data.end_reason and session.step < last_step - len(self.layout.trainers)

    def should_stop(self, session: DrivenSession) -> bool:
        self.peers.check()
        if session.interrupts.handled:
            session.request_stop(session.interrupts.handled)
        return session.should_stop()

    def idle(self, session: DrivenSession) -> Action:
        self.peers.pause()
        if self.generation(self.connector.runtime.session) != self.ledger.generation:
            raise tf.errors.AbortedError(None, None, "The servers' variables were replaced.")
        session.stepper.read_step()
        return Action.WAIT

    def finish(self) -> None:
        self.peers.say(finished=True)


class AsyncFollower(AsyncWorker):
    """Takes steps for as long as the chief says. The chief evaluates and judges."""

    def select_hooks(
        self, hooks: list[Any], program: "Program", data: "TrainingInput"
    ) -> list[Any]:
        watchers = [hook for hook in hooks if isinstance(hook, MetricWatcher)]
        own = [h for h in hooks if not isinstance(h, EvalHook | StopAtStepHook | MetricWatcher)]
        own += [_chiefs_feeds(each, i, self.peers) for i, each in enumerate(watchers) if each.feeds]
        return super().select_hooks(own, program, data)

    def connection(self, connector: Connector, directory: str) -> Callable[[], v1.Session]:
        self.use_servers(connector)
        return self._connect

    def next_action(self, session: DrivenSession) -> Action:
        if self.should_stop(session):  # A hook here has asked, and the chief must hear of it.
            self.peers.say(stop=session.stop_reason)
            return Action.STOP
        orders = self.peers.status(self.layout.chief)
        if "stop" in orders:
            session.request_stop(orders["stop"])
            return Action.STOP
        if self.may_step(session, orders.get("last_step", -math.inf)):
            return Action.STEP
        self.peers.say(idle=self.ledger.generation if "last_step" in orders else None)
        return self.idle(session)

    def _connect(self) -> v1.Session:
        layout, connector = self.layout, self.connector
        while True:
            self.wait_for([layout.chief, *layout.servers])
            if wanted := self.peers.status(layout.chief).get("generation"):
                with v1.Session(connector.master, config=connector.config) as session:
                    if self.generation(session) == wanted:
                        self.peers.say(idle=None)
                        return connector.as_worker()


class AsyncChief(AsyncWorker):
    """Restores, saves and says when to stop."""

    def connection(self, connector: Connector, directory: str) -> Callable[[], v1.Session]:
        self.use_servers(connector)
        self._needed = self.layout.tasks
        return self._connect

    @contextlib.contextmanager
    def training(self, session: DrivenSession) -> Iterator[None]:
        yield
        self.peers.say(stop=session.stop_reason)
        self.peers.wait(lambda: all(status.get("finished") for status in self._others()))

    def session_started(self, session: DrivenSession) -> None:
        super().session_started(session)
        runtime, self._others_rest = self.connector.runtime, False
        last_steps = (hook.last_step for hook in runtime.find(StopAtStepHook))
        self._last = min(last_steps, default=math.inf)
        runtime.metrics.subscribe(self._share_feeds)
        self._share_feeds()
        self.peers.say(generation=self.ledger.generation, last_step=self._last)

    def next_action(self, session: DrivenSession) -> Action:
        if asked := next((status["stop"] for status in self._others() if "stop" in status), None):
            session.request_stop(asked)
        elif session.step >= self._last:
            session.request_stop("last_step")
        elif self._others_rest and self.data.end_reason:
            session.request_stop(self.data.end_reason)
        if self.should_stop(session):
            return Action.STOP
        if self._others_rest or self.may_step(session, self._last):
            return Action.STEP
        generation, others = self.ledger.generation, self._others()
        self._others_rest = all(s.get("idle") == generation or s.get("finished") for s in others)
        self.idle(session)
        self._save_if_due(session)
        return Action.WAIT

    def _connect(self) -> v1.Session:
        self.wait_for(self._needed)
        self._needed = self.layout.servers  # A recovery need not wait for the workers.
        session = self.connector.as_chief()
        self.ledger.kept = self.connector.kept
        return session

    def _others(self) -> list[Mapping[str, Any]]:
        return [self.peers.status(task) for task in self.layout.trainers[1:]]

    def _save_if_due(self, session: DrivenSession) -> None:
        for entry in session.hooks.entries:
            schedule = isinstance(entry.hook, CheckpointSaverHook) and entry.schedule
            if schedule and schedule.due(session.step):
                entry.hook.request()
                schedule.restart(session.step)
        session.hooks.run_deferred()

    def _share_feeds(self, *_: Any) -> None:
        runtime = self.connector.runtime
        feeds = (feeds_at(hook.feeds, runtime.state.step) for hook in runtime.find(MetricWatcher))
        self.peers.say(feeds=[[float(value) for value in each.values()] for each in feeds])


def _chiefs_feeds(watcher: MetricWatcher, number: int, peers: Peers) -> FeedHook:
    """Feeds what the chief's copy of a metric watcher feeds, such as a learning rate."""

    def value(place: int, step: int) -> float:
        return peers.status(peers.layout.chief)["feeds"][number][place]

    keys = watcher.feeds or ()
    return FeedHook({key: functools.partial(value, place) for place, key in enumerate(keys)})
