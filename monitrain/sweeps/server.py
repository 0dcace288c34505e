"""The process that has imported TensorFlow, runs nothing, and forks one process for each trial.

It is not `multiprocessing`'s fork server, which runs the user's script again in every child and
is shared by the whole program.
"""

import collections
import contextlib
import gc
import os
import signal
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, NoReturn

_POLL_SECS = 0.005
_SECS_TO_SAVE = 30.0


def serve(channel: int, spool: int, parent: int) -> NoReturn:
    """Run the tasks that arrive on `channel` and answer with exit codes, while the parent lives."""
    connection = Connection(channel)
    lifeline = os.pipe()  # Never written to: a trial sees it close when this process dies.
    running: dict[int, int] = {}
    stopping: list[int] = []
    for each in stop_signals():
        signal.signal(each, lambda number, _: stopping.append(number))
    with contextlib.suppress(EOFError, ConnectionError):
        shared, tasks, jobs = connection.recv()
        shared.prepare(spool)
        gc.freeze()  # A child's collector would otherwise copy every page of TensorFlow's objects.
        gc.enable()
        waiting = collections.deque(enumerate(tasks))
        while (waiting or running) and not stopping and os.getppid() == parent:
            if waiting and len(running) < jobs:
                index, task = waiting.popleft()
                if (pid := os.fork()) == 0:
                    connection.close()
                    _run_trial(shared, task, spool, lifeline)
                running[pid] = index
            elif connection.poll(_POLL_SECS):  # The parent sends nothing more, so it has hung up.
                break
            for ended in _reap(running):
                connection.send(ended)
    for pid in running:
        os.kill(pid, signal.SIGTERM)
    deadline = time.monotonic() + _SECS_TO_SAVE
    while running:
        time.sleep(_POLL_SECS)
        for pid in running if time.monotonic() > deadline else ():
            os.kill(pid, signal.SIGKILL)
        _reap(running)
    os._exit(0)


def stop_signals() -> list[int]:
    """A scheduler sends these to every process. Dying of one would kill trials as they save."""
    others = (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    return [signal.SIGTERM, *(each for each in others if signal.getsignal(each) != signal.SIG_IGN)]


def _reap(running: dict[int, int]) -> list[tuple[int, int]]:
    ended = []
    for pid in list(running):
        found, status = os.waitpid(pid, os.WNOHANG)
        if found:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)  # Whatever the trial started.
            ended.append((running.pop(pid), os.waitstatus_to_exitcode(status)))
    return ended


def _run_trial(shared: Any, task: Any, spool: int, lifeline: tuple[int, int]) -> NoReturn:
    def die_with_server() -> None:
        os.read(lifeline[0], 1)
        os.killpg(0, signal.SIGKILL)

    try:
        os.setpgid(0, 0)
        for each in stop_signals():
            signal.signal(each, signal.SIG_DFL)
        os.close(lifeline[1])
        threading.Thread(target=die_with_server, daemon=True).start()
        shared.run(task, spool)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
