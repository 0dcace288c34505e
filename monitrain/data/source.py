"""`Source`: the one interface through which every kind of data is read."""

import abc
import dataclasses
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.data.batches import Batch, label
from monitrain.errors import CheckpointError, UsageError, unknown_name

logger = logging.getLogger("monitrain")

STATE_VERSION = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """How many passes to make, which share of the data to take, and what messages call it."""

    epochs: int | None
    worker: int
    workers: int
    role: str

    def __post_init__(self) -> None:
        if not 0 <= self.worker < self.workers:
            raise UsageError(f"There is no share {self.worker} of {self.workers} of {self.role}.")

    def allows(self, epoch: int) -> bool:
        return self.epochs is None or epoch < self.epochs


def same_kind(state: Mapping[str, Any], kind: str, role: str) -> bool:
    """Whether `state` is a position in data of this kind; warn if it is not."""
    if state["version"] > STATE_VERSION:
        raise CheckpointError(
            f"The position in the {role} was saved by a newer monitrain, in format "
            f"{state['version']}. Upgrade monitrain to resume this run."
        )
    if state["kind"] != kind:
        logger.warning(
            f"The {role} came from {state['kind']} and now comes from {kind}, "
            f"so epoch {state['epoch'] + 1} starts again."
        )
    return bool(state["kind"] == kind)


class Source(abc.ABC):
    """Batches that can be looked at before they are consumed. Only `advance` moves the position.

    Attributes:
        consumed: How many batches were consumed, before a resume included.
        rewindable: Whether the data can be read more than once.
        endless: Whether one pass is known never to end.
        waiting: Whether the user's code is making a batch now. The position is safe to save.
        arrays: The whole columns, if the data is arrays.
    """

    kind: str
    rewindable = True
    endless = False
    waiting = False
    arrays: Mapping[Any, Any] | None = None

    def __init__(self, plan: Plan) -> None:
        self.consumed = 0
        self._plan = plan
        self._names: tuple[str, ...] | None = None
        self._required: tuple[str, ...] = ()

    def bind(self, names: Sequence[str], *, required: Iterable[str]) -> None:
        """Give the model's input names, in order. Every batch is checked against them."""
        self._names, self._required = tuple(names), tuple(required)
        if self.arrays is not None:
            self._check_columns(self.arrays.keys())

    @abc.abstractmethod
    def peek(self, n: int) -> list[Batch]:
        """The next `n` batches, or those before the end or an error. An error next is raised."""

    @abc.abstractmethod
    def fill(self, buffers: Mapping[Any, np.ndarray], n: int) -> int:
        """Write up to `n` of the next batches to the rows of `buffers`, and return how many.

        It stops before the end, an error, another shape, or a value that the cast would change.
        """

    @abc.abstractmethod
    def advance(self, n: int) -> None:
        """Consume the next `n` batches."""

    @property
    @abc.abstractmethod
    def epoch(self) -> float:
        """Progress in epochs; a whole number while the length of an epoch is unknown."""

    @property
    @abc.abstractmethod
    def total_batches(self) -> int | None:
        """What `consumed` will be at the end, where that is known."""

    @property
    @abc.abstractmethod
    def finished_epochs(self) -> bool:
        """Whether all the epochs asked for were consumed, as opposed to the data running dry."""

    @property
    def inexact(self) -> str | None:
        """Which part of the data cannot resume exactly, and why."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """The position of the consumed batches, as JSON whose leaves may also be bytes."""
        common = {"version": STATE_VERSION, "kind": self.kind, "consumed": self.consumed}
        return common | self._state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if same_kind(state, self.kind, self._plan.role):
            self._restore(state)
        else:
            self._start_epoch(state["epoch"])
        self.consumed = state.get("consumed", 0)

    def facts(self) -> dict[str, Any]:
        """Those of `input_shape`, `num_classes` (a function) and `specs` that the data tells."""
        specs = {key: spec for key, spec in self._specs().items() if spec is not None}
        if not specs:
            return {}
        shape = specs.get("x", next(iter(specs.values()))).shape
        known = {"input_shape": tuple(shape.as_list()[1:])} if shape.rank else {}
        return {"specs": specs, **known}

    @abc.abstractmethod
    def close(self) -> None:
        """Free threads, sessions and memory."""

    @abc.abstractmethod
    def _specs(self) -> Mapping[Any, tf.TypeSpec | None]: ...

    @abc.abstractmethod
    def _state(self) -> dict[str, Any]:
        """The position, with the number of finished epochs under "epoch"."""

    @abc.abstractmethod
    def _restore(self, state: Mapping[str, Any]) -> None: ...

    @abc.abstractmethod
    def _start_epoch(self, epoch: int) -> None: ...

    def _check_columns(self, columns: Collection[Any], where: str = "The") -> None:
        if self._names is None:
            return
        unknown = [key for key in columns if key not in self._names]
        missing = [name for name in self._required if name not in columns]
        if unknown or missing:
            problems = [unknown_name("input", label(key), self._names) for key in unknown]
            if missing:
                problems.append(
                    f"It has no {', '.join(map(repr, missing))}, which the model needs; "
                    f"it has {', '.join(repr(label(key)) for key in columns) or 'nothing'}."
                )
            title = f"{where} {self._plan.role} does not match the model's inputs."
            raise UsageError("\n  ".join([title, *problems]))
