"""Workers that each hold all the variables, and take every step together."""

import hashlib
import signal
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain import checkpoints
from monitrain._tf.graph import editing
from monitrain.checkpoints.contents import some
from monitrain.cluster.collectives import Collectives
from monitrain.cluster.peers import Peers
from monitrain.config import Config
from monitrain.errors import CheckpointError, RecoveryError, UsageError
from monitrain.graph import Signature
from monitrain.hooks import CheckpointSaverHook
from monitrain.model.building import Built
from monitrain.trainer.program import Program
from monitrain.trainer.role import Job
from monitrain.trainer.roles.averaging import join_steps
from monitrain.trainer.roles.worker import Worker, WorkerCreator, WorkerSession, summary

_REASON_BYTES = 80
_COMPARE_EVERY_STEPS = 100
_LINGER_SECS = 1.5  # For the others to take in this worker's last word before its server goes.
_BLAME_SECS = 8  # For the watch to find out whose fault a broken exchange is.


class Synchronous(Worker):
    def program(self, build: Callable[[], Built], seed: int, fed: bool, config: Config) -> Program:
        program, gradients = self._spread(build, seed, fed, config)
        self._across = Collectives(*self.shard)
        join_steps(program, gradients, self._across)
        return program

    def train(self, job: Job, session_config: v1.ConfigProto) -> None:
        job = job._replace(hooks=self.own(job.hooks))
        creator = _Creator(job, self.peers, session_config)
        with _Session(job, creator, self._across) as session:
            session.train()

    def report(self, error: Exception) -> None:
        super().report(error)
        if not self.is_chief and not self.peers.failure:
            self.peers.interrupt = None
            self.peers.say(error=summary(error))
            time.sleep(_LINGER_SECS)


class _Creator(WorkerCreator):
    """The chief restores or initialises, and the others start from the checkpoint that it names."""

    def __init__(self, job: Job, peers: Peers, config: v1.ConfigProto) -> None:
        super().__init__(job, peers, config, ())
        self.config.experimental.collective_group_leader = peers.layout.chief.device
        self.config.isolate_session_state = True  # From what an earlier job left on the server.
        self._directory = job.directory

    def _chief(self) -> v1.Session:
        peers, others = self.peers, self.peers.layout.trainers[1:]
        if peers.layout.is_chief:
            peers.wait(lambda: all(peers.status(t).get("follows") == peers.life for t in others))
        peers.say(joined=True)
        return super()._chief()

    def _worker(self) -> v1.Session:
        chief = self.peers.layout.chief
        step, digest = self.peers.wait(lambda: self.peers.status(chief).get("start"))
        if _digest(self._directory, step) != digest:
            raise CheckpointError(
                f"{self._directory} lacks the checkpoint of step {step} that {chief} starts from. "
                "Give every worker the same run_dir, on storage that they share."
            )

        def restore(session: v1.Session) -> None:
            with editing(self._graph):
                found = checkpoints.load(session, self._directory, step, self._scaffold.saver)
            self._run.load_state_dict(found.state())

        self._restore = lambda graph: restore
        return self._chief()


class _Session(WorkerSession):
    """Before each step the workers exchange their reasons to stop, so all stop at the same one."""

    def __init__(self, job: Job, creator: _Creator, across: Collectives) -> None:
        self._directory = job.directory
        self._weights = v1.trainable_variables()
        with tf.name_scope("all_reduce"):
            reason = v1.placeholder(tf.int32, [_REASON_BYTES])
            self._vote = Signature((reason,), (across.stack(reason),))
            sizes = [tf.reduce_sum(tf.abs(tf.cast(v, tf.float64))) for v in self._weights]
            self._sizes = Signature((), (across.stack(tf.stack([*sizes, 0])),))
        super().__init__(job, creator)

    def train(self) -> None:
        if not self._run.find(CheckpointSaverHook):
            self._signals.install()
        self._busy.append(None)  # A signal waits for the vote.
        try:
            while self._guarded(self._step_together):
                pass
        finally:
            self._busy.pop()
        self._peers.interrupt = None  # From here on, nothing waits for another worker.
        self._peers.say(joined=False)
        if number := signal.Signals.__members__.get(str(self._run.stop_reason)):
            self._busy.append(None)
            if not self._signals.pending:
                signal.raise_signal(number)
            time.sleep(_LINGER_SECS)
            self._busy.pop()
        super().train()

    def _start(self, session: v1.Session, coord: Any) -> None:
        super()._start(session, coord)
        if self._layout.is_chief:
            for saver in self._run.find(CheckpointSaverHook):
                saver.open(self._graph).wait()
            self._peers.say(start=(self._run.step, _digest(self._directory, self._run.step)))

    def _step_together(self) -> bool:
        run = self._run
        feeds = None if self.should_stop() else self._supply.next_feeds()
        pending = self._signals.pending
        reasons = self._exchange(pending.name if pending else run.stop_reason or "")
        if reasons or run.step % _COMPARE_EVERY_STEPS == 0:
            self._compare_weights()
        if reasons:
            run.stop_reason = min(reasons, key=lambda text: text not in signal.Signals.__members__)
        elif feeds:
            self._run_step(feeds)
        return not reasons

    def _exchange(self, reason: str) -> list[str]:
        own = np.frombuffer(reason.encode()[:_REASON_BYTES].ljust(_REASON_BYTES), np.uint8)
        (rows,) = self._executor.runner.run(self._vote, [own.astype(np.int32)])
        texts = (row.astype(np.uint8).tobytes().decode(errors="ignore").strip() for row in rows)
        return list(filter(None, texts))

    def _compare_weights(self) -> None:
        (sizes,) = self._executor.runner.run(self._sizes, [])
        alike = np.isclose(sizes, sizes[0], rtol=1e-4, equal_nan=True).all(axis=0)
        if names := [v.op.name for v, same in zip(self._weights, alike, strict=False) if not same]:
            self._run.torn = True
            raise UsageError(
                f"At step {self._run.step} the workers' values of {some(names)} differ. A hook "
                "must feed and assign the same on every worker, so it cannot go by the clock."
            )

    def _guarded(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            return super()._guarded(action, *args)
        except tf.errors.OpError as error:
            if "collective" not in error.message.lower():
                raise
            self._recover(error)

    def _recover(self, error: Exception) -> None:
        """An all-reduce that has broken off cannot be taken up again."""
        self._run.torn, deadline = True, time.monotonic() + _BLAME_SECS
        self._peers.wait(lambda: time.monotonic() > deadline)
        raise RecoveryError(
            f"The workers lost touch at step {self._run.step}. Start every worker again."
        ) from error


def _digest(directory: str, step: int) -> str | None:
    """Tells checkpoints apart: an index holds a checksum of each tensor."""
    try:
        prefix = checkpoints.find_checkpoint(directory, step).prefix
    except CheckpointError:
        return None
    with tf.io.gfile.GFile(f"{prefix}.index", "rb") as file:
        return hashlib.sha256(file.read()).hexdigest()
