"""Knows which other tasks are alive and what they say, and ends every wait for a lost one."""

import contextlib
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from monitrain.cluster.layout import TIMEOUT, Layout, Task
from monitrain.cluster.notes import STATUS, UNREACHABLE, VERDICT, Notes, knock, start_server
from monitrain.errors import RecoveryError

logger = logging.getLogger("monitrain")

POLL_SECS = 0.05  # While something is waited for.
_PULSE_SECS = 0.5  # Otherwise.
_SILENT_SECS = 2  # Before a silence is mentioned.
_GONE_SECS = 5  # Before a worker whose port has closed ends an all-reduce.
_STUCK_SECS = 15  # Before a process that cannot get out of TensorFlow is ended.
_START_AGAIN = "Start every worker again, and the job resumes from its last checkpoint."


class Peers:
    """The chief watches every task; the others watch the chief and the servers.

    Attributes:
        life: Tells this start of the task from any other.
        target: What this task's sessions connect to.
        failure: Why the job cannot go on, once that is so.
        verdict: What the chief has said of the job's end.
        interrupt: Called from another thread, to end a call that may wait for a lost task.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout, self.life = layout, secrets.token_hex(8)
        self.failure: RecoveryError | None = None
        self.verdict: dict[str, Any] = {}
        self.interrupt: Callable[[], None] | None = None
        me = layout.me
        needed = layout.tasks if layout.is_chief else (layout.chief,)
        if me in layout.trainers:
            needed += layout.servers
        self._statuses: dict[Task, dict[str, Any]] = {task: {} for task in needed if task != me}
        self._heard = dict.fromkeys(self._statuses, 0.0)
        self._lost: set[Task] = set()
        self._own: dict[str, Any] = {}
        self._closed, self._lock = threading.Event(), threading.Lock()
        self._hurry_until = 0.0
        self._threads = [threading.Thread(target=self._watch, args=[t]) for t in self._statuses]
        if me in layout.tasks:
            self.target = start_server(layout).target
            self._notes = Notes(me, self.target)
            self._notes.write(VERDICT, {})
            self.say(life=self.life)
            self._threads.append(threading.Thread(target=self._listen))
        for thread in self._threads:
            thread.start()

    def say(self, **status: Any) -> None:
        """Add to this task's status."""
        with self._lock:
            if self._own | status != self._own:
                self._own |= status
                self._notes.write(STATUS, self._own)

    def status(self, task: Task) -> Mapping[str, Any]:
        """What `task` said when it last answered."""
        return self._statuses[task]

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def check_ports(self) -> None:
        """Name a worker that has exited, even if the watch is still stuck in a call to it."""
        for task in reversed(self.layout.trainers):  # The chief also exits when another has.
            with contextlib.suppress(OSError):
                try:
                    knock(task)
                except ConnectionRefusedError:
                    self._lost.add(task)
                    raise RecoveryError(_exited(task)) from None

    def pause(self) -> None:
        """Let a moment pass in which the statuses are kept fresh."""
        self._hurry_until = time.monotonic() + _PULSE_SECS
        time.sleep(POLL_SECS)
        self.check()

    def wait(self, condition: Callable[[], Any]) -> Any:
        while not (value := condition()):
            self.pause()
        return value

    def answering(self, tasks: Iterable[Task]) -> Callable[[], bool]:
        """A condition that holds once each of `tasks` has answered a call made after now."""
        now, others = time.monotonic(), [task for task in tasks if task != self.layout.me]
        return lambda: all(self._heard[task] > now for task in others)

    def announce(self, **verdict: Any) -> None:
        """As the chief, give its verdict to every task that can be reached."""
        self.leave()
        for task in (task for task in self._statuses if task not in self._lost):
            with contextlib.closing(Notes(task)) as notes, contextlib.suppress(*UNREACHABLE):
                notes.write(VERDICT, verdict)

    def close(self) -> None:
        """Stop watching."""
        self._closed.set()
        while self._threads:
            self._threads.pop().join()

    def leave(self) -> None:
        """Have the server look absent until this process joins another job."""
        self.close()
        if self.layout.me in self.layout.tasks:
            self._notes.write(STATUS, {})
            self._notes.close()

    def _rest(self) -> bool:
        """Wait for the next round of calls. False when there is to be none."""
        began = time.monotonic()
        while not self._closed.wait(POLL_SECS):
            if (now := time.monotonic()) < self._hurry_until or now > began + _PULSE_SECS:
                return True
        return False

    def _listen(self) -> None:
        while self._rest() and not self.verdict:
            with self._lock, contextlib.suppress(*UNREACHABLE):
                self.verdict = self._notes.read(VERDICT)
        if "error" in self.verdict:
            self._fail(f"The job was ended by {self.layout.chief}. {self.verdict['error']}")

    def _watch(self, task: Task) -> None:
        began, missed = time.monotonic(), False
        with contextlib.closing(Notes(task)) as notes:
            while self._rest() and not (self.verdict or self.failure):
                asked, refused = time.monotonic(), False
                try:
                    status = notes.read(STATUS)
                except UNREACHABLE as error:
                    status, refused = {}, isinstance(error, ConnectionRefusedError)
                silence = time.monotonic() - max(began, self._heard[task])
                if problem := self._problem(task, status, silence, refused):
                    self._lost.update([] if status else [task])
                    self._fail(problem, task)
                elif status:
                    self._statuses[task], self._heard[task], missed = status, asked, False
                elif silence > _SILENT_SECS and not missed and not self.verdict:
                    missed = True
                    logger.warning("Waiting up to %g s for %s.", self.layout.patience, task)

    def _problem(self, task: Task, status: Any, silence: float, refused: bool) -> str | None:
        known, patience = self._statuses[task], self.layout.patience
        # A worker cannot come back into an all-reduce, so there is nothing to wait for.
        if "error" in status and status.get("follows") == self.life:
            return f"The task {task} failed. {status['error']}"
        if self._own.get("joined"):
            if status.get("life", known["life"]) != known["life"]:
                return f"The task {task} was restarted. {_START_AGAIN}"
            if refused and silence > min(_GONE_SECS, patience):
                return _exited(task)
        if status or silence <= patience:
            return None
        what = "has not answered for" if known else "did not come within"
        return f"The task {task} {what} {patience:g} s. Start it, or set {TIMEOUT} to wait longer."

    def _fail(self, problem: str, task: Task | None = None) -> None:
        self.failure = self.failure or RecoveryError(problem)
        layout = self.layout
        if layout.me not in layout.trainers:
            return
        if layout.is_chief and layout.servers and task not in layout.servers:
            return  # No call waits for an asynchronous worker, and the chief has yet to save.
        if not self._closed.wait(1) and self.interrupt:
            threading.Thread(target=self.interrupt, daemon=True).start()
            if not self._closed.wait(_STUCK_SECS):
                logger.error("%s TensorFlow is still waiting, so the process ends.", self.failure)
                os._exit(1)


def _exited(task: Task) -> str:
    return f"The task {task} has exited. {_START_AGAIN}"
