"""Builds the fused form of a run."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection

import tensorflow as tf

from monitrain._tf import rewiring
from monitrain._tf.graph import is_stateful
from monitrain.compiler import passes
from monitrain.compiler.core import Core
from monitrain.compiler.draft import Draft, is_unseeded
from monitrain.compiler.fusion.arrays import NotFixedError
from monitrain.compiler.fusion.branches import Flags
from monitrain.compiler.fusion.calls import Functions, call_regions
from monitrain.compiler.fusion.fixed_copy import FixedCopy
from monitrain.compiler.fusion.loops import can_unroll
from monitrain.compiler.fusion.noise import draw_faster
from monitrain.compiler.fusion.payoff import Estimate
from monitrain.compiler.fusion.products import join_products
from monitrain.compiler.fusion.regions import VIEWS, find_regions
from monitrain.compiler.fusion.shards import divide
from monitrain.compiler.fusion.shards.stages import NotStagedError, Stage, in_stages
from monitrain.compiler.fusion.units import in_loops, in_units
from monitrain.compiler.step import Shapes
from monitrain.graph import (
    CARRIERS,
    Fetch,
    Frames,
    Signature,
    affected_by,
    changes_state,
    consumers,
    lasts_one_run,
    predecessors,
    upstream,
    walk,
)


def fused_draft(
    run: Signature,
    core: Core,
    shapes: Shapes,
    flags: Flags,
    work: passes.Work,
    functions: Functions,
    estimate: Estimate,
) -> tuple[Draft, list[Stage]] | None:
    """A draft of `run` for `shapes` and `flags` alone, with `work` done. None if no faster."""
    verbatim = passes.tied_to_random_ops(run) | set(affected_by(core.updates, run.ops))
    draft = _fixed_draft(run, core, shapes, flags, verbatim)
    places = [run.fetches.index(fetch) for fetch in core.run.fetches]

    def results() -> list[Fetch]:
        return [draft.fetches[place] for place in places]

    def copies(ops: Collection[tf.Operation]) -> set[tf.Operation]:
        return {copy for op in ops for copy in draft.copies_of(op)}

    def pinned() -> set[tf.Operation]:
        return copies(verbatim) | _readers(copies(core.changed_early))

    division = divide(draft, results(), pinned(), estimate.shards)
    if not (division or estimate.pays_whole):
        return None
    passes.apply(work, draft)
    fixed, untouched = copies(verbatim), pinned() | (division.borders() if division else set())

    def free_ops() -> set[tf.Operation]:
        ops = upstream(results())
        return ops.keys() - untouched - in_loops(in_units(ops))

    with draft.graph.as_default():
        _open_log_softmax(draft, free_ops())
        unfused = set(upstream(results()))
        join_products(draft, free_ops)
        call_regions(draft, find_regions(upstream(results()), results(), untouched), functions)
        draw_faster(draft, set(draft.ops()) - in_loops(in_units(draft.ops())) - fixed, functions)
        if not division and unfused == set(upstream(results())):
            return None
        # What hooks fetch is fused apart, so that it changes no bit of what is trained or kept.
        kept = upstream([*results(), *filter(changes_state, draft.ops())])
        others = [op for op in draft.ops() if op not in kept]
        call_regions(draft, find_regions(others, draft.fetches, untouched), functions)
        _update_last(draft, run, core)
        # A fetch may have turned out to be a feed, or another fetch.
        draft.fetches = [tf.identity(f) if isinstance(f, tf.Tensor) else f for f in draft.fetches]
        if not division:
            return draft, [Stage({feed: feed for feed in draft.feeds}, draft.fetches)]
        try:
            return draft, in_stages(draft, division, pinned())
        except NotStagedError:
            whole = dataclasses.replace(estimate, shards=1)
            return fused_draft(run, core, shapes, flags, work, functions, whole)


def _fixed_draft(
    run: Signature, core: Core, shapes: Shapes, flags: Flags, verbatim: Collection[tf.Operation]
) -> Draft:
    def draft(unrolled: Collection[tf.Operation]) -> Draft:
        copier = functools.partial(FixedCopy, verbatim=verbatim, unrolled=unrolled, flags=flags)
        return Draft(next(iter(run.ops)).graph, run, shapes, copier)

    if can_unroll(core.run):
        looped = in_loops(u for u in in_units(run.ops) if any(op in core.run.ops for op in u))
        arrays = {t.op for op in looped for t in op.inputs if lasts_one_run(t.op.type)}
        if looped.isdisjoint(verbatim):
            with contextlib.suppress(NotFixedError):
                return draft(looped | arrays)
    return draft(())


def _open_log_softmax(draft: Draft, ops: Collection[tf.Operation]) -> None:
    """Write each out, so that its loss and its gradient share the sums, and it is never stored."""
    for op in ops:
        if op.type == "LogSoftmax" and op.outputs[0].shape.is_fully_defined():
            with draft.beside(op):
                shifted = op.inputs[0] - tf.reduce_max(op.inputs[0], -1, keepdims=True)
                total = tf.reduce_sum(tf.exp(shifted), -1, keepdims=True)
                draft.replace(op, [shifted - tf.math.log(total)])


def _readers(variables: Collection[tf.Operation]) -> set[tf.Operation]:
    """The ops that may read the very memory of `variables`. Later, they would find other values."""

    def onward(op: tf.Operation) -> list[tf.Operation]:
        shares = op in variables or op.type in VIEWS | CARRIERS or changes_state(op)
        return consumers(op) if shares else []

    return {op for op in walk(variables, onward) if not _ignores_averages(op)}


def _ignores_averages(op: tf.Operation) -> bool:
    """A batch norm in training is given its moving averages, but reads them only to update them."""
    is_training = op.type == "FusedBatchNormV3" and op.get_attr("is_training")
    return is_training and op.get_attr("exponential_avg_factor") == 1


def _update_last(draft: Draft, run: Signature, core: Core) -> None:
    """Make the updates wait for all else, as a weight may now be read later than it was.

    An op with an effect also runs, even if only the shape of its result was needed.
    """
    updates = [copy for op in core.updates for copy in draft.copies_of(op)]
    effects = [op for op in run.ops if is_stateful(op) and not lasts_one_run(op.type)]
    effects = [op for op in effects if not is_unseeded(op)]
    ops = upstream([*draft.fetches, *(copy for op in effects for copy in draft.copies_of(op))])
    frames, after = Frames(), set(affected_by(updates, ops))
    before = {op for op in ops if op not in after and frames.enter_of(op) is None}
    last = before.difference(*map(predecessors, before))
    with tf.control_dependencies([op for op in last if op.inputs or is_stateful(op)]):
        barrier = tf.raw_ops.ControlTrigger()  # It runs even if some are in a branch not taken.
    for op in updates:
        rewiring.add_control_input(op, barrier)
    draft.fetches.append(barrier)
