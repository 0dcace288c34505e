"""Makes the variables that match `Config.freeze` untrainable as they are created."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from monitrain._tf.model import keras_owner, make_untrainable
from monitrain.errors import UsageError
from monitrain.graph import op_of, upstream, writers
from monitrain.model.model import Model
from monitrain.model.validation import flatten

FROZEN = "monitrain_frozen"  # A collection of the names of the variables that matched.
_LISTED = 20


class Freezer:
    """A variable creator, and the check that it had its effect."""

    def __init__(self, patterns: Sequence[str]) -> None:
        try:
            self._patterns = [re.compile(pattern) for pattern in patterns]
        except re.error as error:
            raise UsageError(
                f"The freeze pattern {error.pattern!r} is not a regular expression: {error}."
            ) from None
        self._frozen: list[tf.Variable] = []

    def __call__(self, create: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
        variable = create(**kwargs)
        name = variable.name.removesuffix(":0")
        if variable.trainable and any(pattern.search(name) for pattern in self._patterns):
            make_untrainable(variable)
            self._frozen.append(variable)
            tf.compat.v1.add_to_collection(FROZEN, variable.name)
            if (owner := keras_owner(kwargs.get("initial_value"))) is not None:
                owner.trainable = False
        return variable

    def require_trainable(self) -> None:
        """Refuse patterns that have left the default graph with nothing to train."""
        if self._frozen and not tf.compat.v1.trainable_variables():
            patterns = [pattern.pattern for pattern in self._patterns]
            raise UsageError(f"freeze={patterns} matches every variable, so none is left to train.")

    def verify(self, model: Model) -> None:
        """Refuse a pattern that matched nothing, and a train op that ignores the freezing."""
        names = [variable.op.name for variable in tf.compat.v1.global_variables()]
        for pattern in self._patterns:
            if not any(map(pattern.search, names)):
                choices = [v.op.name for v in (*self._frozen, *tf.compat.v1.trainable_variables())]
                more = f" and {len(choices) - _LISTED} more" if len(choices) > _LISTED else ""
                raise UsageError(
                    f"The freeze pattern {pattern.pattern!r} matches no variable. "
                    f"Valid choices: {', '.join(choices[:_LISTED])}{more}."
                )
        if not self._frozen:
            return
        roots = [op_of(model.graph.as_graph_element(fetch)) for fetch in flatten(model.runs)]
        step = upstream(roots)
        for variable in self._frozen:
            if any(writer in step for writer in writers(variable)):
                raise UsageError(
                    f"{variable.op.name} matches a freeze pattern, but the train op still changes "
                    "it. Give the optimiser var_list=[v for v in variables if v.trainable]."
                )
