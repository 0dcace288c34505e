"""What a sweep returns."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

from monitrain.errors import MonitrainError
from monitrain.result import Result


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a sweep.

    Attributes:
        params: Its settings from the grid.
        result: What `Trainer.train` returned, or None if it failed.
        error: Why it failed, or None.
        run_dir: Its run directory, if the sweep has one.
        reused: Whether an earlier sweep had finished it.
    """

    params: dict[str, Any]
    result: Result | None
    error: str | None = None
    run_dir: str | None = None
    reused: bool = False

    def score(self, metric: str) -> float:
        """The final value of a metric such as "loss" or "train/loss"; NaN if there is none."""
        if self.result is None or (name := result_name(self.result, metric)) is None:
            return math.nan
        metrics = self.result.metrics
        return metrics[name] if name in metrics else self.result.history[name][-1][1]


def result_name(result: Result, metric: str) -> str | None:
    """What `result` calls a metric. With several evaluation sets, a bare name is the first's."""
    if metric in result.metrics or result.history.get(metric):
        return metric
    return next((name for name in result.metrics if name.endswith(f"/{metric}")), None)


class Sweep(Sequence[Trial]):
    """The trials, in the order of the grid.

    Attributes:
        ranked: The trials from best to worst by `metric`, with the failed ones last.
        failed: The trials that have an `error`.
        seed: The seed of every trial that does not set its own.
    """

    def __init__(self, trials: Iterable[Trial], metric: str, mode: str, seed: int | None) -> None:
        self._trials = list(trials)
        self.metric, self.mode, self.seed = metric, mode, seed
        self.ranked = sorted(self._trials, key=self._rank)
        self.failed = [trial for trial in self._trials if trial.error]

    @property
    def best(self) -> Trial:
        first = self.ranked[0]
        if math.isnan(first.score(self.metric)):
            cause = f" The first to fail said: {self.failed[0].error}" if self.failed else ""
            raise MonitrainError(f"No trial finished with a value for {self.metric!r}.{cause}")
        return first

    @property
    def settings(self) -> list[str]:
        """The names that the grid sets."""
        return list(dict.fromkeys(name for trial in self for name in trial.params))

    @property
    def metrics(self) -> list[str]:
        """The names of the final metrics, starting with the one that ranks the trials."""
        names = (name for trial in self if trial.result for name in trial.result.metrics)
        return list(dict.fromkeys([self.metric, *names]))

    def _rank(self, trial: Trial) -> tuple[bool, bool, float]:
        score = trial.score(self.metric) * (-1 if self.mode == "max" else 1)
        return trial.result is None, math.isnan(score), 0 if math.isnan(score) else score

    def __getitem__(self, index: Any) -> Any:
        return self._trials[index]

    def __len__(self) -> int:
        return len(self._trials)

    def __repr__(self) -> str:
        return f"<Sweep of {len(self)} trials by {self.metric}, {len(self.failed)} failed>"
