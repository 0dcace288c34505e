"""What can be wrong with a step, and the one error that lists it all."""

import dataclasses
import functools
import reprlib
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from monitrain.errors import FeedError
from monitrain.graph import describe, source_line

MAX_SHOWN = 10

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 100


@dataclasses.dataclass(frozen=True)
class Problem:
    """One fault: a sentence that states it, then lines that locate it and give the fix."""

    kind: type["StepRefused"]
    summary: str
    lines: Sequence[str] = ()
    names: tuple[str, ...] = ()
    stock: type[Exception] | None = None  # What stock raises for it.
    op: tf.Operation | None = None

    def __str__(self) -> str:
        return "\n  ".join([self.summary, *self.lines])


class StepRefused(FeedError):
    """Lists problems. `names` are the tensors at fault; `details` is the text less its headline."""

    def __init__(self, headline: str, problems: Sequence[Problem]) -> None:
        self._headline, self.problems = headline, problems
        self.names = tuple(dict.fromkeys(name for problem in problems for name in problem.names))
        self.details = str(problems[0])
        if len(problems) > 1:
            listed = textwrap.indent("\n".join(capped(problems)), "  ")
            self.details = f"{len(problems)} problems.\n{listed}"
        if isinstance(self, tf.errors.InvalidArgumentError):
            op = next((problem.op for problem in problems if problem.op is not None), None)
            node = None if op is None else op.node_def
            tf.errors.InvalidArgumentError.__init__(self, node, op, str(self))
        self.args = (str(self),)

    def __str__(self) -> str:
        return f"{self._headline}: {self.details}"

    def __reduce__(self) -> tuple[Any, ...]:
        problems = [dataclasses.replace(problem, op=None) for problem in self.problems]
        return refusal, (self._headline, problems)


class MissingFeedError(StepRefused, tf.errors.InvalidArgumentError):
    """A step needs a placeholder that nobody feeds."""


class FeedConflictError(StepRefused, RuntimeError):
    """A tensor is fed more than once."""


class FeedValueError(StepRefused, ValueError):
    """A value, key or fetch is invalid, would be corrupted or ignored, or breaks a feed rule."""


def refusal(headline: str, problems: Sequence[Problem]) -> StepRefused:
    """One error that is an instance of each problem's kind, and of what stock raises for it."""
    kinds = {problem.kind for problem in problems}
    stock = {problem.stock for problem in problems}
    ours = tuple(k for k in (MissingFeedError, FeedConflictError, FeedValueError) if k in kinds)
    theirs = tuple(
        base
        for base in (TypeError, OverflowError)
        if any(raised and issubclass(raised, base) for raised in stock)
    )
    return _blend(ours, theirs)(headline, problems)


@functools.cache
def _blend(ours: tuple[type, ...], theirs: tuple[type, ...]) -> type[StepRefused]:
    if len(ours + theirs) == 1:
        return ours[0]
    name = ours[0].__name__ if len(ours) == 1 else FeedError.__name__
    return type(name, ours + theirs, {"__module__": "monitrain"})


def capped(items: Sequence[object], limit: int = MAX_SHOWN) -> list[str]:
    rest = [f"... and {len(items) - limit:,} more"] if len(items) > limit else []
    return [*map(str, items[:limit]), *rest]


def quote(value: object) -> str:
    """A short `repr` of something the user gave."""
    return _short.repr(value)


def spoken(words: Iterable[str]) -> str:
    """`a, b and c`."""
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def origin(op: tf.Operation) -> str:
    line = source_line(op)
    return f"defined at {line}" if line else ""


def introduce(tensor: tf.Tensor) -> str:
    """`x:0  float32[?, 784]  defined at model.py:14`."""
    spec = describe(tensor.dtype, tensor.shape)
    return f"{tensor.name}  {spec}  {origin(tensor.op)}".rstrip()
