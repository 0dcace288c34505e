"""The parts of a flat step: values, and the nodes that compute them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf


@dataclasses.dataclass(eq=False)
class Value:
    """One computation of `tensor`. A function that is called twice gives two.

    Attributes:
        varies: Whether it can change from step to step.
        fed: Its value, if that is known without running anything, as `training`'s is.
        is_variable: Whether it stands for a variable itself, and not for what that holds.
        is_padded: Whether it is a list of distinct rows, which XLA pads with -1.
    """

    tensor: tf.Tensor
    varies: bool
    fed: np.ndarray | None = None
    is_variable: bool = False
    is_padded: bool = False


Guard: TypeAlias = Mapping[Value, bool]  # What some conditions must be for a branch to be taken.


@dataclasses.dataclass(eq=False)
class Node:
    """One execution of `op`.

    Attributes:
        kind: The op's type, but that the use of a reference variable has the type that does the
            same to a resource variable. A "Merge" takes a condition and one value for each case.
        guard: Both branches of a cond are computed. Only while this holds does the node count.
    """

    op: tf.Operation
    kind: str
    inputs: list[Value]
    outputs: list[Value]
    guard: Guard

    @classmethod
    def of(cls, op: tf.Operation, varying: Sequence[bool]) -> "Node":
        """An op by itself, outside any flat step, given which of its inputs vary."""
        return cls(op, op.type, list(map(Value, op.inputs, varying)), [], {})


Finding: TypeAlias = tuple[tf.Operation, str]  # An op, and the rest of a sentence about it.
