"""Answers a signal between steps, when variables, hooks and data agree with one another."""

import logging
from collections.abc import Callable

from monitrain.runtime.driver import HookDriver
from monitrain.session.signals import SignalGuard, on_main_thread

logger = logging.getLogger("monitrain")


class Interrupts:
    """A signal that comes inside `with interrupts:` waits until no thread is inside.

    Attributes:
        signals: Catches them, once it is installed.
        is_idle: Whether the one thread inside is only waiting, so that a signal need not.
        handled: The name of a signal that the user's own handler has taken, and survived.
        reported: What a signal raised after the hooks had been told of it.
    """

    def __init__(self, hooks: HookDriver) -> None:
        self.signals = signals = SignalGuard(self.answer)
        self.is_idle: Callable[[], bool] = lambda: False
        self.handled: str | None = None
        self.reported: BaseException | None = None
        self._hooks: HookDriver | None = hooks
        self._inside: list[None] = []  # One entry for each thread. Appending is atomic.
        hooks.runtime.signalled = lambda: signals.pending

    def __enter__(self) -> None:
        self._inside.append(None)

    def __exit__(self, *exception: object) -> None:
        self._inside.pop()
        if self.signals.pending:
            self.answer()

    def close(self) -> None:
        """The hooks have ended, so from now on a signal has nothing to save."""
        self._hooks = None
        self.signals.uninstall()

    def answer(self) -> None:
        """Save, then let the pending signal act, if this is a safe moment."""
        signals, inside = self.signals, len(self._inside)
        if not (signals.pending and on_main_thread() and inside <= self.is_idle()):
            return
        name = signals.pending.name
        self._inside.append(None)
        try:
            if self._hooks:
                self._hooks.on_exception(signals.exception())
                logger.warning("%s: stopped at step %d.", name, self._hooks.runtime.state.step)
        finally:
            self._inside.pop()
        try:
            if signals.deliver():
                self.handled = name
        except BaseException as error:
            self.reported = error
            raise
