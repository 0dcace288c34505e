"""One stream of metrics, with any number of sinks."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from monitrain.result import History

Sink = Callable[[int, Mapping[str, float]], None]


class MetricLog:
    """Scalars by name and step. Names are like "train/loss" and "eval/accuracy"."""

    def __init__(self) -> None:
        self.history: History = {}
        self._sinks: dict[Sink, None] = {}

    def subscribe(self, sink: Sink) -> None:
        """Call `sink(step, values)` for everything written from now on."""
        self._sinks[sink] = None

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        """Record the scalars among `values`. A name has one value a step: the last written."""
        fresh = {}
        for name, value in values.items():
            if np.size(value) != 1:
                continue
            point = (int(step), float(np.asarray(value).item()))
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
