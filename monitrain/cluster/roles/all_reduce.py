"""Workers that each hold all the variables, and take every step together."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain import checkpoints
from monitrain._tf.graph import editing
from monitrain.checkpoints.contents import some
from monitrain.cluster.collectives import Collectives
from monitrain.cluster.roles.averaging import join_steps
from monitrain.cluster.roles.role import Action, build_towers
from monitrain.cluster.roles.worker import Worker, summary
from monitrain.errors import CheckpointError, RecoveryError, UsageError
from monitrain.graph import Signature
from monitrain.hooks import CheckpointSaverHook
from monitrain.model.building import Built
from monitrain.runtime.stock import PREEMPTIONS
from monitrain.session.connector import Connector
from monitrain.session.monitored import DrivenSession

if TYPE_CHECKING:
    from monitrain.trainer.program import Program

_REASON_BYTES = 80
_COMPARE_EVERY_STEPS = 100
_LINGER_SECS = 1.5  # For the others to take in this worker's last word before its server goes.
_BLAME_SECS = 8  # For the watch to find out whose fault a broken exchange is.


class AllReduceWorker(Worker):
    """Before each step the workers exchange their reasons to stop, so all stop at the same one."""

    def build(self, build: Callable[[], Built], fed: bool) -> Built:
        built, self._gradients = build_towers(build, fed, self.devices)
        return built

    def extend(self, program: "Program") -> None:
        across = Collectives(*self.shard)
        join_steps(program, self._gradients, across)
        with editing(program.graph), tf.name_scope("all_reduce"):
            self._weights = v1.trainable_variables()
            reason = v1.placeholder(tf.int32, [_REASON_BYTES])
            self._reasons = Signature((reason,), (across.stack(reason),))
            sizes = [tf.reduce_sum(tf.abs(tf.cast(v, tf.float64))) for v in self._weights]
            self._sizes = Signature((), (across.stack(tf.stack([*sizes, 0])),))

    def connection(self, connector: Connector, directory: str) -> Callable[[], v1.Session]:
        """The chief restores or initialises. The others start from the checkpoint that it names."""
        self._connector, self._directory = self.on_own_server(connector), directory
        config = self._connector.config
        config.experimental.collective_group_leader = self.layout.chief.device
        config.isolate_session_state = True  # From what an earlier job left on the server.
        return self._connect_chief if self.is_chief else self._connect_follower

    @contextlib.contextmanager
    def training(self, session: DrivenSession) -> Iterator[None]:
        signals = session.interrupts.signals
        if not session.hooks.runtime.find(CheckpointSaverHook):
            signals.install()
        with session.interrupts:  # A signal waits until the workers have agreed to stop.
            yield
            self.peers.interrupt = None  # From here on, nothing waits for another worker.
            self.peers.say(joined=False)
            if number := signal.Signals.__members__.get(str(session.stop_reason)):
                if not signals.pending:
                    signal.raise_signal(number)
                time.sleep(_LINGER_SECS)

    def session_started(self, session: DrivenSession) -> None:
        super().session_started(session)
        if self.is_chief:
            self.peers.say(start=(session.step, _identity(self._directory, session.step)))

    def next_action(self, session: DrivenSession) -> Action:
        self.peers.check()
        if not session.should_stop() and self.data.next_feeds() is None:
            session.request_stop(str(self.data.end_reason))
        pending = session.interrupts.signals.pending
        reasons = self._exchange(session, pending.name if pending else session.stop_reason or "")
        if reasons or session.step % _COMPARE_EVERY_STEPS == 0:
            self._compare_weights(session)
        if not reasons:
            return Action.STEP
        signals_first = min(reasons, key=lambda text: text not in signal.Signals.__members__)
        session.hooks.runtime.state.replace_stop_reason(signals_first)
        return Action.STOP

    def explain(self, error: Exception, session: DrivenSession) -> None:
        """An all-reduce that has broken off cannot be taken up again."""
        super().explain(error, session)
        is_exchange = isinstance(error, tf.errors.OpError) and "collective" in error.message.lower()
        if is_exchange or isinstance(error, PREEMPTIONS):
            session.hooks.runtime.state.mark_partial_update()
            deadline = time.monotonic() + _BLAME_SECS
            self.peers.wait(lambda: time.monotonic() > deadline)
            self.peers.check_ports()
            raise RecoveryError(
                f"The workers lost touch at step {session.step}. Start every worker again."
            ) from error

    def report(self, error: Exception) -> None:
        super().report(error)
        if not self.is_chief and not self.peers.failure:
            self.peers.interrupt = None
            self.peers.say(error=summary(error))
            time.sleep(_LINGER_SECS)

    def _connect_chief(self) -> v1.Session:
        peers, others = self.peers, self.layout.trainers[1:]
        peers.wait(lambda: all(peers.status(task).get("follows") == peers.life for task in others))
        peers.say(joined=True)
        return self._connector.as_chief()

    def _connect_follower(self) -> v1.Session:
        chief, connector, directory = self.layout.chief, self._connector, self._directory
        step, identity = self.peers.wait(lambda: self.peers.status(chief).get("start"))
        if _identity(directory, step) != identity:
            raise CheckpointError(
                f"{directory} lacks the checkpoint of step {step} that {chief} starts from. "
                "Give every worker the same run_dir, on storage that they share."
            )

        def restore(session: v1.Session) -> None:
            with editing(session.graph):
                found = checkpoints.load(session, directory, step, connector.scaffold.saver)
            connector.runtime.load_state_dict(found.state())

        self.peers.say(joined=True)
        return connector.restored_by(restore)

    def _exchange(self, session: DrivenSession, reason: str) -> list[str]:
        own = np.frombuffer(reason.encode()[:_REASON_BYTES].ljust(_REASON_BYTES), np.uint8)
        (rows,) = session.stepper.runner.run(self._reasons, [own.astype(np.int32)])
        texts = (row.astype(np.uint8).tobytes().decode(errors="ignore").strip() for row in rows)
        return list(filter(None, texts))

    def _compare_weights(self, session: DrivenSession) -> None:
        (sizes,) = session.stepper.runner.run(self._sizes, [])
        alike = np.isclose(sizes, sizes[0], rtol=1e-4, equal_nan=True).all(axis=0)
        if names := [v.op.name for v, same in zip(self._weights, alike, strict=False) if not same]:
            session.hooks.runtime.state.mark_partial_update()
            raise UsageError(
                f"At step {session.step} the workers' values of {some(names)} differ. A hook "
                "must feed and assign the same on every worker, so it cannot go by the clock."
            )


def _identity(directory: str, step: int) -> str | None:
    try:
        return checkpoints.find_checkpoint(directory, step).identity()
    except CheckpointError:
        return None
