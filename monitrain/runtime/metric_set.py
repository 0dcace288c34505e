"""The two kinds of metric: batch means, and `(value, update_op)` pairs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain.compiler.runner import Runner
from monitrain.errors import UsageError
from monitrain.feeds import FeedChecker
from monitrain.graph import (
    Fetch,
    Signature,
    state_read,
    upstream,
    variable_ops,
    variable_parts,
    written_variables,
)


class MetricSet:
    """Metrics, of which each pair has totals that `reset` sets back to their initial values.

    Args:
        keep: State that is never reset, as the model itself uses it.

    Attributes:
        fetches: What to run on each batch, by name.
        streaming: The names of the pairs, whose values come from `read`.
    """

    def __init__(
        self, metrics: Mapping[str, Any], checker: FeedChecker, keep: Collection[tf.Operation]
    ) -> None:
        pairs = {name: pair for name, pair in metrics.items() if isinstance(pair, tuple | list)}
        self.fetches = {**metrics, **{name: update for name, (_, update) in pairs.items()}}
        self.streaming = list(pairs)
        for name in metrics.keys() - pairs.keys():
            _require_whole(name, checker.flatten(metrics[name]))
        values = tuple(checker.flatten(value)[0] for value, _ in pairs.values())
        updates = upstream(checker.flatten([update for _, update in pairs.values()]))
        read = state_read(upstream(values)).difference(keep)
        totals = [v for v in written_variables(updates) if not read.isdisjoint(variable_ops(v))]
        self._read = Signature((), values)
        self._reset = Signature((), tuple(p.initializer for v in totals for p in variable_parts(v)))

    def read(self, runner: Runner) -> dict[str, Any]:
        values = runner.run(self._read, []) if self.streaming else []
        return dict(zip(self.streaming, values, strict=True))

    def reset(self, runner: Runner) -> None:
        if self._reset.fetches:
            runner.run(self._reset, [])


def loggable(values: Mapping[str, Any], prefix: str, directory: str | None) -> dict[str, Any]:
    """Metrics under their logged names. Arrays go only to TensorBoard, which needs a directory."""
    return {f"{prefix}/{k}": v for k, v in values.items() if directory or np.size(v) == 1}


def _require_whole(name: str, fetches: Sequence[Fetch]) -> None:
    totals = fetches[0].graph.get_collection(v1.GraphKeys.METRIC_VARIABLES) if fetches else []
    running = {op for total in totals for op in variable_ops(total)}
    if running and not running.isdisjoint(upstream(fetches)):
        raise UsageError(
            f"The metric {name!r} is half of a tf.metrics pair, so it would never start from "
            "zero. Give both halves: (value, update_op)."
        )
