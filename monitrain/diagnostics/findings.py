"""What an examination of a training step reports."""

import dataclasses
from collections.abc import Collection

import tensorflow as tf

_LISTED = 6


@dataclasses.dataclass(frozen=True)
class Findings:
    """What is wrong with a training step.

    Attributes:
        updates: State updates that the train op forgets; run them with it.
        errors: Mistakes whose mending would be a guess.
        notes: What `updates` mends, the updates that are left alone, and the trainable variables
            that get no gradient.
    """

    updates: list[tf.Operation] = dataclasses.field(default_factory=list)
    errors: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)


def listing(names: Collection[str]) -> str:
    """The first few of `names`, and how many more there are."""
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(list(names)[:_LISTED]) + more
