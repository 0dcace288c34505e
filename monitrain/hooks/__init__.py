"""Hooks. Each is a real `SessionRunHook` that also works in a stock session."""

from monitrain.hooks.base import Hook
from monitrain.hooks.best import EarlyStoppingHook, KeepBestHook
from monitrain.hooks.evaluation import AccuracyHook, EvalHook
from monitrain.hooks.feed import FeedHook
from monitrain.hooks.learning_rate import LearningRateHook, ReduceOnPlateauHook
from monitrain.hooks.pruning import OptunaPruningHook
from monitrain.hooks.saver import CheckpointSaverHook
from monitrain.hooks.stop import StopAtStepHook
from monitrain.hooks.validator import FeedValidatorHook

__all__ = [
    "AccuracyHook",
    "CheckpointSaverHook",
    "EarlyStoppingHook",
    "EvalHook",
    "FeedHook",
    "FeedValidatorHook",
    "Hook",
    "KeepBestHook",
    "LearningRateHook",
    "OptunaPruningHook",
    "ReduceOnPlateauHook",
    "StopAtStepHook",
]
