"""The Trainer: it owns the data and the loop, so it can resume exactly and run fast."""

from monitrain.result import Result
from monitrain.trainer.checking import Report
from monitrain.trainer.trainer import Trainer

__all__ = ["Report", "Result", "Trainer"]
