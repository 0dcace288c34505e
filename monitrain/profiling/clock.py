"""Charges each moment of one thread's time to one activity."""

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

DATA, FEEDING, OPS, HOOKS = "data", "feeding", "ops", "hooks"
OTHER_RUNS, PYTHON, NOT_COUNTED = "other runs", "python", "not counted"

_MAX_SPANS = 20_000


class Span(NamedTuple):
    """Times are in microseconds since 1970, as in TensorFlow's own traces."""

    name: str
    start: float
    duration: float


class Clock:
    """Time outside every `doing` is charged to `PYTHON`.

    Attributes:
        seconds: By activity and its detail, such as the name of a hook.
        spans: The first activities, for a trace.
    """

    def __init__(self) -> None:
        self.seconds: dict[tuple[str, str], float] = collections.defaultdict(float)
        self._kept: dict[tuple[str, str], float] = self.seconds.copy()
        self.spans: list[Span] = []
        self._current, self._since = (PYTHON, ""), time.perf_counter()
        self._offset = time.time() - self._since

    @property
    def is_idle(self) -> bool:
        return self._current[0] == PYTHON

    def keep(self) -> None:
        """Put the time charged so far beyond the reach of `discard`."""
        self._kept = self.seconds.copy()

    def discard(self) -> None:
        """Forget the time since the last `keep`."""
        self.seconds, self._since = self._kept.copy(), time.perf_counter()

    @contextlib.contextmanager
    def doing(self, activity: str, detail: str = "") -> Iterator[None]:
        outer = self._current
        start = self._switch_to((activity, detail))
        try:
            yield
        finally:
            end = self._switch_to(outer)
            if len(self.spans) < _MAX_SPANS:
                name = detail or activity
                self.spans.append(Span(name, (start + self._offset) * 1e6, (end - start) * 1e6))

    def _switch_to(self, activity: tuple[str, str]) -> float:
        now = time.perf_counter()
        self.seconds[self._current] += now - self._since
        self._current, self._since = activity, now
        return now
