"""`--keep_best` and `--patience`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from absl import flags

from monitrain.config import Config
from monitrain.errors import UsageError
from monitrain.measures import direction

_STEPS_WITHOUT_EPOCHS = 1000


def metric_and_mode(flag: str, text: str) -> tuple[str, str]:
    """Read `NAME`, `NAME:min` or `NAME:max`. With no name, the mode is that of the loss."""
    metric, _, mode = text.partition(":")
    try:
        return metric, mode or direction(metric or "loss")
    except UsageError:
        raise UsageError(
            f"Is a higher {metric!r} better or worse? Write --{flag}={metric}:max or :min."
        ) from None


@dataclasses.dataclass(frozen=True)
class BestOptions:
    keep_best: str | None = None
    patience: int | None = None

    def hooks(self) -> list[Any]:
        """New hooks. TensorFlow must be loaded."""
        from monitrain.hooks import EarlyStoppingHook, KeepBestHook

        metric, mode = metric_and_mode("keep_best", self.keep_best or "loss")
        hooks: list[Any] = [KeepBestHook(metric, mode=mode)] if self.keep_best else []
        if self.patience:
            hooks.append(EarlyStoppingHook(metric, mode=mode, patience=self.patience))
        return hooks

    def with_evaluations(self, config: Config, train: Any) -> Config:
        """`config` with evaluations to watch: one an epoch, unless it has its own interval."""
        if config.eval_every_steps or not (self.keep_best or self.patience):
            return config
        columns = train.values() if isinstance(train, Mapping) else ()
        size = max((len(column) for column in columns if hasattr(column, "__len__")), default=0)
        steps = math.ceil(size / config.batch_size) or _STEPS_WITHOUT_EPOCHS
        return dataclasses.replace(config, eval_every_steps=steps)


def define_best_flags(flag_values: flags.FlagValues) -> list[str]:
    """Define the flags whose names the user's code has left free, and return those names."""
    free = [
        field.name for field in dataclasses.fields(BestOptions) if field.name not in flag_values
    ]
    if "keep_best" in free:
        text = "Keep the checkpoint where this metric is best. Add :min or :max to an unusual name."
        flags.DEFINE_string("keep_best", None, text, flag_values)
    if "patience" in free:
        text = "Stop after this many evaluations with no gain in the --keep_best metric, or loss."
        flags.DEFINE_integer("patience", None, text, lower_bound=0, flag_values=flag_values)
    return free
