"""`Term`: a value of the whole data, as a formula over values that are fetched from each batch."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from monitrain.graph import name_and_line

_Node = TypeVar("_Node")
_Functions = Mapping[str, Callable[..., Any]]  # By op type.


@dataclasses.dataclass(eq=False)
class Term:
    """A leaf is fetched from each batch. Any other term is computed from its `operands`.

    Attributes:
        tensor: Its value for one batch.
        degree: How it grows with the data: 1 for a sum, 0 for a mean, None for a constant.
        compute: For a leaf, from the batches' values and weights; else from the operands' values.
        weight: What weights a leaf's batches, if not their number of examples.
        is_scaled_mean: Whether it is a sum over a fixed number of values, and so a mean times that.
        doubt: Why its value may depend on the batch size.
    """

    tensor: tf.Tensor
    degree: float | None
    compute: Callable[..., Any]
    operands: Sequence["Term"] = ()
    weight: tf.Tensor | None = None
    is_scaled_mean: bool = False
    doubt: str | None = None


def weighted_mean(values: np.ndarray, weights: np.ndarray) -> Any:
    values, weights = values[weights > 0], weights[weights > 0]  # The mean of nothing is NaN.
    if len(values) and (values == values[0]).all():
        return values[0]
    return np.tensordot(weights, values, 1) / weights.sum()


def _across_batches(reduce: Callable[..., Any]) -> Callable[..., Any]:
    return lambda values, weights: reduce(values, axis=0)


REDUCTIONS: _Functions = {
    "Sum": np.sum,
    "Mean": np.mean,
    "Max": np.max,
    "Min": np.min,
    "Any": np.max,
    "All": np.min,
}


def reduced(kind: str, tensor: tf.Tensor, **facts: Any) -> Term:
    """The leaf for `tensor`, which reduces one batch as the op type `kind` does."""
    compute = weighted_mean if kind == "Mean" else _across_batches(REDUCTIONS[kind])
    return Term(tensor, int(kind == "Sum"), compute, **facts)


def constant(tensor: tf.Tensor) -> Term:
    """The leaf for a value that the data does not decide, such as a regulariser."""
    return Term(tensor, None, weighted_mean)


def per_batch(term: Term) -> Term:
    """A sum has no size-free value for the whole data, so its batches are averaged."""
    if not term.degree:
        return term
    doubt = f"{name_and_line(term.tensor.op)} is a total for one batch, not a mean"
    return reduced("Mean", term.tensor, doubt=None if term.is_scaled_mean else doubt)


def ordered(roots: Iterable[_Node], needs: Callable[[_Node], Iterable[_Node]]) -> list[_Node]:
    """`roots` and all that they need, each after what it needs."""
    done: dict[_Node, None] = {}
    pending = list(roots)
    while pending:
        if missing := [node for node in needs(pending[-1]) if node not in done]:
            pending += missing
        else:
            done[pending.pop()] = None
    return list(done)


def in_order(roots: Iterable[Term]) -> list[Term]:
    return ordered(roots, lambda term: term.operands)


def _divide_no_nan(x: Any, y: Any) -> Any:
    return np.where(y == 0, 0.0, np.divide(x, y))


def _same(x: Any) -> Any:
    return x


def _cast(dtype: tf.DType, x: Any) -> Any:
    return x != 0 if dtype.is_bool else np.trunc(x) if dtype.is_integer else x


UNCHANGED = {"Identity", "StopGradient", "PreventGradient", "CheckNumerics", "CheckNumericsV2"}
RESHAPES = {"Reshape", "Squeeze", "ExpandDims"}
SELECTS = {"Select", "SelectV2"}
PRODUCTS: _Functions = {"Mul": np.multiply, "MulNoNan": lambda x, y: np.where(y == 0, 0.0, x * y)}
QUOTIENTS: _Functions = {"RealDiv": np.divide, "DivNoNan": _divide_no_nan}
_POWERS = {"Square": 2, "Sqrt": 0.5, "Rsqrt": -0.5, "Reciprocal": -1}
_ADDITIONS: _Functions = {
    "Add": np.add,
    "AddV2": np.add,
    "Sub": np.subtract,
    "AddN": lambda *x: sum(x),
}
# Scaling all the operands of these scales the result alike.
_PROPORTIONAL: _Functions = {
    **_ADDITIONS,
    "Neg": np.negative,
    "Abs": np.abs,
    "Relu": lambda x: np.maximum(x, 0),
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "ClipByValue": np.clip,
    **dict.fromkeys(UNCHANGED, _same),
}
_TESTS: _Functions = {
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "IsNan": np.isnan,
    "IsInf": np.isinf,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "IsFinite": np.isfinite,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "LogicalNot": np.logical_not,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "ZerosLike": np.zeros_like,
    "OnesLike": np.ones_like,
}
_CURVES: _Functions = {
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Pow": np.power,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "SquaredDifference": lambda x, y: (x - y) ** 2,
}
_FUNCTIONS: _Functions = {
    **_PROPORTIONAL,
    **_TESTS,
    **_CURVES,
    **PRODUCTS,
    **QUOTIENTS,
    **dict.fromkeys(SELECTS, np.where),
    **{kind: functools.partial(lambda p, x: x**p, p) for kind, p in _POWERS.items()},
}
ARITHMETIC = frozenset({*_FUNCTIONS, *RESHAPES, *REDUCTIONS, "Cast", "Pack", "ConcatV2"})
_LINEAR = {*_ADDITIONS, *UNCHANGED, *RESHAPES, "Neg", "Cast", "Sum", "Mean", "Pack", "ConcatV2"}


def operands_of(op: tf.Operation) -> list[tf.Tensor]:
    """The inputs of an `ARITHMETIC` op that are values, as opposed to shapes and axes."""
    if op.type in RESHAPES or op.type in REDUCTIONS:
        return [op.inputs[0]]
    return list(op.inputs)[:-1] if op.type == "ConcatV2" else list(op.inputs)


def axes_of(op: tf.Operation) -> tuple[int, ...] | None:
    """The axes that a reduction or a concatenation works along, if the graph tells."""
    axes, rank = tf.get_static_value(op.inputs[-1]), op.inputs[0].shape.rank
    return None if axes is None or not rank else tuple(int(a) % rank for a in np.ravel(axes))


def scaled(kind: str, tensor: tf.Tensor, x: Term, y: Term) -> Term:
    """A product or a quotient."""
    sign = 1 if kind in PRODUCTS else -1
    degree = None if x.degree is y.degree is None else (x.degree or 0) + sign * (y.degree or 0)
    by_constant = y.degree is None or (x.degree is None and kind in PRODUCTS)
    is_scaled_mean = by_constant and (x.is_scaled_mean or y.is_scaled_mean)
    return Term(tensor, degree, _FUNCTIONS[kind], (x, y), is_scaled_mean=is_scaled_mean)


def applied(op: tf.Operation, operands: Sequence[Term]) -> Term | None:
    """The term for an `ARITHMETIC` op on terms, or None if its axes or shapes are unknown."""
    kind, tensor = op.type, op.outputs[0]
    if kind in PRODUCTS or kind in QUOTIENTS:
        return scaled(kind, tensor, *operands)
    if (compute := _function(op)) is None:
        return None
    first = int(kind in SELECTS)  # The condition does not say how the result grows.
    degrees = {term.degree for term in operands[first:] if term.degree is not None}
    if kind in _CURVES or len(degrees) > 1:
        operands, degrees = [*operands[:first], *map(per_batch, operands[first:])], {0}
    degree = 0 if kind in _TESTS else max(degrees, default=0) * _POWERS.get(kind, 1)
    varying = [term for term in operands if term.degree is not None]
    is_scaled_mean = kind in _LINEAR and all(term.is_scaled_mean for term in varying)
    term = Term(tensor, degree, compute, operands, is_scaled_mean=is_scaled_mean)
    # In `size - padding`, the constant is a count for one batch, and would be taken only once.
    return per_batch(term) if kind == "Sub" and operands[0].degree is None else term


def _function(op: tf.Operation) -> Callable[..., Any] | None:
    kind, shape = op.type, op.outputs[0].shape
    if kind in _FUNCTIONS:
        return _FUNCTIONS[kind]
    if kind == "Cast":
        return functools.partial(_cast, op.outputs[0].dtype)
    if kind == "Pack":
        return lambda *parts: np.stack(parts, op.get_attr("axis"))
    if kind in RESHAPES:
        return (lambda x: np.reshape(x, shape.as_list())) if shape.is_fully_defined() else None
    if shape.rank == 0:
        return REDUCTIONS[kind]
    if (axes := axes_of(op)) is None:
        return None
    if kind == "ConcatV2":
        return lambda *parts: np.concatenate(parts, axes[0])
    return functools.partial(REDUCTIONS[kind], axis=axes, keepdims=op.get_attr("keep_dims"))
