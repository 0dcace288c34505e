"""Makes the raw session again after a server has failed: with pauses, and not for ever."""

import logging
import time
from collections.abc import Callable

from tensorflow.compat import v1

from monitrain.errors import RecoveryError
from monitrain.runtime.state import RunState
from monitrain.runtime.stock import PREEMPTIONS

logger = logging.getLogger("monitrain")

_LOCAL_RETRIES = 5
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_PREAMBLE = (" ", "Graph execution error", "Detected at node", "Node: ", "From /job")


class NoCheckpoint(Exception):
    """A new session would have to start training from the beginning."""


class RetryingCreator(v1.train.SessionCreator):
    """Stock calls this until it succeeds, so this is where retries slow down and end.

    Args:
        connect: Makes a session whose variables are ready.
        max_wait_secs: How long a cluster may stay out of reach; None where there is no cluster.

    Attributes:
        failure: The error that made the last session unusable.
    """

    def __init__(
        self, connect: Callable[[], v1.Session], state: RunState, max_wait_secs: float | None
    ) -> None:
        self.failure: Exception | None = None
        self._connect, self._state, self._max_wait_secs = connect, state, max_wait_secs
        self._graph = v1.get_default_graph()
        self._calls = self._retries = 0
        self._furthest = -float("inf")  # The furthest step at which a session has failed.
        self._failing_since = 0.0

    def create_session(self) -> v1.Session:
        self._calls += 1
        if self._calls > 1:
            self._pause()
        try:
            with self._graph.as_default():
                return self._connect()
        except PREEMPTIONS as error:
            self.failure = error
            raise
        except NoCheckpoint:
            raise RecoveryError(
                f"The session failed at step {self._state.step} and there is no checkpoint to go "
                f"back to, so training would start again. Give it a checkpoint_dir. {self._cause()}"
            ) from self.failure

    def _pause(self) -> None:
        step, limit = self._state.step, self._max_wait_secs
        # Only getting further than before counts as recovered, or a rollback could loop for ever.
        if step > self._furthest:
            self._furthest, self._retries, self._failing_since = step, 0, time.monotonic()
        waited = time.monotonic() - self._failing_since
        if self._retries >= _LOCAL_RETRIES if limit is None else waited > limit:
            raise RecoveryError(
                f"Gave up after {self._retries} attempts in {waited:.0f} s to get past step "
                f"{self._furthest}. {self._cause()}"
            ) from self.failure
        if not self._retries:
            logger.warning("Reconnecting after a failure at step %d. %s", step, self._cause())
        time.sleep(min(_FIRST_PAUSE * 2 ** min(self._retries, 10), _LONGEST_PAUSE))
        self._retries += 1

    def _cause(self) -> str:
        lines = getattr(self.failure, "message", "").splitlines()
        message = next((line for line in lines if line and not line.startswith(_PREAMBLE)), "")
        return f"{type(self.failure).__name__}: {message}" if self.failure else ""
