"""The order in which a compiled step runs its ops."""

import graphlib
from collections.abc import Container, Iterable, Iterator

import tensorflow as tf

from monitrain.graph import Fetch, is_write, op_of, walk


def reads_first(fetches: Iterable[Fetch], given: Container[str]) -> Iterator[tf.Operation]:
    """Inputs before their users, and each write as late as can be.

    Where the graph leaves the order open, a session reads a variable as soon as it may.
    """
    sorter: graphlib.TopologicalSorter[tf.Operation] = graphlib.TopologicalSorter()

    def is_needed(op: tf.Operation) -> bool:
        return op.type != "Placeholder" or op.outputs[0].name not in given

    def edges(op: tf.Operation) -> list[tf.Operation]:
        before = [tensor.op for tensor in op.inputs if tensor.name not in given]
        before += filter(is_needed, op.control_inputs)
        sorter.add(op, *before)
        return before

    walk(filter(is_needed, (op_of(fetch) for fetch in fetches if fetch.name not in given)), edges)
    sorter.prepare()
    writes: list[tf.Operation] = []
    while sorter.is_active():
        ready = sorter.get_ready()
        writes += [op for op in ready if is_write(op.type)]
        batch = [op for op in ready if not is_write(op.type)]
        if not batch:
            batch, writes = writes, []
        yield from batch
        sorter.done(*batch)
