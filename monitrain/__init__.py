"""A trainer for graph-mode TensorFlow. Names load on first use, so importing this is free."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from monitrain import builtin, checkpoints, flags, hooks, sklearn, tf1
    from monitrain.cli import main
    from monitrain.compiler.kernels import use_fast_kernels
    from monitrain.config import Config, WarmStart
    from monitrain.diagnostics.runtime import runtime_info
    from monitrain.errors import (
        CheckpointError,
        DivergedError,
        FeedError,
        MonitrainError,
        RecoveryError,
        UsageError,
    )
    from monitrain.feeds import FeedConflictError, FeedValueError, MissingFeedError
    from monitrain.media import Audio, Image
    from monitrain.model import InOrder, Model, call_layer
    from monitrain.result import Result
    from monitrain.session import MonitoredTrainingSession, Session
    from monitrain.sweeps import sweep
    from monitrain.trainer import Trainer

__version__ = "0.2.0"

_HOMES = {
    "Audio": "media",
    "CheckpointError": "errors",
    "Config": "config",
    "DivergedError": "errors",
    "FeedConflictError": "feeds",
    "FeedError": "errors",
    "FeedValueError": "feeds",
    "Image": "media",
    "InOrder": "model",
    "MissingFeedError": "feeds",
    "Model": "model",
    "MonitoredTrainingSession": "session",
    "MonitrainError": "errors",
    "RecoveryError": "errors",
    "Result": "result",
    "Session": "session",
    "Trainer": "trainer",
    "UsageError": "errors",
    "WarmStart": "config",
    "call_layer": "model",
    "main": "cli",
    "runtime_info": "diagnostics.runtime",
    "sweep": "sweeps",
    "use_fast_kernels": "compiler.kernels",
}
_SUBPACKAGES = ("builtin", "checkpoints", "flags", "hooks", "sklearn", "tf1")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"monitrain.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"monitrain.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'monitrain' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_SUBPACKAGES])
