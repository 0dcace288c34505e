"""Whether a compiled step and a plain one did the same, to rounding."""

from collections.abc import Sequence

import numpy as np

_OF_THE_CHANGE = 1e-3  # The error allowed, as a share of how far the step moved a value.
_LAST_BITS = 8
_TIMES_THE_NOISE = 10
_NUDGE = 2.0**-13  # Enough to round a probability that is almost 1 another way.


def first_difference(
    before: Sequence[np.ndarray],
    plain: Sequence[np.ndarray],
    compiled: Sequence[np.ndarray],
    nudged: Sequence[np.ndarray] | None = None,
) -> int | None:
    """The position of the first result that differs by more than rounding, if any.

    Args:
        nudged: The plain results from `nudge(before)`. Where a true gradient is about zero, as for
            a bias before a normalisation or a model that has converged, an update is mostly
            rounding. These show how much.
    """
    if nudged is not None:
        moves = zip(nudged, nudge(before), before, strict=True)
        with np.errstate(all="ignore"):
            nudged = [
                after - (start - was) if _is_float(was) and was.shape == after.shape else after
                for after, start, was in moves
            ]
    results = zip(before, plain, compiled, nudged or plain, strict=True)
    return next((i for i, values in enumerate(results) if not _agree(*values)), None)


def nudge(values: Sequence[np.ndarray]) -> list[np.ndarray]:
    """`values`, a little smaller. Whole numbers, which may be counts, are left alone."""
    return [
        np.where(v == np.round(v), v, v * v.dtype.type(1 - _NUDGE)) if _is_float(v) else v
        for v in values
    ]


def _agree(before: np.ndarray, plain: np.ndarray, compiled: np.ndarray, nudged: np.ndarray) -> bool:
    if not _is_float(plain) or plain.shape != compiled.shape:
        return np.array_equal(plain, compiled)
    finite = np.isfinite(plain)
    if not np.array_equal(finite, np.isfinite(compiled)):
        return False

    def distance(other: np.ndarray | float) -> float:
        with np.errstate(all="ignore"):
            gaps = (plain.astype(np.float64) - other)[finite]
            return float(np.linalg.norm(gaps[np.isfinite(gaps)]))

    allowed = _OF_THE_CHANGE * distance(before) + _TIMES_THE_NOISE * distance(nudged)
    return distance(compiled) <= allowed + _LAST_BITS * np.finfo(plain.dtype).eps * distance(0)


def _is_float(value: np.ndarray) -> bool:
    return value.dtype.kind == "f"
