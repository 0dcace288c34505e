"""What a Saver saves, read from its ops, so that any Saver will do: an imported one too."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeAlias

import tensorflow as tf

from monitrain._tf.model import made_by_optimizer
from monitrain.errors import UsageError
from monitrain.graph import VARIABLES, is_optimizer_update, variable_parts, walk

Saver: TypeAlias = tf.compat.v1.train.Saver
_READS = {"Identity", "ReadVariableOp"}


@dataclasses.dataclass(frozen=True, eq=False)
class Item:
    """One saved tensor. The parts of a partitioned variable share a name."""

    name: str
    part: str  # As TensorFlow spells it: "10 4 0,5:0,4" is the first five rows of a 10 by 4.
    tensor: tf.Tensor
    source: tf.Operation

    @property
    def shape(self) -> tf.TensorShape:
        """The shape that the checkpoint must have. Tables and iterators may have any."""
        if self.part:
            return tf.TensorShape([int(size) for size in self.part.split()[:-1]])
        return self.tensor.shape if self.source.type in VARIABLES else tf.TensorShape(None)

    @property
    def dtype(self) -> tf.DType:
        return self.tensor.dtype.base_dtype


def default_saver() -> Saver:
    """The Saver that stock would use."""
    registered = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.SAVERS)
    return registered[0] if len(registered) == 1 else Saver(sharded=True, allow_empty=True)


def shards_of(saver: Saver, graph: tf.Graph) -> list[list[Item]]:
    """The tensors that `saver` writes to each of its data files."""
    if saver.saver_def is None:
        raise UsageError("There is nothing to save or restore: the graph has no variables.")
    if saver.saver_def.version != saver.saver_def.V2:
        raise UsageError(
            "The Saver has write_version=V1, a format with no safe way to save. "
            "Leave write_version out; checkpoints in the old format will still be read."
        )

    def edges(op: tf.Operation) -> list[tf.Operation]:
        return [] if op.type == "SaveV2" else [*(t.op for t in op.inputs), *op.control_inputs]

    root = graph.as_graph_element(saver.saver_def.save_tensor_name).op
    return [list(_items(op)) for op in walk([root], edges) if op.type == "SaveV2"]


def items_of(saver: Saver, graph: tf.Graph) -> list[Item]:
    """All the tensors that `saver` writes."""
    return [item for shard in shards_of(saver, graph) for item in shard]


def _items(save: tf.Operation) -> Iterable[Item]:
    _, names, parts, *tensors = save.inputs
    names, parts = tf.get_static_value(names), tf.get_static_value(parts)
    for name, part, tensor in zip(names, parts, tensors, strict=True):
        yield Item(name.decode(), part.decode(), tensor, _source(tensor))


def _source(tensor: tf.Tensor) -> tf.Operation:
    while tensor.op.type in _READS:
        tensor = tensor.op.inputs[0]
    return tensor.op


def global_variables(graph: tf.Graph) -> list[list[Any]]:
    """Each variable as a list of its copies: one, unless a distribution strategy mirrors it."""
    variables = graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
    return [list(variable_parts(variable)) for variable in variables]


def is_optimizer_state(variable: tf.Operation) -> bool:
    """Whether an optimiser made this variable, or uses it as it updates another."""
    if made_by_optimizer(variable):
        return True

    def users(op: tf.Operation) -> list[tf.Operation]:
        return op.outputs[0].consumers() if op is variable or op.type in _READS else []

    # An imported graph has no stack traces. A training op's first input is the weight itself.
    return any(
        is_optimizer_update(op.type) and _source(op.inputs[0]) is not variable
        for op in walk([variable], users)
    )


def some(names: list[str]) -> str:
    """The first few names, for a message."""
    shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:10])
    return shown + (f" and {len(names) - 10} more" if names[10:] else "")
