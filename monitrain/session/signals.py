"""Holds Ctrl-C, and the signals that schedulers send, back until the run can be saved."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
SAVING_SIGNALS = tuple(getattr(signal, name) for name in _NAMES if hasattr(signal, name))


class SignalGuard:
    """Catches the signals between `install` and `uninstall`, on the main thread only.

    Args:
        notify: A method to call inside the handler, once `pending` is set. Its object is not kept
            alive, and when that has gone the signals are passed on.
    """

    def __init__(self, notify: Callable[[], None]) -> None:
        self.pending: signal.Signals | None = None
        self.forced = False  # A second Ctrl-C came, so nothing more is to be waited for.
        self._notify: Callable[[], Any] = weakref.WeakMethod(notify)
        self._previous: dict[int, Any] = {}
        self._later: list[int] = []  # Other signals that came while one was pending.
        self._pid = os.getpid()

    def install(self) -> None:
        if on_main_thread():
            for number in SAVING_SIGNALS:
                if _can_catch(number):
                    self._previous[number] = signal.signal(number, self._handle)

    def uninstall(self) -> None:
        """Put the earlier handlers back, unless the user has set others since."""
        self._notify = lambda: None
        for number, handler in self._previous.items():
            if on_main_thread() and signal.getsignal(number) == self._handle:
                signal.signal(number, handler)

    def exception(self) -> BaseException:
        """The pending signal as hooks are told of it."""
        assert self.pending
        interrupted = self.pending == signal.SIGINT
        return KeyboardInterrupt() if interrupted else SystemExit(128 + self.pending)

    def deliver(self) -> bool:
        """Do what the pending signal would have done. True if the user's handler took it."""
        number, self.pending = self.pending, None
        assert number
        later, self._later = self._later, []
        for each in dict.fromkeys([number, *later]):
            self._pass_on(each, None)
        return not isinstance(getattr(self._previous[number], "__self__", None), SignalGuard)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        again, notify = self.pending is not None, self._notify()
        if notify is None or os.getpid() != self._pid or (again and number == signal.SIGINT):
            self.pending, self.forced = None, again
            self._pass_on(number, frame)
        elif again:
            self._later.append(number)
        else:
            self.pending, self.forced = signal.Signals(number), False
            notify()

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        handler = self._previous[number]
        if callable(handler):
            handler(number, frame)
            return
        for stream in (sys.stdout, sys.stderr):  # Dying by a signal flushes nothing.
            with contextlib.suppress(Exception):
                stream.flush()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        raise SystemExit(128 + number)  # Process 1, as in a container, survives the signal.


def _can_catch(number: signal.Signals) -> bool:
    """Not if it is ignored, as under `nohup`, or has a handler that could not be passed it."""
    handler = signal.getsignal(number)
    if handler == signal.SIG_DFL and number.name.startswith("SIGUSR"):
        # `getsignal` misses a handler set from C, such as `faulthandler.register`'s.
        real_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)
        return not real_handler(("PyOS_getsig", ctypes.pythonapi))(number)
    return handler not in (signal.SIG_IGN, None)


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
