"""`WrittenVariables`: reads and puts back the variables that a step changes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.compiler import PreparedRun
from monitrain.compiler.draft import Draft
from monitrain.compiler.step import Step
from monitrain.graph import CARRIERS, REF_VARIABLES, VARIABLES, Fetch, Signature, state_written

# The result of these may share the memory of their input, and so change with a reference variable.
VIEWS = frozenset(
    {"Reshape", "Squeeze", "ExpandDims", "Slice", "StridedSlice", "Split", "Unpack", "Bitcast"}
)


def written_by(step: Step) -> list[tf.Operation]:
    """The ops of the variables that `step` may change, in a fixed order."""
    written = state_written(op for run in step.runs for op in run.ops)
    return sorted((op for op in written if op.type in VARIABLES), key=lambda op: op.name)


def shape_of(variable: tf.Operation) -> tf.TensorShape:
    return tf.TensorShape(variable.get_attr("shape"))


def size_of(variable: tf.Operation) -> int:
    """How many elements a variable has, or 0 if that may change."""
    return shape_of(variable).num_elements() or 0


def reference_behind(fetch: Fetch) -> tf.Operation | None:
    """The reference variable whose memory `fetch` is. Fetching it gives what the run left there."""
    while not isinstance(fetch, tf.Operation):
        op = fetch.op
        if op.type in REF_VARIABLES:
            return op
        fetch = op.inputs[0] if op.type in CARRIERS or op.type in VIEWS else op
    return None


def read_variable(variable: tf.Operation) -> tf.Tensor:
    if variable.type != "VarHandleOp":
        return tf.identity(variable.outputs[0])
    return tf.raw_ops.ReadVariableOp(resource=variable.outputs[0], dtype=variable.get_attr("dtype"))


class WrittenVariables:
    """The variables of `written_by(step)` in one session."""

    def __init__(self, session: tf.compat.v1.Session, step: Step) -> None:
        draft = Draft(session.graph, Signature((), tuple(written_by(step))))
        with draft.graph.as_default():
            reads = list(map(read_variable, draft.fetches))
            draft.feeds += [tf.compat.v1.placeholder(read.dtype) for read in reads]
            nothing = tf.no_op()  # A run must have something to do, even with no variables.
            write = tf.group(list(map(assign_variable, draft.fetches, draft.feeds)))
        draft.fetches = [*reads, nothing, write]
        installed = draft.install(session)
        inline = not session.sess_str
        self._read = PreparedRun(session, installed.endpoints([], [*reads, nothing]), inline=inline)
        self._write = PreparedRun(session, installed.endpoints(draft.feeds, [write]), inline=inline)

    def read(self) -> list[np.ndarray]:
        return [np.array(value) for value in self._read.run([])]

    def write(self, values: Sequence[Any]) -> None:
        # A variable may take over the memory that it is assigned.
        self._write.run([np.array(value) for value in values])


def assign_variable(variable: tf.Operation, value: tf.Tensor) -> Any:
    if variable.type != "VarHandleOp":
        return tf.raw_ops.Assign(ref=variable.outputs[0], value=value, validate_shape=False)
    return tf.raw_ops.AssignVariableOp(resource=variable.outputs[0], value=value)
