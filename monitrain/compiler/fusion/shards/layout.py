"""Chooses which ops of a run are done in shards, and in which way."""

from collections.abc import Collection, Sequence

import tensorflow as tf

from monitrain.compiler.fusion.shards.rules import Cut, Way, elements, way_of
from monitrain.graph import VARIABLES, downstream, predecessors, successors, upstream

ADDITIONS = ("Add", "AddV2", "AddN")
# The input that holds the examples, for the ops that are worth starting to divide at.
PRODUCTS = dict.fromkeys(["MatMul", "Conv2D", "Conv3D", "DepthwiseConv2dNative"], 0)
PRODUCTS |= {"BatchMatMul": 0, "BatchMatMulV2": 0, "Einsum": 0, "Conv2DBackpropInput": 2}
_LEAST_ELEMENTS = 4096  # A smaller op is as quick to do whole and then divide.


def choose_ways(
    ops: Sequence[tf.Operation], anchored: Collection[tf.Operation], count: int
) -> dict[tf.Operation, Way]:
    """The way for each op that is done in `count` shards.

    Args:
        ops: In run order.
        anchored: The ops that only the user's session can run. What reads one that itself follows
            from a shard is left whole.
    """
    sources = (op for op in ops if op.type == "Placeholder" or op in anchored)
    weights = downstream(op for op in ops if op.type in VARIABLES).keys() & set(anchored)
    varying = downstream({*sources, *filter(_draws, ops)} - weights, control=False)
    ways: dict[tf.Operation, Way] = {}
    after: set[tf.Operation] = set()
    left = set()
    for op in ops:
        if any(other in after for other in predecessors(op)):
            after.add(op)
        if (op in anchored and op in after) or any(t.op in left for t in op.inputs):
            left.add(op)
        elif op not in anchored:
            way = _following(op, ways, count)
            if not way and op.type in PRODUCTS:
                examples = op.inputs[PRODUCTS[op.type]]
                if examples.op in varying and not op.node_def.attr["transpose_a"].b:
                    way = way_of(op, examples, Cut(0), count)
            if way:
                ways[op] = way
                after.add(op)
    within = set(ops)
    for op in reversed(ops):
        is_open = not (op in ways or op in left or op in anchored)
        if is_open and (way := _leading(op, ways, within, count)):
            ways[op] = way
    return {op: ways[op] for op in ops if op in ways}


def extend_ways(
    ways: dict[tf.Operation, Way], ops: Sequence[tf.Operation], count: int
) -> dict[tf.Operation, Way]:
    """`ways`, and a way for each of `ops` that can go on from them, such as a logged loss.

    None needs an op that `ways` do not, so they change nothing about where the others run.
    """
    ways, at_hand = dict(ways), set(upstream(ways))
    for op in ops:
        if at_hand.issuperset(predecessors(op)):
            at_hand.add(op)
            if way := _following(op, ways, count):
                ways[op] = way
    return ways


def _draws(op: tf.Operation) -> bool:
    return "Random" in op.type


def _following(op: tf.Operation, ways: dict[tf.Operation, Way], count: int) -> Way | None:
    """A way that takes the largest divided input as it is."""
    given = {t: ways[t.op].outputs[t.value_index] for t in op.inputs if t.op in ways}
    for tensor in sorted(given, key=lambda t: -(t.shape.num_elements() or 0)):
        if (cut := given[tensor]) and (way := way_of(op, tensor, cut, count)):
            return way
    is_sum = op.type in ADDITIONS and all(t.shape.is_fully_defined() for t in op.inputs)
    is_sum = is_sum and len({tuple(t.shape.as_list()) for t in op.inputs}) == 1
    if is_sum and not any(given.values()) and any(is_partial(t, ways) for t in given):
        return Way((None,) * len(op.inputs), (None,))  # Each shard adds up its own terms.
    return None


def is_partial(tensor: tf.Tensor, ways: dict[tf.Operation, Way]) -> bool:
    """Whether the shards each hold one term of `tensor`."""
    way = ways.get(tensor.op)
    return bool(way and not way.outputs[tensor.value_index] and "BatchNorm" not in tensor.op.type)


def _leading(
    op: tf.Operation, ways: dict[tf.Operation, Way], ops: Collection[tf.Operation], count: int
) -> Way | None:
    """A way that gives all the readers of `op` what they take."""
    readers = [user for user in successors(op) if user in ops]
    if not all(user in ways and op not in user.control_inputs for user in readers):
        return None
    wanted = {
        (tensor, cut)
        for user in readers
        for tensor, cut in zip(user.inputs, ways[user].inputs, strict=True)
        if tensor.op is op
    }
    if not wanted or not all(cut for _, cut in wanted):
        return None
    tensor, cut = min(wanted, key=lambda pair: pair[0].value_index)
    way = cut and way_of(op, tensor, cut, count)
    if way and all(way.outputs[t.value_index] == c for t, c in wanted):
        return way if elements(op) >= _LEAST_ELEMENTS else None
    return None
