"""Gives each core its own shard of the batch, on kernels of one thread.

A kernel that spreads over the cores wakes them, waits for the slowest, and reads what another core
has just written. A core that takes one shard through the whole model does none of that.
"""

from collections.abc import Sequence

import tensorflow as tf

from monitrain.compiler.backends.xla.ops import names
from monitrain.compiler.draft import Draft
from monitrain.compiler.fusion.shards.division import Division
from monitrain.compiler.fusion.shards.layout import choose_ways, extend_ways
from monitrain.compiler.fusion.shards.rules import elements, has_rule, is_product
from monitrain.compiler.fusion.shards.stages import kept_in_session
from monitrain.graph import Fetch, downstream, in_run_order, is_call, upstream

_SMALL = 16_384  # Elements, which any kernel does on one thread.
# These have no shards, but take only as long as their reads and writes.
_LINEAR = names(
    """
    Gather GatherV2 GatherNd ScatterNd UnsortedSegmentSum DynamicStitch Cumsum MatrixBandPart
    ReverseSequence SpaceToBatchND BatchToSpaceND
    """
)
_MOST_WHOLE = 0.1  # Of what the shards read and write. The other cores may have to wait for it.


def divide(
    draft: Draft, results: Sequence[Fetch], anchored: set[tf.Operation], count: int
) -> Division | None:
    """Divide the ops that `results` need into `count` shards, unless too many would stay whole.

    Args:
        anchored: The ops that must stay as they are, in the user's session.
    """
    if count < 2:
        return None
    core, every_op = upstream(results), in_run_order(draft.ops())
    ops = in_run_order(core)
    anchored = anchored | kept_in_session(every_op) | set(filter(_may_use_all_cores, every_op))
    ways = choose_ways(ops, anchored, count)
    needed, after = upstream(ways), downstream(ways, control=False)
    between = needed.keys() & after.keys()
    whole = [op for op in ops if op not in ways and (op in between or is_product(op))]
    if sum(map(elements, whole)) >= _MOST_WHOLE * sum(map(elements, ways)):
        return None
    others = [op for op in every_op if op not in core and op not in anchored]
    with draft.graph.as_default():
        return Division(draft, extend_ways(ways, others, count), count, anchored)


def _may_use_all_cores(op: tf.Operation) -> bool:
    """Whether `op` is large and of unknown cost, so that one thread might be slow for it."""
    is_known = has_rule(op) or not op.inputs or op.type in _LINEAR or "Random" in op.type
    is_sized = all(tensor.shape.is_fully_defined() for tensor in (*op.inputs[:2], *op.outputs[:1]))
    return is_call(op) or not (is_sized and (is_known or elements(op) <= _SMALL))
