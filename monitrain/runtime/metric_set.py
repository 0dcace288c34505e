"""The two kinds of metric: batch means, and `(value, update_op)` pairs."""

from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain.compiler.runner import Runner
from monitrain.errors import UsageError
from monitrain.feeds import FeedChecker
from monitrain.graph import Signature, changes_state, upstream, writers


def changed_by(ops: Collection[tf.Operation]) -> list[tf.Variable]:
    """The default graph's variables that `ops` write to."""
    if not any(map(changes_state, ops)):
        return []
    variables = (*v1.global_variables(), *v1.local_variables())
    return [v for v in variables if any(op in ops for op in writers(v))]


class MetricSet:
    """Metrics of the default graph.

    Attributes:
        fetches: What to run on each batch, by name.
        streaming: The names of the pairs, whose values come from `read`.
    """

    def __init__(self, metrics: Mapping[str, Any], checker: FeedChecker) -> None:
        pairs = {name: pair for name, pair in metrics.items() if isinstance(pair, tuple | list)}
        self.fetches = {**metrics, **{name: update for name, (_, update) in pairs.items()}}
        self.streaming = list(pairs)
        if running := {total.op for total in v1.get_collection(v1.GraphKeys.METRIC_VARIABLES)}:
            for name in metrics.keys() - pairs.keys():
                if not running.isdisjoint(upstream(checker.flatten(metrics[name]))):
                    raise UsageError(
                        f"The metric {name!r} is half of a tf.metrics pair, so it would never "
                        "start from zero. Give both halves: (value, update_op)."
                    )
        values = tuple(checker.flatten(value)[0] for value, _ in pairs.values())
        updates = upstream(checker.flatten([update for _, update in pairs.values()]))
        read = upstream(values)
        totals = [variable for variable in changed_by(updates) if variable.op in read]
        self._read = Signature((), values)
        self._reset = Signature((), tuple(variable.initializer for variable in totals))

    def read(self, runner: Runner) -> dict[str, Any]:
        values = runner.run(self._read, []) if self.streaming else []
        return dict(zip(self.streaming, values, strict=True))

    def reset(self, runner: Runner) -> None:
        if self._reset.fetches:
            runner.run(self._reset, [])
