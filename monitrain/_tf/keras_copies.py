"""Copies Keras optimisers, metrics and losses by their attributes, not by `get_config`.

`compile` never calls `get_config`, so a user's subclass need not have one. Keras's own pickling
goes through it, and would silently lose the arguments of such a class.
"""

import inspect
import io
import pickle
import re
import types
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.model import eager_mode
from monitrain.errors import UsageError

_COUNTER = re.compile(r"_\d+$")  # As in adam_2: how many the process had made before.


class Recipe:
    """What it takes to make some Keras objects again, in any graph or process.

    Variables and tensors are kept as values. Classes, functions and other objects are shared.
    """

    def __init__(self, parts: Any) -> None:
        file = io.BytesIO()
        writer = _Writer(file)
        writer.dump(parts)
        self._pickled, self._shared = file.getvalue(), writer.shared

    def make(self) -> Any:
        """New objects, whose variables are in the default graph."""
        shared = self._shared

        class Reader(pickle.Unpickler):
            def persistent_load(self, index: Any) -> Any:
                return shared[index]

        return Reader(io.BytesIO(self._pickled)).load()


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        import keras
        from keras.src.backend import Variable
        from keras.src.utils.tracking import Tracker

        super().__init__(file)
        self.shared: list[Any] = []
        self._keras, self._variable = keras, Variable
        self._by_attributes = (
            keras.optimizers.Optimizer,
            keras.optimizers.schedules.LearningRateSchedule,
            keras.metrics.Metric,
            keras.losses.Loss,
            getattr(keras.optimizers, "OptimizerMap", Tracker),  # Older releases have none.
            Tracker,
        )
        self._scopes: dict[int, str] = {}
        self._slots: set[int] = set()

    def persistent_id(self, value: Any) -> int | None:
        copied = (*self._by_attributes, self._variable, tf.Variable, tf.distribute.Strategy)
        plain = (int, float, str, list, tuple, dict, set, types.MethodType)
        if isinstance(value, (*copied, *plain, tf.__internal__.EagerTensor)):
            return None
        self.shared.append(value)
        return len(self.shared) - 1

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._slots:
            return type(None), ()
        if isinstance(value, self._variable):
            scope = self._scopes.get(id(value), "metric")
            return _keras_variable, (_value_of(value.value), scope, value.name)
        if isinstance(value, tf.Variable):
            return tf.Variable, (_value_of(value), False)
        if isinstance(value, tf.__internal__.EagerTensor):
            return tf.constant, (value.numpy(), value.dtype.name)
        if isinstance(value, tf.distribute.Strategy):
            return tf.distribute.get_strategy, ()
        for kind in (list, dict, set):
            if isinstance(value, kind) and hasattr(value, "tracker"):  # Filled, then tracked.
                return type(value), (kind(value),), {"tracker": value.tracker}
            if isinstance(value, kind) and isinstance(value, tf.__internal__.tracking.Trackable):
                return kind, (kind(value),)
        if not isinstance(value, self._by_attributes):
            return NotImplemented
        # TensorFlow makes its checkpoint bookkeeping, named _self_*, again on demand.
        state = {k: v for k, v in vars(value).items() if not k.startswith("_self_")}
        if isinstance(value, self._keras.optimizers.Optimizer):
            state |= self._as_new(value)
        return _empty, (type(value),), state, None, None, _fill

    def _as_new(self, optimizer: Any) -> dict[str, Any]:
        """The attributes that give a copy the same variable names in every process, and no past."""
        name = _usual_name(optimizer)
        self._scopes |= {id(variable): name for variable in optimizer._variables}
        if not optimizer.built:
            return {"name": name}
        if not type(optimizer).__module__.startswith("keras."):
            raise UsageError(
                f"This {type(optimizer).__name__} has trained another model, and holds state for "
                "that model's weights. Pass a new one."
            )
        kept = (id(optimizer._iterations), id(optimizer._learning_rate))
        self._slots |= {id(v) for v in optimizer._variables if id(v) not in kept}
        self._slots |= set(map(id, optimizer._trainable_variables))
        return {"name": name, "built": False, "_trainable_variables_indices": {}}


def _usual_name(optimizer: Any) -> str:
    """The name that its class gives by default. Checkpoints hold its variables under that."""
    from keras.src.utils.naming import to_snake_case

    for kind in type(optimizer).__mro__:
        parameters = inspect.signature(kind).parameters
        if "name" in parameters:
            default = parameters["name"].default
            return default if isinstance(default, str) else to_snake_case(type(optimizer).__name__)
        if all(p.kind is not p.VAR_KEYWORD for p in parameters.values()):
            break
    return _COUNTER.sub("", optimizer.name)


def _value_of(variable: tf.Variable) -> Any:
    if not tf.is_symbolic_tensor(variable.handle):
        with eager_mode():
            return np.asarray(variable.numpy())
    # A variable of another graph, as with eager mode off, has only its initial value.
    if (value := tf.get_static_value(variable.initial_value)) is None:
        raise UsageError(
            f"The variable {variable.name} is in another graph, and its value is not known. Make "
            "its optimiser or metric inside a build function."
        )
    return np.asarray(value)


def _keras_variable(value: np.ndarray, scope: str, name: str) -> Any:
    import keras

    with keras.name_scope(scope):
        first = np.zeros_like(value) if name == "iteration" else value
        return keras.Variable(first, dtype=value.dtype.name, trainable=False, name=name)


def _empty(kind: Any) -> Any:
    return object.__new__(kind)


def _fill(part: Any, state: dict[str, Any]) -> None:
    vars(part).update(state)
    if tracker := state.get("_tracker"):
        for kind, (_, store) in tracker.config.items():
            store[:] = [item for item in store if item is not None]  # Dropped slots.
            tracker.stored_ids[kind] = set(map(id, store))
