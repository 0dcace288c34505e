"""`Core`: the part of a run that decides how it is rewritten, whatever hooks fetch besides."""

import dataclasses
from collections.abc import Collection

import tensorflow as tf

from monitrain.graph import (
    Fetch,
    Signature,
    changes_state,
    downstream,
    is_optimizer_update,
    op_of,
    state_written,
    upstream,
    variable_ops,
)


@dataclasses.dataclass(frozen=True)
class Core:
    """The fetches of a run that train, or all of them if none does.

    Attributes:
        updates: The ops that change weights, and the other writes that those do not wait for.
        changed_early: The variables that change before the updates, such as moving averages.
    """

    run: Signature
    updates: Collection[tf.Operation]
    changed_early: Collection[tf.Operation]

    @classmethod
    def of(cls, run: Signature, training: Collection[Fetch] = ()) -> "Core":
        """The core of `run`. `training` has the fetches of the training step, where known."""
        trainable = op_of(run.fetches[0]).graph.get_collection("trainable_variables")
        weights = {op for v in trainable if isinstance(v, tf.Variable) for op in variable_ops(v)}
        writes = list(filter(changes_state, run.ops))
        learning = [
            op for op in writes if is_optimizer_update(op.type) or weights & state_written([op])
        ]
        after = downstream(learning, run.ops)
        roots = [fetch for fetch in run.fetches if fetch in training]
        roots = roots or [fetch for fetch in run.fetches if op_of(fetch) in after]
        core = Signature(run.feeds, tuple(roots)) if roots else run
        early = upstream(learning, run.feeds).keys() - after.keys()
        updates = [op for op in writes if op in core.ops and op not in early]
        return cls(core, updates, state_written(early.intersection(writes)))
