"""Makes the raw session, at the start and after each failure of a server."""

import functools
import logging
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain import checkpoints
from monitrain._tf.graph import editing
from monitrain.cluster.live import LiveState
from monitrain.errors import RecoveryError
from monitrain.hooks.saver import CheckpointSaverHook, main_saver
from monitrain.runtime.stock import PREEMPTIONS
from monitrain.runtime.view import RunView

logger = logging.getLogger("monitrain")

_LOCAL_RETRIES = 5
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_POLL_SECS = 0.25
_PREAMBLE = (" ", "Graph execution error", "Detected at node", "Node: ", "From /job")


class Creator(v1.train.SessionCreator):
    """Stock calls this until it succeeds, so this is where retries slow down and end.

    Args:
        restore: Given the finalized graph, returns a function that loads a checkpoint into a
            session, or None if there is no checkpoint.
        max_wait_secs: How long a cluster may stay out of reach.

    Attributes:
        failure: The error that made the last session unusable.
        kept: Whether the chief found the variables alive on a cluster, and so restored nothing.
    """

    def __init__(
        self,
        run: RunView,
        scaffold: v1.train.Scaffold,
        restore: Callable[[tf.Graph], Callable[[v1.Session], Any] | None],
        *,
        master: str = "",
        is_chief: bool = True,
        config: v1.ConfigProto | None = None,
        max_wait_secs: float = 7200,
    ) -> None:
        self.failure: Exception | None = None
        self.kept = False
        self._run, self._scaffold, self._restore = run, scaffold, restore
        self._master, self._is_chief, self.config = master, is_chief, config
        self._max_wait_secs = max_wait_secs
        self._graph = v1.get_default_graph()
        self._calls = self._retries = 0
        self._furthest = -1  # The furthest step at which a session has failed.
        self._failing_since = 0.0

    def create_session(self) -> v1.Session:
        self._calls += 1
        if self._calls > 1:
            self._pause()
        with self._graph.as_default():
            self._scaffold.finalize()
            try:
                return self._chief() if self._is_chief else self._worker()
            except PREEMPTIONS as error:
                self.failure = error
                raise

    def _pause(self) -> None:
        # Only getting further than before counts as recovered, or a rollback could loop for ever.
        if self._run.step > self._furthest:
            self._furthest, self._retries = self._run.step, 0
            self._failing_since = time.monotonic()
        waited = time.monotonic() - self._failing_since
        if waited > self._max_wait_secs if self._master else self._retries >= _LOCAL_RETRIES:
            raise RecoveryError(
                f"Gave up after {self._retries} attempts in {waited:.0f} s to get past step "
                f"{self._furthest}. {self._cause()}"
            ) from self.failure
        if not self._retries:
            logger.warning(
                "Reconnecting after a failure at step %d. %s", self._run.step, self._cause()
            )
        time.sleep(min(_FIRST_PAUSE * 2 ** min(self._retries, 10), _LONGEST_PAUSE))
        self._retries += 1

    def _cause(self) -> str:
        lines = getattr(self.failure, "message", "").splitlines()
        message = next((line for line in lines if line and not line.startswith(_PREAMBLE)), "")
        return f"{type(self.failure).__name__}: {message}" if self.failure else ""

    def _manager(self) -> v1.train.SessionManager:
        scaffold = self._scaffold
        return v1.train.SessionManager(
            local_init_op=scaffold.local_init_op,
            local_init_feed_dict=scaffold.local_init_feed_dict,
            ready_op=scaffold.ready_op,
            ready_for_local_init_op=scaffold.ready_for_local_init_op,
            graph=self._graph,
            recovery_wait_secs=_POLL_SECS,
        )

    def _worker(self) -> v1.Session:
        return self._manager().wait_for_session(self._master, self.config, self._max_wait_secs)

    def _chief(self) -> v1.Session:
        restore = self._restore(self._graph)
        if restore is None and self._run.step:
            raise RecoveryError(
                f"The session failed at step {self._run.step} and there is no checkpoint to go "
                f"back to, so training would start again. Give it a checkpoint_dir. {self._cause()}"
            ) from self.failure
        if self._master and self._run.find(CheckpointSaverHook):
            self.kept, restore = False, restore and functools.partial(self._keep_or, restore)
            self._run.defer(self._claim)
        return self._manager().prepare_session(
            self._master,
            saver=restore and _Restorer(restore),
            checkpoint_filename_with_path=restore and "chosen by the restorer",
            config=self.config,
            init_op=self._scaffold.init_op,
            init_feed_dict=self._scaffold.init_feed_dict,
            init_fn=self._scaffold.init_fn,
        )

    @functools.cached_property
    def _live(self) -> LiveState:
        with editing(self._graph):
            return LiveState()

    def _keep_or(self, restore: Callable[[v1.Session], Any], session: v1.Session) -> None:
        """Workers go on while a chief restarts, and restoring would undo their steps."""
        checkpointer = main_saver(self._run).open(self._graph)
        alive = self._live.owner(session) == checkpointer.directory
        saved = checkpoints.list_checkpoints(checkpointer.directory)
        self.kept = alive and bool(saved) and not checkpointer.diverged(session)
        if not self.kept:
            restore(session)
        elif self._run.session is None:
            self._run.load_state_dict(saved[-1].state())
            logger.warning("The servers still hold this run's variables, so it goes on from them.")

    def _claim(self) -> None:
        checkpointer = main_saver(self._run).open(self._graph)
        self._live.claim(self._run.session, checkpointer.directory)


class _Restorer:
    """As much of a Saver as `SessionManager` uses."""

    def __init__(self, restore: Callable[[v1.Session], Any]) -> None:
        self._restore = restore

    def restore(self, session: v1.Session, path: str) -> None:
        self._restore(session)
