"""Tells the parts of a graph that belong to a training step from those of other towers."""

import functools
from collections.abc import Collection, Iterable, Sequence

import tensorflow as tf

from monitrain._tf.graph import is_stateful
from monitrain.graph import (
    PLACEHOLDERS,
    Fetch,
    consumers,
    downstream,
    is_input,
    is_optimizer_update,
    op_of,
    plain_variables,
    successors,
    upstream,
    walk,
    writers,
)

_FEEDABLE = PLACEHOLDERS | {"PlaceholderWithDefault"}


class Step:
    """The ops of one training step, within their graph. Each question takes linear time."""

    def __init__(self, fetches: Sequence[Fetch], feeds: Sequence[tf.Tensor]) -> None:
        self.graph = fetches[0].graph
        self.feeds = set(tf.nest.flatten(list(feeds), expand_composites=True))
        self.ops = upstream(map(self.graph.as_graph_element, fetches), self.feeds)
        self.writers = [(variable, writers(variable)) for variable in plain_variables(self.graph)]

    def runs_any(self, ops: Iterable[tf.Operation]) -> bool:
        return any(op in self.ops for op in ops)

    def reads(self, variable: tf.Variable) -> list[tf.Operation]:
        return [op for op in variable.op.outputs[0].consumers() if op in self.ops]

    @functools.cached_property
    def changing(self) -> Collection[tf.Operation]:
        """The ops whose results can differ from one step to the next."""
        sources = [op for op in self.ops if is_stateful(op) or op.type in _FEEDABLE]
        return downstream([*sources, *map(op_of, self.feeds)], control=False)

    def own(self, writes: Collection[tf.Operation]) -> list[tf.Operation]:
        """Those of `writes`, none of which the step runs, that belong to its forward pass.

        The others need an input that the step lacks, record the statistics of a forward pass that
        it does not run, or are part of another train op.
        """
        if not writes:
            return []
        extra = self._beyond(writes)
        batch = [op for op in self.graph.get_operations() if _is_batch(op)]
        from_batch = downstream(
            [*batch, *(t.op for t in self.feeds if t.shape.rank != 0)], control=False
        )
        after_writes = downstream(writes, control=False)

        def is_foreign(op: tf.Operation) -> bool:
            if _needs_input(op):
                return True
            if op not in from_batch or op in after_writes:
                return False
            return op.type.startswith("FusedBatchNorm") or any(
                user not in extra and user not in self.ops for user in consumers(op)
            )

        foreign = downstream(filter(is_foreign, extra), within=extra)
        taken = self._other_train_ops()
        return [write for write in writes if write not in foreign and write not in taken]

    def could_run(self, writes: Collection[tf.Operation]) -> list[tf.Operation]:
        """Those of `writes` that need no input beyond the step's, and that no train op runs."""
        extra = self._beyond(writes)
        unfed = downstream(filter(_needs_input, extra), within=extra)
        taken = self._other_train_ops() if writes else ()
        return [write for write in writes if write not in unfed and write not in taken]

    def dormant(self, writes: Collection[tf.Operation]) -> Collection[tf.Operation]:
        """Ops that Keras 2 switches off, because its learning phase is not fed."""
        phases = [op for op in self.ops if op.name.endswith("keras_learning_phase")]
        switches = walk(phases, lambda op: [u for u in consumers(op) if _gives_bool(u)])
        extra = self._beyond(writes)
        switched = (user for op in switches for user in consumers(op) if user in extra)
        return downstream(switched, within=extra)

    def fetch_for(self, write: tf.Operation) -> tf.Operation | None:
        """The op that runs `write`: itself, or the end of the v1 cond that it is in."""
        fetchable = self.graph.is_fetchable
        inside = walk([write], lambda op: () if fetchable(op) else successors(op))
        return next(filter(fetchable, inside), None)

    def _beyond(self, writes: Iterable[tf.Operation]) -> dict[tf.Operation, None]:
        """What running `writes` would add to the step."""
        return dict.fromkeys(op for op in upstream(writes, self.feeds) if op not in self.ops)

    def _other_train_ops(self) -> Collection[tf.Operation]:
        applied = [
            write
            for variable, writes in self.writers
            for write in writes
            if variable.trainable and write not in self.ops
            if is_optimizer_update(write.type)
        ]
        return upstream(downstream(applied))


def _needs_input(op: tf.Operation) -> bool:
    return op.type == "Placeholder" or is_input(op.type)


def _is_batch(op: tf.Operation) -> bool:
    if op.type in _FEEDABLE:
        return op.outputs[0].shape.rank != 0 and op.outputs[0].dtype != tf.bool
    return is_input(op.type)


def _gives_bool(op: tf.Operation) -> bool:
    return any(tensor.dtype == tf.bool for tensor in op.outputs)
