"""One stream of metrics, with any number of sinks."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from monitrain.media import Media, as_loggable
from monitrain.result import History

logger = logging.getLogger("monitrain")

Sink = Callable[[int, Mapping[str, float]], None]


class MetricLog:
    """Scalars by name and step. Names are like "train/loss" and "eval/accuracy".

    Attributes:
        media_sink: Gets the step, name and value of all that is not a scalar.
    """

    def __init__(self) -> None:
        self.history: History = {}
        self.media_sink: Callable[[int, str, Media], None] = self._report_unwritten
        self._sinks: dict[Sink, None] = {}
        self._unwritten: set[str] = set()

    def subscribe(self, sink: Sink) -> None:
        """Call `sink(step, values)` for everything written from now on."""
        self._sinks[sink] = None

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        """A scalar has one value a step: the last written."""
        fresh = {}
        for name, value in {k: as_loggable(k, v) for k, v in values.items()}.items():
            if not isinstance(value, float):
                self.media_sink(step, name, value)
                continue
            point = (int(step), value)
            points = self.history.setdefault(name, [])
            if points and points[-1][0] == step and points.pop() == point:
                points.append(point)
                continue
            points.append(point)
            fresh[name] = point[1]
        if fresh:
            for sink in list(self._sinks):
                sink(step, fresh)

    def latest(self, prefix: str = "") -> dict[str, float]:
        """The last value of each metric whose name starts with `prefix`, which is left off."""
        return {
            name.removeprefix(prefix): points[-1][1]
            for name, points in self.history.items()
            if name.startswith(prefix)
        }

    def load(self, history: Mapping[str, Any]) -> None:
        self.history = {name: [(s, v) for s, v in points] for name, points in history.items()}

    def _report_unwritten(self, step: int, name: str, value: Media) -> None:
        if name not in self._unwritten:
            self._unwritten.add(name)
            logger.warning(
                "%r is not a single number, so only TensorBoard can keep it, and this run writes "
                "no events. Give it a run_dir or a checkpoint_dir.",
                name,
            )
