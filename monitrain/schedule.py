"""When something recurring is next due: every so many steps, seconds, or both."""

import math
import numbers
import time

from monitrain.errors import UsageError

NEVER = 2**62
"""As `every_steps`: no regular steps, where None would mean every run."""


class Schedule:
    """Steps fall on multiples of `every_steps`, so a resumed run keeps the same rhythm."""

    def __init__(self, every_steps: int | None = None, every_secs: float | None = None) -> None:
        if every_steps is not None and not (_is_number(every_steps, 1) and every_steps % 1 == 0):
            raise UsageError(f"every_steps={every_steps!r} must be a whole number, 1 or more.")
        if every_secs is not None and not _is_number(every_secs, 0):
            raise UsageError(f"every_secs={every_secs!r} must be a number, 0 or more.")
        self._every_steps = None if every_steps == NEVER else every_steps
        self._every_secs = every_secs
        self._also: float = math.inf
        self.restart(0)

    @property
    def every_step(self) -> bool:
        return self._every_steps == 1 or self._every_secs == 0

    def restart(self, step: int) -> None:
        """Count from `step` and from now."""
        steps, secs = self._every_steps, self._every_secs
        self._last_step = step
        self._deadline = None if secs is None else time.monotonic() + secs
        self.next_step: float = math.inf if steps is None else step - step % steps + steps
        self.also_at(self._also)

    def also_at(self, step: float) -> None:
        """Fall due at this one step too."""
        self._also = step
        if step > self._last_step:
            self.next_step = min(self.next_step, step)

    def due(self, step: int) -> bool:
        if step >= self.next_step:
            return True
        deadline = self._deadline
        return deadline is not None and step > self._last_step and time.monotonic() >= deadline


def _is_number(value: object, least: int) -> bool:
    return isinstance(value, numbers.Real) and float(value) >= least
