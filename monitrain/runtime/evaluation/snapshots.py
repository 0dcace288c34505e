"""Puts back the variables and tables that an evaluation changes."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain.graph import REF_VARIABLES, VARIABLES, is_table


def can_copy(state: tf.Operation) -> bool:
    return state.type in VARIABLES or (is_table(state.type) and "Mutable" in state.type)


class Snapshots:
    """Reads and sets the values of some state. Make it while the graph is open."""

    def __init__(self, states: Iterable[tf.Operation]) -> None:
        self._reads: list[tf.Tensor] = []
        self._feeds: list[tf.Tensor] = []
        self._writes: list[tf.Operation] = []
        for state in states:
            with tf.name_scope("snapshot"), state.graph.colocate_with(state):
                reads = _read(state)
                feeds = [v1.placeholder(read.dtype.base_dtype) for read in reads]
                self._writes.append(_write(state, *feeds))
            self._reads += reads
            self._feeds += feeds

    def take(self, session: v1.Session) -> list[Any]:
        # A fetched array may be the variable's own memory.
        return list(map(np.array, session.run(self._reads))) if self._reads else []

    def put(self, session: v1.Session, values: list[Any]) -> None:
        if self._writes:
            session.run(self._writes, dict(zip(self._feeds, values, strict=True)))

    @contextlib.contextmanager
    def restoring(self, session: v1.Session) -> Iterator[None]:
        before = self.take(session)
        try:
            yield
        finally:
            self.put(session, before)


def _read(state: tf.Operation) -> list[tf.Tensor]:
    handle = state.outputs[0]
    if state.type in REF_VARIABLES:
        return [tf.identity(handle)]
    if state.type in VARIABLES:
        return [tf.raw_ops.ReadVariableOp(resource=handle, dtype=state.get_attr("dtype"))]
    keys, values = map(state.get_attr, ("key_dtype", "value_dtype"))
    return list(tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values))


def _write(state: tf.Operation, *values: tf.Tensor) -> tf.Operation:
    handle = state.outputs[0]
    if state.type in REF_VARIABLES:
        return tf.raw_ops.Assign(ref=handle, value=values[0], validate_shape=False).op
    if state.type in VARIABLES:
        return tf.raw_ops.AssignVariableOp(resource=handle, value=values[0])
    return tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=values[0], values=values[1])
