"""The message that reports a divergence."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf import rewiring
from monitrain.errors import DivergedError
from monitrain.graph import describe, source_line

_GRADIENT_SCOPE = re.compile(r"(?:^|/)gradients(?:_\d+)?/(?=(.+)_grad(?:_\d+)?/)")


def diverged_error(
    step: int,
    *,
    loss: float | None,
    variables: Sequence[str],
    feeds: Mapping[tf.Tensor, np.ndarray],
) -> DivergedError:
    """The error for a divergence noticed without debugging. `variables` are the non-finite ones."""
    losses = {} if loss is None else {"the loss": loss}
    advice = "To find the op that caused it, run again with debug_numerics or MONITRAIN_DEBUG=1."
    return describe_divergence(step, losses, variables, feeds, [advice])


def describe_divergence(
    step: int,
    losses: Mapping[str, Any],
    variables: Sequence[str],
    inputs: Mapping[tf.Tensor, np.ndarray],
    details: Sequence[str],
) -> DivergedError:
    values = ", ".join(f"{name} is {float(value):.6g}" for name, value in losses.items())
    lines = []
    if variables:
        names = f"Variables that are not finite: {', '.join(variables)}"
        lines += textwrap.wrap(
            names, 98, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
    lines += [
        f"Input {tensor.name} is not finite: {summarise(value)}"
        for tensor, value in inputs.items()
        if not is_finite(value)
    ]
    headline = f"Training diverged at step {step}{f': {values}' if values else ''}."
    return DivergedError("\n  ".join([headline, *lines, *details]))


def is_inexact(dtype: tf.DType) -> bool:
    return dtype.is_floating or dtype.is_complex


def is_finite(value: Any) -> bool:
    """True as well for strings, integers and whatever else cannot be NaN."""
    value = np.asarray(value)
    can_be_nan = value.dtype.kind in "fc" or "float" in value.dtype.name  # As bfloat16.
    return not can_be_nan or bool(np.isfinite(value).all())


def summarise(value: Any) -> str:
    """An array as `float32[2, 3] from -1 to 4, with 2 NaN`."""
    value = np.asarray(value)
    text = describe(tf.as_dtype(value.dtype), value.shape)
    if value.dtype.kind == "c":
        text, value = f"{text} of magnitude", np.abs(value)
    value = value.astype(np.float64)
    finite = value[np.isfinite(value)]
    masks = {"NaN": np.isnan(value), "+inf": value == np.inf, "-inf": value == -np.inf}
    counts = " and ".join(f"{mask.sum()} {name}" for name, mask in masks.items() if mask.any())
    if finite.size:
        low, high = finite.min(), finite.max()
        text += f" = {low:.6g}" if low == high else f" from {low:.6g} to {high:.6g}"
    return f"{text}, with {counts}" if counts else text


def forward_name(name: str) -> str | None:
    """For an op that `tf.gradients` made, the name of the op whose gradient it is part of."""
    match = _GRADIENT_SCOPE.search(name)
    return match[1] if match else None


def locate(graph: tf.Graph, function: str | None, name: str) -> str:
    """Where an op is in the user's code, as a phrase to follow its name."""
    op = rewiring.traced_op(graph, function, name)
    if op is None:
        return ""
    if forward := _forward_op(op):
        return f", in the gradient of {forward.name} ({forward.type}){_line(forward)}"
    if "gradient_tape/" in name:  # A tape does not name the op, so show a value it works on.
        inputs = [tensor.op for tensor in op.inputs if "gradient_tape/" not in tensor.name]
        near = "".join(f" next to {other.name}{_line(other)}" for other in inputs[:1])
        return f", in a gradient{near or _line(op)}"
    return _line(op)


def _forward_op(op: tf.Operation) -> tf.Operation | None:
    """The user's op behind a gradient op of any order."""
    name = forward_name(op.name)
    if name is None:
        return None
    found = (rewiring.find_op(graph, name) for graph in rewiring.forward_graphs(op.graph))
    forward = next(filter(None, found), None)
    return forward and (_forward_op(forward) or forward)


def _line(op: tf.Operation) -> str:
    line = source_line(op)
    return f" at {line}" if line else ""
