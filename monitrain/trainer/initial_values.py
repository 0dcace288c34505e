"""Settings that reach the model as a variable's initial value, which a restore would overwrite.

A learning rate held in a `tf.Variable`, or in a Keras optimiser, is the usual case.
"""

import dataclasses
import hashlib
import logging
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain import checkpoints
from monitrain._tf.graph import is_stateful
from monitrain._tf.model import made_by_optimizer
from monitrain.checkpoints import contents, warm
from monitrain.config import Config, WarmStart
from monitrain.errors import UsageError
from monitrain.graph import PLACEHOLDERS, is_statistic, state_read, state_written, upstream
from monitrain.hooks.base import BuiltinHook
from monitrain.schedule import NEVER
from monitrain.trainer import record
from monitrain.trainer.program import Program

logger = logging.getLogger("monitrain")


@dataclasses.dataclass(frozen=True)
class _Setting:
    """A non-trainable variable with a constant initial value.

    Attributes:
        copies: The variable, or one for each device that mirrors it.
        initial: Its initial value, as `_text` gives it.
        is_parameter: Whether that is the value of one of the build function's parameters.
        is_optimizer_input: Whether an optimiser reads it, as it does its learning rate.
    """

    copies: list[Any]
    initial: str
    is_scalar: bool
    is_parameter: bool
    is_optimizer_input: bool

    @property
    def op(self) -> tf.Operation:
        return self.copies[0].op


class InitialValuesHook(BuiltinHook):
    """Makes a changed initial value take effect on a resume, or refuses the resume.

    It comes before other hooks, which may set variables themselves.
    """

    every_steps = NEVER
    state_key = "InitialValuesHook"
    started_afresh = False  # Whether it initialised the variables over a restored checkpoint.

    def __init__(self, program: Program, config: Config) -> None:
        self._program, self._config = program, config
        self._params = record.described(program.params)
        self._start = [program.seed, record.described(dataclasses.asdict(config)["warm_start"])]
        self._saved: Mapping[str, Any] = {}
        self._settings: dict[str, _Setting] = {}
        self._initial_step: int | None = None

    def state_dict(self) -> dict[str, Any]:
        return {**self._origin(), "initial_step": self._initial_step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved = state

    def _origin(self) -> dict[str, Any]:
        """All that decides the variables' first values."""
        values = {name: setting.initial for name, setting in self._settings.items()}
        return {"params": self._params, "start": self._start, "values": values}

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
        self._settings = _find_settings(self._program, session)
        saved, is_new = self._saved, not self.runtime.resumed
        self._initial_step = self.run.step if is_new else saved.get("initial_step")
        if saved and self.run.step == self._initial_step:
            if any(saved[key] != value for key, value in self._origin().items()):
                self._initialise(session)  # Nothing was trained, so nothing is lost.
                self.started_afresh = True
        elif saved:
            self._apply_changes(session)
        elif not is_new:
            self._check_older_checkpoint(session)

    def rehearse(self, session: v1.Session, directory: str) -> None:
        """Raise what a resume would, given a scratch session that holds the latest checkpoint."""
        if not checkpoints.list_checkpoints(directory):
            return
        states = checkpoints.find_intact(directory).state().get("hooks", {})
        self._settings = _find_settings(self._program, session)
        self._saved = states.get(self.state_key, {})
        step = session.run(v1.train.get_global_step(session.graph))
        if not self._saved:
            self._check_older_checkpoint(session)
        elif step != self._saved.get("initial_step"):
            self._apply_changes(session)

    def _initialise(self, session: v1.Session) -> None:
        step = v1.train.get_global_step(session.graph)  # The run has read it, so it stays.
        variables = [copy for copies in contents.global_variables(session.graph) for copy in copies]
        initialisers = [variable.initializer for variable in variables if variable is not step]
        session.run(initialisers, self._program.initial_draw())
        warm_start(self._program, self._config, session)

    def _apply_changes(self, session: v1.Session) -> None:
        changes = record.differences(self._saved["params"], self._params)
        only_read = self._only_read()
        for name, setting in self._settings.items():
            old = self._saved["values"].get(name, setting.initial)
            if old == setting.initial:
                continue
            now = _text(session.run(setting.copies[0]))
            # A flag or an edit changes a value without changing any parameter.
            was_edited = setting.op in only_read and _is_round(old) and _is_round(setting.initial)
            is_certain = setting.is_parameter or was_edited or (setting.is_scalar and bool(changes))
            if now == setting.initial:
                continue
            if now == old and (is_certain or setting.is_optimizer_input):
                session.run([copy.initializer for copy in setting.copies])
            elif is_certain or setting.is_optimizer_input or changes:
                why = "training has changed it since" if now != old else "it may be random"
                raise UsageError(
                    f"{_overwritten(name, changes)} It is not reset, as {why}. Go back to the "
                    "earlier setting and assign the variable from a hook, or use a new run_dir "
                    "with warm_start from this one."
                )
            else:  # It may come from the data or the clock, so it is restored, as stock does.
                logger.warning(
                    "The initial value of %s has changed, but no parameter has, so it keeps the "
                    "checkpoint's value. To change it, make it a parameter of the build function.",
                    name,
                )

    def _only_read(self) -> set[tf.Operation]:
        return state_read(self._program.ops) - state_written(self._program.ops)

    def _check_older_checkpoint(self, session: v1.Session) -> None:
        """One that lacks the initial values cannot show whether training changed a variable."""
        earlier = record.read(self._config).get("params", self._params)
        if not (self._settings and (changes := record.differences(earlier, self._params))):
            return
        changed = [value for name, value in self._params.items() if earlier.get(name) != value]
        only_read = self._only_read()
        for name, setting in self._settings.items():
            value, initial = session.run([setting.copies[0], _initial(setting.copies[0])])
            is_suspect = _is_among(initial, changed) or (
                setting.is_scalar and setting.op in only_read
            )
            if is_suspect and _text(value) != setting.initial:
                raise UsageError(
                    f"{_overwritten(name, changes)} That checkpoint does not record initial "
                    "values. Train one more step with the earlier parameters, then change them."
                )


def warm_start(program: Program, config: Config, session: v1.Session) -> None:
    """Load `config.warm_start`, if any, except for the variables that this run's parameters set."""
    if not isinstance(config.warm_start, WarmStart):
        return
    saved = warm.source_of(config.warm_start).state().get("hooks", {})
    saved = saved.get(InitialValuesHook.state_key, {"params": None, "values": {}})
    other_params = saved["params"] != record.described(program.params)
    keep = []
    for name, setting in _find_settings(program, session).items():
        differs = saved["values"].get(name, setting.initial) != setting.initial
        if setting.is_parameter or (setting.is_scalar and other_params and differs):
            keep.append(name)
    report = checkpoints.warm_start(session, config.warm_start, program.initial_draw(), keep)
    if logger.isEnabledFor(logging.INFO) and logger.hasHandlers():
        logger.info("%s", report)
    else:  # A variable skipped by mistake shows nowhere else.
        print(report, file=sys.stderr)


def _overwritten(name: str, changes: str) -> str:
    cause = f" ({changes})" if changes else ""
    return f"The checkpoint would overwrite the new initial value of the variable {name}{cause}."


def _find_settings(program: Program, session: v1.Session) -> dict[str, _Setting]:
    """The step, normalisation statistics and an optimiser's running state are not settings."""
    step, written = v1.train.get_global_step(session.graph), state_written(program.ops)
    found = []
    for copies in contents.global_variables(session.graph):
        first = copies[0]
        if first.trainable or first.op is step.op or is_statistic(first.op):
            continue
        is_optimizer_input = contents.is_optimizer_state(first.op)
        is_running_state = first.op in written and made_by_optimizer(first.op)
        if is_running_state or (is_optimizer_input and first.shape.rank != 0):
            continue
        if _is_constant(first):
            found.append((copies, is_optimizer_input))
    values = session.run([_initial(copies[0]) for copies, _ in found]) if found else []
    return {
        copies[0].op.name: _Setting(
            copies,
            _text(value),
            np.size(value) == 1,
            _is_among(value, list(program.params.values())),
            is_optimizer_input,
        )
        for (copies, is_optimizer_input), value in zip(found, values, strict=True)
    }


def _initial(variable: Any) -> tf.Tensor:
    return variable.initializer.inputs[1]


def _is_constant(variable: Any) -> bool:
    if len(getattr(variable.initializer, "inputs", ())) != 2:  # Not a plain assignment.
        return False
    if variable.dtype.base_dtype in (tf.variant, tf.resource):  # It cannot be fetched.
        return False
    ops = upstream([_initial(variable)])
    return not any(op.type.startswith(tuple(PLACEHOLDERS)) or is_stateful(op) for op in ops)


def _is_among(value: Any, params: list[Any]) -> bool:
    """Whether a parameter has this value. Zeros and ones would match by chance, so they do not."""
    value = np.asarray(value)
    if value.dtype.kind not in "fiu" or any(np.all(value == usual) for usual in (0, 1)):
        return False
    for param in params:
        if isinstance(param, int | float | list | tuple | np.ndarray | np.number):
            try:
                if np.shape(param) == value.shape and np.allclose(param, value, 1e-6, 0):
                    return True
            except (TypeError, ValueError):  # A list that is not of numbers.
                continue
    return False


def _is_round(text: str) -> bool:
    """Whether `_text` gave a number such as people type, and no random draw or time."""
    try:
        value = np.float32(text)
    except ValueError:
        return text in ("True", "False")
    return bool(np.float32(f"{value:.4g}") == value)


def _text(value: Any) -> str:
    """A single value exactly, or a digest of many."""
    value = np.asarray(value, dtype=object if isinstance(value, bytes) else None)
    if value.size == 1:
        return repr(value.item())
    content = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
    return hashlib.sha256(content).hexdigest()
