"""`run.json` and `result.json`: what a run was made with, and how it ended."""

import dataclasses
import json
import logging
import os
import platform
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

import monitrain
from monitrain import checkpoints
from monitrain.config import Config
from monitrain.errors import UsageError
from monitrain.hooks import Hook
from monitrain.result import Result
from monitrain.schedule import NEVER
from monitrain.trainer.program import Program

logger = logging.getLogger("monitrain")

RESULT = "result.json"
_OPAQUE = "$object"  # Marks a parameter that JSON cannot hold, of which only the name is kept.
_SHAPES_RESULTS = ("batch_size", "shuffle", "freeze")


def write_result(directory: str | os.PathLike[str], result: Result) -> None:
    summary = {"step": result.step, "stop_reason": result.stop_reason, "metrics": result.metrics}
    checkpoints.write_json(os.path.join(directory, RESULT), summary)


def read(config: Config) -> dict[str, Any]:
    return (config.run_dir and checkpoints.read_record(config.run_dir)) or {}


def recorded_facts(record: Mapping[str, Any]) -> dict[str, Any]:
    """The recorded parameters, for building the model again without its training data."""
    params = record.get("params", {})
    facts = {k: _tuples(v) for k, v in params.items() if _OPAQUE not in json.dumps(v)}
    if specs := record.get("inputs"):
        facts["specs"] = {k: tf.TensorSpec(s["shape"], s["dtype"]) for k, s in specs.items()}
    return facts


def require_unrecorded(record: Mapping[str, Any], params: Mapping[str, Any]) -> None:
    """Refuse to use weights with another function or object than they were trained with."""
    for name, value in record.get("params", {}).items():
        if _OPAQUE in json.dumps(value) and name in params and _plain(params[name]) != value:
            was = value.get(_OPAQUE, value) if isinstance(value, dict) else value
            raise UsageError(
                f"The parameter {name} was {was!r} in training, which a run directory cannot hold. "
                f'Pass it again, as params={{"{name}": ...}}.'
            )


class RecordHook(Hook):
    """Writes the record once the directory is ours, and says what differs from the last start."""

    every_steps = NEVER

    def __init__(self, program: Program, config: Config, specs: Mapping[Any, Any]) -> None:
        self._config = config
        self._record = {
            "config": _plain({**dataclasses.asdict(config), "run_dir": None, "seed": program.seed}),
            "params": _plain(program.params),
            "seed": program.seed,
            "inputs": {
                name: {"dtype": spec.dtype.name, "shape": spec.shape.as_list()}
                for name, spec in specs.items()
                if isinstance(spec, tf.TensorSpec) and spec.shape.rank is not None
            },
            "versions": {
                "monitrain": monitrain.__version__,
                "tensorflow": tf.__version__,
                "numpy": np.__version__,
                "python": platform.python_version(),
            },
        }
        del self._record["config"]["run_dir"]  # A run directory can be moved.

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        directory = str(self._config.run_dir)
        if self.run.step and (earlier := read(self._config)):
            old, new = _settings(earlier), _settings(self._record)
            names = [name for name in {**old, **new} if old.get(name) != new.get(name)]
            if changes := [f"{name}: {old.get(name)!r} -> {new.get(name)!r}" for name in names]:
                logger.warning("Resuming with changed settings. %s.", "; ".join(changes))
            # Until a step is taken, the weights are still those of the earlier settings.
            self.also_run_at(self.run.step + 1)
        else:
            checkpoints.write_record(directory, self._record)
        if tf.io.gfile.exists(result := os.path.join(directory, RESULT)):
            tf.io.gfile.remove(result)  # It would say that this start has finished.

    def after_run(self, run_context: Any, run_values: Any) -> None:
        checkpoints.write_record(str(self._config.run_dir), self._record)


def _settings(record: Mapping[str, Any]) -> dict[str, Any]:
    config = {name: record.get("config", {}).get(name) for name in _SHAPES_RESULTS}
    return {**config, "seed": record.get("seed"), **record.get("params", {})}


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not np.isfinite(value):
        return {_OPAQUE: repr(value)}
    if value is None or type(value) in (str, int, float, bool):
        return value
    name = getattr(value, "__qualname__", None) or getattr(value, "name", None)
    return {_OPAQUE: name if isinstance(name, str) else type(value).__qualname__}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
