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
from monitrain import checkpoints, files, records
from monitrain.config import Config
from monitrain.errors import CheckpointError, UsageError
from monitrain.hooks.base import BuiltinHook
from monitrain.hooks.saver import main_saver
from monitrain.result import Result
from monitrain.schedule import NEVER
from monitrain.trainer.program import Program

logger = logging.getLogger("monitrain")

RESULT = "result.json"
_RESULT_KEYS = ("step", "stop_reason", "metrics")
_OPAQUE = "$object"  # Marks a parameter that JSON cannot hold, of which only the name is kept.
_INHERITED = "older_checkpoints"  # In `run.json`: the record for checkpoints that hold none.
_SAVED = "has_saved"  # In `run.json`: a step was taken, and a checkpoint was on disk by then.
_OPTIONS_THAT_CHANGE_RESULTS = ("batch_size", "shuffle", "freeze")


def write_result(directory: files.Path, result: Result) -> None:
    path = os.path.join(directory, RESULT)
    try:
        records.require_own(path, *_RESULT_KEYS)
    except CheckpointError as error:  # It appeared during training, which has now succeeded.
        logger.warning("The result was not written. %s", error)
    else:
        records.write_json(path, {key: getattr(result, key) for key in _RESULT_KEYS})


def read(config: Config) -> dict[str, Any]:
    """The record of the run's latest start that took a step; empty if there is none."""
    return (config.run_dir and records.read_record(config.run_dir)) or {}


def of(checkpoint: checkpoints.Checkpoint) -> dict[str, Any]:
    """The record that `checkpoint` was trained with, in the form of `run.json`; empty if none."""
    own = checkpoint.state().get("hooks", {}).get(RecordHook.state_key)
    return own or _for_older_checkpoints(records.read_record(os.path.dirname(checkpoint.prefix)))


def _for_older_checkpoints(record: dict[str, Any] | None) -> dict[str, Any]:
    return record.get(_INHERITED, record) if record else {}


def recorded_facts(record: Mapping[str, Any]) -> dict[str, Any]:
    """The recorded parameters, for building the model again without its training data."""
    params = record.get("params", {})
    facts = {name: _tuples(value) for name, value in params.items() if not _is_opaque(value)}
    if specs := record.get("inputs"):
        facts["specs"] = {k: tf.TensorSpec(s["shape"], s["dtype"]) for k, s in specs.items()}
    return facts


def require_unrecorded(record: Mapping[str, Any], params: Mapping[str, Any]) -> None:
    """Refuse to use weights with another function or object than they were trained with."""
    for name, value in record.get("params", {}).items():
        if _is_opaque(value) and name in params and described(params[name]) != value:
            was = value.get(_OPAQUE, value) if isinstance(value, dict) else value
            raise UsageError(
                f"The parameter {name} was {was!r} in training, which a run directory cannot hold. "
                f'Pass it again, as params={{"{name}": ...}}.'
            )


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """Each setting that changed, for a message; empty if none did."""
    names = [name for name in {**old, **new} if old.get(name) != new.get(name)]
    return "; ".join(f"{name}: {old.get(name)!r} -> {new.get(name)!r}" for name in names)


class RecordHook(BuiltinHook):
    """Puts the record in each checkpoint and in `run.json`, and says what a resume changes."""

    every_steps = NEVER
    state_key = "RecordHook"

    def __init__(self, program: Program, config: Config, specs: Mapping[Any, Any]) -> None:
        self._directory = config.run_dir and files.absolute(config.run_dir)
        options = {**dataclasses.asdict(config), "seed": program.seed}
        del options["run_dir"]  # A run directory can be moved.
        self._record: dict[str, Any] = {
            "config": described(options),
            "params": described(program.params),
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
        self._restored: Mapping[str, Any] = {}  # The record of the checkpoint resumed from.
        self._inherited: dict[str, Any] = {}

    def begin(self) -> None:
        if not self._directory:
            return
        paths = [os.path.join(self._directory, name) for name in (records.RUN, RESULT)]
        record = records.require_own(paths[0], "format_version", "params") or {}
        result = records.require_own(paths[1], *_RESULT_KEYS) or {}
        has_trained = record.get(_SAVED) or result.get("step")
        if has_trained and not checkpoints.list_checkpoints(self._directory):
            raise CheckpointError(
                f"{self._directory} has no checkpoint, but its {records.RUN} is of a run that has "
                "trained. To resume, put the checkpoints back. To start again, use another "
                "directory or empty this one."
            )

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        on_disk = (self._directory and records.read_record(self._directory)) or {}
        self._inherited = on_disk.get(_INHERITED, {})
        if self.runtime.resumed and not self._restored:
            self._restored = self._inherited = _for_older_checkpoints(on_disk)
        if any(getattr(hook, "started_afresh", False) for hook in self.runtime.hooks.values()):
            self._restored = {}  # The checkpoint held no training, and was not used.
        if self._restored:
            self._report_changes()
        else:
            self._write(has_saved=False)
        if self._directory:
            self.also_run_at(self.run.step + 1)
            with files.explained(f"write to {self._directory}"):
                files.remove(os.path.join(self._directory, RESULT))  # This start has not finished.

    def after_run(self, run_context: Any, run_values: Any) -> None:
        main_saver(self.runtime).open(self.run.session.graph).wait()
        self._write(has_saved=True)

    def state_dict(self) -> dict[str, Any]:
        # Until a step is taken, the weights are still those of the earlier settings.
        is_unchanged = self._restored and self.run.step == self.runtime.first_step
        return dict(self._restored if is_unchanged else self._record)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._restored = state

    def _report_changes(self) -> None:
        if changes := differences(_settings(self._restored), _settings(self._record)):
            logger.warning("Resuming with changed settings. %s.", changes)
        warm_start = self._record["config"]["warm_start"]
        if warm_start and warm_start != self._restored.get("config", {}).get("warm_start"):
            logger.warning(
                "warm_start is not used, as the run resumes from its own step %d. To start from "
                "other weights, use a new run_dir.",
                self.run.step,
            )

    def _write(self, has_saved: bool) -> None:
        if self._directory:
            inherited = {_INHERITED: self._inherited} if self._inherited else {}
            records.write_record(self._directory, self._record | inherited | {_SAVED: has_saved})


def _settings(record: Mapping[str, Any]) -> dict[str, Any]:
    config = {name: record.get("config", {}).get(name) for name in _OPTIONS_THAT_CHANGE_RESULTS}
    return {**config, "seed": record.get("seed"), **record.get("params", {})}


def described(value: Any) -> Any:
    """A setting as it is recorded: itself if JSON can hold it, or else its name."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [described(item) for item in value]
    if isinstance(value, float) and not np.isfinite(value):
        return {_OPAQUE: repr(value)}
    if value is None or type(value) in (str, int, float, bool):
        return value
    name = getattr(value, "__qualname__", None) or getattr(value, "name", None)
    return {_OPAQUE: name if isinstance(name, str) else type(value).__qualname__}


def _is_opaque(value: Any) -> bool:
    return _OPAQUE in json.dumps(value)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
