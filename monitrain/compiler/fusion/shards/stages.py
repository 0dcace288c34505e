"""Divides a run into three: what the shards need, the shards, and what follows from them.

A session's kernels all share one pool of threads. So the shards, which have no state, run in a
session of their own, and arrays pass between the two without being copied.
"""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

import tensorflow as tf

from monitrain._tf import rewiring
from monitrain._tf.graph import is_stateful
from monitrain.compiler.draft import Draft, is_unseeded, keeps_numbers
from monitrain.compiler.fusion.branches import Branches
from monitrain.compiler.fusion.shards.division import Division
from monitrain.compiler.fusion.units import in_loops, in_units
from monitrain.graph import (
    MERGES,
    Fetch,
    downstream,
    in_run_order,
    is_handle,
    may_wait,
    op_of,
    predecessors,
    upstream,
    walk,
)


class NotStagedError(Exception):
    """Something would have to pass between the stages that no array can stand for."""


@dataclasses.dataclass(frozen=True)
class Stage:
    """One of the runs that make up a step.

    Attributes:
        feeds: Its placeholders, each with the feed or the earlier fetch that it stands for.
        in_shards: Whether it belongs in the shards' session.
    """

    feeds: dict[tf.Tensor, tf.Tensor]
    fetches: list[Fetch]
    in_shards: bool = False


def kept_in_session(ops: Collection[tf.Operation]) -> set[tf.Operation]:
    """Those of `ops` that the shards' session cannot run, or that no stage may end amid."""
    units = in_units(ops)
    conditional = {op_of(part) for part in Branches(units).conditional}
    merges = (op for op in ops if op.type in MERGES)
    return {*filter(_has_state, ops), *in_loops(units), *conditional, *merges}


def _has_state(op: tf.Operation) -> bool:
    tensors = (*op.inputs, *op.outputs)
    is_opaque = any(is_handle(t) or t.dtype == tf.variant for t in tensors)
    return is_opaque or may_wait(op.type) or (is_stateful(op) and not is_unseeded(op))


def in_stages(draft: Draft, division: Division, anchored: set[tf.Operation]) -> list[Stage]:
    """Cut the edges of `draft` between its stages. Its graph must be the default.

    Args:
        anchored: The ops that must stay in the user's session, besides the division's.
    """
    ops = in_run_order(draft.ops())
    needed = set(ops)
    anchors = kept_in_session(ops) | (needed & (anchored | division.anchored))
    late = downstream(anchors & downstream(division.entries, needed).keys(), needed, control=False)
    roots = (op for op in division.exits if op in needed and op not in late)
    reached = walk(roots, lambda op: [o for o in predecessors(op) if o not in late])
    seeded = (op for op in ops if keeps_numbers(op) and op.control_inputs)
    first = upstream([*(anchors & reached.keys()), *seeded])
    stage = {op: 0 if op in first else 1 if op in reached else 2 for op in ops}
    if any(keeps_numbers(op) and op.control_inputs for op in late):
        raise NotStagedError
    cutter = _Cutter(draft, stage, Branches(in_units(ops)).conditional)
    for op in ops:
        if stage[op]:
            cutter.cut_edges_to(op)
    return cutter.stages()


class _Cutter:
    def __init__(
        self, draft: Draft, stage: dict[tf.Operation, int], conditional: Collection[Fetch]
    ) -> None:
        self._draft, self._stage, self._conditional = draft, stage, conditional
        self._fetches: list[dict[Fetch, None]] = [{}, {}, {}]
        self._stand_ins: dict[tuple[tf.Tensor, int], tf.Tensor] = {}
        self._sources = {feed: feed for feed in draft.feeds}
        # The ops of the last stage that each op of the shards waited for, directly or not.
        self._skipped: dict[tf.Operation, frozenset[tf.Operation]] = {}
        for fetch in draft.fetches:
            self._fetches[stage[op_of(fetch)]][fetch] = None

    def cut_edges_to(self, op: tf.Operation) -> None:
        own, stage = self._stage[op], self._stage
        if own == 1:
            later = [other for other in op.control_inputs if stage[other] == 2]
            self._skipped[op] = frozenset(later).union(*self._skipped_by(predecessors(op)))
        for place, tensor in enumerate(op.inputs):
            if stage[tensor.op] < own and not _is_repeatable(tensor.op, own):
                passed = self._stand_in(tensor, own)
                # A session connects a seeded op to its inputs only after it has placed the feeds.
                rewiring.set_input(op, place, tf.identity(passed) if keeps_numbers(op) else passed)
        apart = [other for other in op.control_inputs if stage[other] != own]
        for other in apart:
            if other in self._conditional:
                raise NotStagedError
            if other.type != "Placeholder":
                self._fetches[stage[other]][other] = None
        if apart:
            kept = [other for other in op.control_inputs if stage[other] == own]
            inherited = frozenset().union(*self._skipped_by(apart)) if own == 2 else ()
            rewiring.set_control_inputs(op, [*kept, *_in_order(inherited)])

    def stages(self) -> list[Stage]:
        found = []
        for number, fetches in enumerate(self._fetches):
            read = (op.outputs[0] for op in upstream(fetches) if op.type == "Placeholder")
            feeds = {tensor: self._sources[tensor] for tensor in read if tensor in self._sources}
            found += [Stage(feeds, list(fetches), in_shards=number == 1)] * bool(fetches)
        return found

    def _stand_in(self, tensor: tf.Tensor, reader: int) -> tf.Tensor:
        if (tensor, reader) not in self._stand_ins:
            kind = tensor.dtype
            is_array = kind.is_floating or kind.is_integer or kind in (tf.bool, tf.string)
            if is_handle(tensor) or not is_array or tensor in self._conditional:
                raise NotStagedError
            self._fetches[self._stage[tensor.op]][tensor] = None
            stand_in = tf.compat.v1.placeholder(kind, tensor.shape, name="monitrain_passed")
            self._sources[stand_in] = tensor
            if reader == 2 and (skipped := self._skipped.get(tensor.op)):
                with tf.control_dependencies(_in_order(skipped)):
                    stand_in = tf.identity(stand_in)
            self._stand_ins[tensor, reader] = stand_in
        return self._stand_ins[tensor, reader]

    def _skipped_by(self, ops: Iterable[tf.Operation]) -> set[frozenset[tf.Operation]]:
        return {self._skipped[op] for op in ops if op in self._skipped}


def _is_repeatable(op: tf.Operation, stage: int) -> bool:
    """Whether a later stage can just as well run `op` again: it is a constant, a feed or a name."""
    if op.control_inputs:
        return False
    if op.type in ("Const", "Placeholder"):
        return True
    if op.type == "Identity":
        op = op.inputs[0].op
    return stage == 2 and not op.inputs and any(map(is_handle, op.outputs))


def _in_order(ops: Iterable[tf.Operation]) -> Sequence[tf.Operation]:
    return sorted(ops, key=lambda op: op.name)
