"""Checks that the parts given to `Model` are what their roles need."""

from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from monitrain.errors import UsageError
from monitrain.graph import describe

_COMPOSITE = (tf.SparseTensor, tf.RaggedTensor, tf.IndexedSlices)
_EXAMPLES = {
    "inputs": '{"x": x, "y": y}',
    "metrics": '{"accuracy": accuracy}',
    "train_metrics": '{"accuracy": accuracy}',
    "outputs": '{"logits": logits}',
}


def validate(model: Any) -> dict[str, Any]:
    """Return the model's fields in their plain form, or say which is wrong and how to mend it."""
    if model.train_op is None or not all(flatten(run) for run in model.runs or [()]):
        raise UsageError(
            f"Model needs a train_op, and got {model.train_op!r}. "
            "Pass what one step runs, such as train_op=optimizer.minimize(loss)."
        )
    if model.inputs is None:
        raise UsageError(
            f"Model needs inputs, such as inputs={_EXAMPLES['inputs']}. "
            "Pass inputs={} if the graph reads its own data."
        )
    parts = _PartChecker()
    for part in flatten(model.runs):
        parts.require("train_op", part, "an op, such as optimizer.minimize(loss)", tf.Operation)
    checks = {
        "inputs": parts.input,
        "outputs": parts.output,
        "metrics": parts.metric,
        "train_metrics": parts.metric,
    }
    fields: dict[str, Any] = {"hooks": _hooks(model.hooks)}
    for field, check in checks.items():
        given = getattr(model, field)
        if given is not None or field != "train_metrics":
            named = _named(field, given).items()
            named = _leaves_by_path(named).items() if field == "inputs" else named
            fields[field] = {name: check(f"{field}[{name!r}]", part) for name, part in named}
    for field in ("loss", "train_loss"):
        if getattr(model, field) is not None:
            fields[field] = parts.loss(field, getattr(model, field))
    if model.training is not None:
        parts.switch(model.training)
    if model.loss is not None and "loss" in model.metrics:
        raise UsageError(
            'metrics["loss"] would hide loss=, which is reported under that name. '
            "Rename the metric, or drop it."
        )
    _require_distinct(fields["inputs"], model.training)
    return fields


def flatten(fetches: Any) -> list[Any]:
    """The leaves of nested lists, tuples and mappings."""
    if isinstance(fetches, Mapping):
        fetches = list(fetches.values())
    if isinstance(fetches, list | tuple):
        return [leaf for fetch in fetches for leaf in flatten(fetch)]
    return [fetches]


def _leaves_by_path(named: Iterable[tuple[Any, Any]], prefix: str = "") -> dict[str, Any]:
    """Name each tensor of nested inputs by its path, as in "state/0" or "features/age"."""
    leaves: dict[str, Any] = {}
    for key, part in named:
        path = f"{prefix}{key}"
        found = {path: part}
        if isinstance(part, Mapping | list | tuple) and part:
            items = part.items() if isinstance(part, Mapping) else enumerate(part)
            found = _leaves_by_path(items, f"{path}/")
        for name in found.keys() & leaves.keys():
            raise UsageError(f"Two inputs are both named {name!r}. Rename one.")
        leaves |= found
    return leaves


class _PartChecker:
    """Checks parts one by one, and that all are in the graph of the first."""

    def __init__(self) -> None:
        self._graph: Any = None

    def require(self, role: str, part: Any, wanted: str, *also: type) -> None:
        if not isinstance(part, (tf.Tensor, tf.Variable, *also)):
            raise UsageError(f"{role} must be {wanted}, not {_shown(part)}.")
        element = part.handle if hasattr(part, "handle") else part
        for piece in tf.nest.flatten(element, expand_composites=isinstance(part, _COMPOSITE)):
            if isinstance(piece, tf.__internal__.EagerTensor):
                raise UsageError(
                    f"{role} was computed eagerly, so it is in no graph. Make the model in a "
                    "build function that you give to the Trainer, or under "
                    "`with tf.Graph().as_default():`."
                )
            self._graph = self._graph or piece.graph
            if piece.graph is not self._graph:
                raise UsageError(
                    f"{role} ({piece.name}) is in a different graph from train_op. "
                    "Make every part of the model in one graph."
                )

    def _tensor(self, role: str, part: Any, wanted: str, *also: type) -> Any:
        self.require(role, part, wanted, *also)
        if isinstance(part, tf.Variable):
            return self._graph.as_graph_element(part)
        return part

    def input(self, role: str, part: Any) -> Any:
        self.require(role, part, "a placeholder or another tensor", *_COMPOSITE)
        if isinstance(part, tf.Variable) or not self._graph.is_feedable(part):
            raise UsageError(f"{role} ({part.name}) cannot be fed. Use a placeholder.")
        return part

    def output(self, role: str, part: Any) -> Any:
        return self._tensor(role, part, "a tensor", *_COMPOSITE)

    def loss(self, role: str, part: Any) -> tf.Tensor:
        loss = self._tensor(role, part, "a scalar tensor")
        if not loss.dtype.is_floating:
            raise UsageError(f"{role} must be a floating-point scalar, not {_shown(loss)}.")
        if loss.shape.rank:
            raise UsageError(
                f"{role} must be a scalar, not {_shown(loss)}. Pass tf.reduce_mean({role})."
            )
        return loss

    def metric(self, role: str, part: Any) -> Any:
        wanted = "a mean over the batch or a (value, update_op) pair, as tf.compat.v1.metrics gives"
        if isinstance(part, list | tuple) and len(part) == 2:
            self.require(role, part[1], wanted, tf.Operation)
            return self._tensor(role, part[0], wanted), part[1]
        mean = self._tensor(role, part, wanted)
        if mean.shape.rank or mean.dtype == tf.string:
            raise UsageError(
                f"{role} must be {wanted}, not {_shown(mean)}. "
                "For a mean, pass tf.reduce_mean(tf.cast(values, tf.float32))."
            )
        return mean

    def switch(self, part: Any) -> None:
        wanted = "a boolean placeholder, such as tf.compat.v1.placeholder(tf.bool, [])"
        self.require("training", part, wanted)
        if part.dtype != tf.bool or part.shape.rank:
            raise UsageError(f"training must be {wanted}, not {_shown(part)}.")
        self.input("training", part)


def _named(field: str, parts: Any) -> Mapping[str, Any]:
    if not isinstance(parts, Mapping) or not all(isinstance(name, str) for name in parts):
        raise UsageError(
            f"{field} must map names to tensors, as in {field}={_EXAMPLES[field]}; "
            f"got {_shown(parts)}."
        )
    return parts


def _hooks(hooks: Any) -> tuple[Any, ...]:
    if not isinstance(hooks, Iterable) or isinstance(hooks, str | Mapping):
        raise UsageError(f"hooks must be a list of hooks, not {_shown(hooks)}. Pass hooks=[hook].")
    return tuple(hooks)


def _require_distinct(inputs: Mapping[str, Any], training: Any) -> None:
    roles = {id(training): "training"}
    for name, part in inputs.items():
        role = f"inputs[{name!r}]"
        if roles.setdefault(id(part), role) != role:
            raise UsageError(
                f"{roles[id(part)]} and {role} are one tensor, which cannot take two values. "
                "Give it once."
            )


def _shown(part: Any) -> str:
    if isinstance(part, tf.Tensor):
        return describe(part.dtype, part.shape)
    return f"{type(part).__name__} {part!r:.80}"
