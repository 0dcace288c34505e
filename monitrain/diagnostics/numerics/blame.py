"""Following each NaN and infinity from the op that made it to where it ends up.

Every non-finite element carries a rank: its severity, then the number of its cause. Where several
meet, the lowest rank goes on. So a value that is masked or discarded on the way blames nobody.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.diagnostics.numerics.report import is_finite, summarise

# Negative infinity comes last among computed values, as masks are made by `log(0)` too.
_NAN, _PLUS_INF, _MINUS_INF, _GIVEN_INF, _NONE = (severity << 32 for severity in range(5))
_NUMBER = (1 << 32) - 1
_SELECTS = {"Select", "SelectV2"}
_ELEMENTWISE = _SELECTS | {
    *("Add", "AddN", "AddV2", "BiasAdd", "Sub", "Mul", "MulNoNan", "Div", "DivNoNan", "RealDiv"),
    *("Pow", "Maximum", "Minimum", "SquaredDifference", "Xlogy", "Xdivy", "ClipByValue"),
    *("Abs", "Cast", "Exp", "Expm1", "Log", "Log1p", "Neg", "Reciprocal", "Rsqrt", "Sqrt"),
    *("Square", "Relu", "Sigmoid", "Softplus", "Tanh", "BroadcastTo"),
    *("ReluGrad", "ReciprocalGrad", "RsqrtGrad", "SigmoidGrad", "SqrtGrad", "TanhGrad"),
}
_UNSTACKS = ("TensorListFromTensor", "TensorListScatter", "TensorArrayScatter")

Values = Sequence[tuple[tf.Tensor, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Cause:
    """An op that made a bad value, or with `given`, a tensor that held one from the start."""

    op: tf.Operation
    output: str
    inputs: Sequence[str] = ()
    given: bool = False


class Ledger:
    """The non-finite values of one run, known by the tensor that held them and by their bytes."""

    def __init__(self, origins: Callable[[tf.Tensor], Iterable[Hashable]]) -> None:
        """`origins` gives the `ref()` of each tensor whose value a tensor may be a copy of."""
        self._origins = origins
        self._causes: list[Cause] = []
        self._clock = itertools.count()
        self._ranks: dict[bytes, dict[Hashable, tuple[int, Any]]] = {}
        self._stored = _NONE  # The worst that went into a list, a stack or a variable.

    def add_given(self, tensor: tf.Tensor, value: np.ndarray) -> None:
        """Note an input, a constant or a variable as the step found it."""
        if not is_finite(value):
            number = self._number(Cause(tensor.op, summarise(value), given=True))
            ranks = np.where(np.isnan(value), _NAN, _GIVEN_INF) + number
            self._note(tensor.ref(), value, ranks)
            if tensor.dtype == tf.resource:
                self._stored = min(self._stored, _worst(value, ranks))

    def add_op(self, op: tf.Operation, inputs: Values, outputs: Values) -> None:
        """Note one run of `op`, with its numeric inputs and what it made or wrote."""
        bad = {
            index: self._ranks_of(tensor, value)
            for index, (tensor, value) in enumerate(inputs)
            if not is_finite(value)
        }
        if _uses_container(op):
            for index, ranks in bad.items():
                self._store(op, inputs[index][1], ranks)
        for tensor, value in outputs:
            if is_finite(value):
                continue
            if not bad and _uses_container(op) and (ranks := self._loaded(value)) is not None:
                self._note(tensor.ref(), value, ranks)
                continue
            ranks = _inherited(op, inputs, bad, value)
            # An op that turns a deliberate infinity into a NaN is itself the cause.
            own = ~np.isfinite(value) & (ranks >= np.where(np.isnan(value), _GIVEN_INF, _NONE))
            if own.any():
                described = [f"{t.name}  {summarise(v)}" for t, v in inputs]
                ranks = np.where(own, self._number(Cause(op, summarise(value), described)), ranks)
            severity = np.where(np.isnan(value), _NAN, np.where(value > 0, _PLUS_INF, _MINUS_INF))
            on_purpose = ~own & (ranks >= _GIVEN_INF)
            self._note(
                tensor.ref(), value, np.where(on_purpose, ranks, severity + (ranks & _NUMBER))
            )

    def blame(self, results: Values) -> Cause | None:
        """The cause of the worst of the non-finite values in `results`."""
        bad = [(tensor, value) for tensor, value in results if not is_finite(value)]
        rank = min((_worst(value, self._ranks_of(t, value)) for t, value in bad), default=_NONE)
        return None if rank >= _NONE else self._causes[rank & _NUMBER]

    def _number(self, cause: Cause) -> int:
        self._causes.append(cause)
        return len(self._causes) - 1

    def _note(self, holder: Hashable, value: np.ndarray, ranks: Any) -> None:
        relevant = np.broadcast_to(ranks, value.shape)[~np.isfinite(value)]
        compact = relevant[0] if (relevant == relevant[0]).all() else ranks
        self._ranks.setdefault(_digest(value), {})[holder] = next(self._clock), compact

    def _ranks_of(self, tensor: tf.Tensor, value: np.ndarray) -> Any:
        holders = self._ranks.get(_digest(value), {})
        known = [holders[origin] for origin in self._origins(tensor) if origin in holders]
        return _latest(known or holders.values(), default=_NONE)

    def _store(self, op: tf.Operation, value: np.ndarray, ranks: Any) -> None:
        self._stored = min(self._stored, _worst(value, ranks))
        self._note("stored", value, ranks)
        if op.type.startswith(_UNSTACKS):
            for row, row_ranks in zip(value, np.broadcast_to(ranks, value.shape), strict=True):
                if not is_finite(row):
                    self._note("stored", np.asarray(row), row_ranks)

    def _loaded(self, value: np.ndarray) -> Any:
        """The ranks of a value that came out of a container, whole or as a stack of rows."""
        if holders := self._ranks.get(_digest(value)):
            return holders["stored"][1] if "stored" in holders else _latest(holders.values(), _NONE)
        rows = [np.asarray(row) for row in np.atleast_1d(value)]
        found = [self._ranks.get(_digest(row), {}).get("stored", (0, self._stored)) for row in rows]
        ranks = np.stack([np.broadcast_to(ranks, rows[0].shape) for _, ranks in found])
        return None if self._stored == _NONE else ranks.reshape(value.shape)


def _inherited(op: tf.Operation, inputs: Values, bad: dict[int, Any], output: np.ndarray) -> Any:
    """For each element of `output`, the lowest rank among the inputs that can have reached it."""
    lowest: Any = np.int64(_NONE)
    for index, ranks in bad.items():
        value = inputs[index][1]
        reaching = np.where(np.isfinite(value), _NONE, ranks)
        if op.type in _SELECTS:
            condition = inputs[0][1]
            if op.type == "Select":  # Its condition picks rows.
                condition = condition.reshape(
                    condition.shape + (1,) * (value.ndim - condition.ndim)
                )
            reaching = np.where(condition == (index == 1), reaching, _NONE)
        pairs = zip(reaching.shape[::-1], output.shape[::-1], strict=False)
        if op.type in ("Reshape", "ExpandDims", "Squeeze"):
            reaching = reaching.reshape(output.shape)
        elif op.type not in _ELEMENTWISE or any(a not in (1, b) for a, b in pairs):
            reaching = reaching.min()
        lowest = np.minimum(lowest, reaching)
    return lowest


def _uses_container(op: tf.Operation) -> bool:
    return any(tensor.dtype in (tf.resource, tf.variant) for tensor in (*op.inputs, *op.outputs))


def _worst(value: np.ndarray, ranks: Any) -> int:
    return int(np.where(np.isfinite(value), _NONE, ranks).min())


def _latest(entries: Iterable[tuple[int, Any]], default: int) -> Any:
    return max(entries, key=lambda entry: entry[0], default=(0, default))[1]


def _digest(value: np.ndarray) -> bytes:
    return hashlib.sha256(repr(value.shape).encode() + value.tobytes()).digest()
