"""What metrics are called, and what their names say."""

from collections.abc import Mapping
from typing import Any

from monitrain.errors import UsageError

_RISING = ("acc", "auc", "precision", "recall", "f1", "iou", "reward", "score", "bleu", "r2")
_FALLING = ("loss", "err", "mse", "mae", "perplexity", "entropy", "nll", "cost")


def measures(loss: Any, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """All that is reported for a model: its loss, if it has one, and its metrics."""
    return dict(metrics) if loss is None else {"loss": loss, **metrics}


def direction(metric: str) -> str:
    """Whether the name says that a metric is best at its "max" or its "min"."""
    name = metric.rpartition("/")[2].lower()
    for mode, words in (("min", _FALLING), ("max", _RISING)):
        if any(word in name for word in words):
            return mode
    raise UsageError(f'Is a higher {metric!r} better or worse? Pass mode="max" or mode="min".')
