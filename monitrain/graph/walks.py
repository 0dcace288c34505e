"""Walks along a graph's edges. All are iterative, and linear in the ops that they reach."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Container, Iterable
from typing import TypeAlias

import tensorflow as tf

from monitrain._tf.graph import control_outputs
from monitrain.graph.ops import BACK_EDGES

Fetch: TypeAlias = tf.Tensor | tf.Operation
Reached: TypeAlias = dict[tf.Operation, tf.Operation | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Signature:
    """What one run feeds and fetches, flat. It hashes by identity, so it is a cheap cache key."""

    feeds: tuple[tf.Tensor, ...]
    fetches: tuple[Fetch, ...]

    @functools.cached_property
    def ops(self) -> Collection[tf.Operation]:
        """The ops that the run executes."""
        return upstream(self.fetches, self.feeds).keys()


def op_of(fetch: Fetch) -> tf.Operation:
    return fetch if isinstance(fetch, tf.Operation) else fetch.op


def walk(
    roots: Iterable[tf.Operation], edges: Callable[[tf.Operation], Iterable[tf.Operation]]
) -> Reached:
    """Map each op reached from `roots`, breadth first, to the op it was reached from."""
    reached: Reached = dict.fromkeys(roots)
    queue = list(reached)
    for op in queue:
        for other in edges(op):
            if other not in reached:
                reached[other] = op
                queue.append(other)
    return reached


def upstream(fetches: Iterable[Fetch], feeds: Iterable[tf.Tensor] = ()) -> Reached:
    """Walk to every op that `fetches` need when `feeds` are fed."""
    fed = {id(tensor): tensor for tensor in feeds}  # A function's tensors cannot be hashed.
    replaced = {tensor.op for tensor in fed.values() if tensor.op.type == "Placeholder"}

    def edges(op: tf.Operation) -> list[tf.Operation]:
        data = [tensor.op for tensor in op.inputs if id(tensor) not in fed]
        return data + [other for other in op.control_inputs if other not in replaced]

    return walk((op_of(fetch) for fetch in fetches if id(fetch) not in fed), edges)


def downstream(
    roots: Iterable[Fetch],
    within: Container[tf.Operation] | None = None,
    *,
    feeds: Iterable[tf.Tensor] = (),
    control: bool = True,
) -> Reached:
    """Walk to every op that follows from `roots`.

    Args:
        roots: An op counts as reached itself. A tensor stands for the ops that read it.
        within: The walk enters only these ops. None allows all.
        feeds: Tensors that do not pass on their op's result, because they are fed.
        control: Whether to follow control dependencies as well as values.
    """
    fed = set(map(id, feeds))

    def allowed(ops: Iterable[tf.Operation]) -> list[tf.Operation]:
        return [op for op in ops if within is None or op in within]

    def edges(op: tf.Operation) -> list[tf.Operation]:
        users = [user for t in op.outputs if id(t) not in fed for user in t.consumers()]
        return allowed(users + control_outputs(op) if control else users)

    first = ([r] if isinstance(r, tf.Operation) else allowed(r.consumers()) for r in roots)
    return walk((op for ops in first for op in ops), edges)


def consumers(op: tf.Operation) -> list[tf.Operation]:
    """The ops that read an output of `op`."""
    return [user for tensor in op.outputs for user in tensor.consumers()]


def predecessors(op: tf.Operation) -> list[tf.Operation]:
    """The ops that `op` waits for, by value or by control dependency."""
    return [tensor.op for tensor in op.inputs] + op.control_inputs


def successors(op: tf.Operation) -> list[tf.Operation]:
    """The ops that wait for `op`, by value or by control dependency."""
    return consumers(op) + control_outputs(op)


def in_run_order(ops: Iterable[tf.Operation]) -> list[tf.Operation]:
    """`ops`, each after those it waits for, a v1 loop's back edges aside. A valid order is kept."""
    unseen = dict.fromkeys(ops)
    ordered = []
    pending = [(op, False) for op in reversed(unseen)]
    while pending:
        op, is_ready = pending.pop()
        if is_ready:
            ordered.append(op)
        elif op in unseen:
            del unseen[op]
            pending.append((op, True))
            pending += [(o, False) for o in predecessors(op) if o.type not in BACK_EDGES]
    return ordered
