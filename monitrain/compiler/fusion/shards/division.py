"""Replaces ops of a draft by one copy for each shard."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf import rewiring
from monitrain.compiler.draft import Draft
from monitrain.compiler.fusion.shards import batch_norm
from monitrain.compiler.fusion.shards.layout import ADDITIONS, is_partial
from monitrain.compiler.fusion.shards.rules import SHAPE_INPUTS, Cut, Way, dims

_NORMS = {"FusedBatchNormV3": batch_norm.normalise, "FusedBatchNormGradV3": batch_norm.gradients}


class Division:
    """Does the ops of `ways`, in their order, in `count` shards. The draft's graph is the default.

    Attributes:
        anchored: Ops that are left as they are, and that the shards' session must not run.
        entries: The ops through which the shards get what is whole.
        exits: The ops through which their results leave them.
    """

    def __init__(
        self,
        draft: Draft,
        ways: Mapping[tf.Operation, Way],
        count: int,
        anchored: set[tf.Operation],
    ) -> None:
        self.anchored = anchored
        self.entries: list[tf.Operation] = []
        self.exits: list[tf.Operation] = []
        self._ways, self._count = dict(ways), count
        self._shards: dict[tuple[tf.Tensor, Cut | None], Sequence[tf.Tensor]] = {}
        self._terms: dict[tf.Tensor, Sequence[tf.Tensor]] = {}
        self._wholes: dict[tf.Tensor, tf.Tensor] = {}
        self._done: dict[tf.Operation, list[tf.Operation]] = {}
        ops = draft.ops()
        for op, way in ways.items():
            self._divide(op, way)
            draft.set_parts(op, [new for new in self._done[op] if new.type == op.type])
        read = [*(t for op in ops if op not in ways for t in op.inputs), *draft.fetches]
        leaving = (t for t in read if isinstance(t, tf.Tensor) and t.op in ways)
        draft.replace_tensors({tensor: self._whole(tensor) for tensor in leaving})
        awaited = [*(other for op in ops if op not in ways for other in op.control_inputs), *read]
        for op in dict.fromkeys(other for other in awaited if other in ways):
            self.exits.append(done := tf.group(*self._done[op], tf.no_op()))
            draft.replace_waits(op, done)

    def borders(self) -> set[tf.Operation]:
        return {*self.entries, *self.exits}

    def _divide(self, op: tf.Operation, way: Way) -> None:
        if op.type in ADDITIONS and not way.outputs[0]:
            made = self._add_terms(op)
        else:
            inputs = list(map(self._shards_of, op.inputs, way.inputs))
            if op.type in _NORMS:
                with tf.name_scope(f"{op.name}/"), tf.control_dependencies(self._waits(op)):
                    first, *others = _NORMS[op.type](op, inputs, self._collect, self._spread)
                self._wholes.update(zip(op.outputs[1:], others, strict=True))
                made = [first]
            else:
                copies = [self._copy(op, i, [t[i] for t in inputs]) for i in range(self._count)]
                made = list(zip(*(new.outputs for new in copies), strict=True))
        self._done[op] = [tensor.op for tensor in made[0]]
        for tensor, cut, parts in zip(op.outputs, way.outputs, made, strict=False):
            for part in parts:
                part.set_shape(self._shape(tensor, cut))
            if cut:
                self._shards[tensor, cut] = parts
            else:
                self._terms[tensor] = [p / self._count if op.type == "Mean" else p for p in parts]

    def _copy(self, op: tf.Operation, shard: int, inputs: list[tf.Tensor]) -> tf.Operation:
        way, waits = self._ways[op], self._waits(op, shard)
        if (place := 1 if op.type == "Tile" else SHAPE_INPUTS.get(op.type)) is not None:
            sizes = np.array(self._shape(op.outputs[0], way.outputs[0]))
            sizes //= np.maximum(dims(inputs[0]), 1) if op.type == "Tile" else 1
            inputs[place] = tf.constant(sizes, op.inputs[place].dtype.base_dtype)
            waits += op.inputs[place].op.control_inputs * (op.inputs[place].op.type == "Const")
        node = op.node_def
        node.name += f"/shard_{shard}"
        node.attr.pop("_output_shapes", None)
        with tf.control_dependencies(waits):
            return rewiring.add_node(op.graph, node, inputs)

    def _add_terms(self, op: tf.Operation) -> list[Any]:
        partial = [self._terms[t] for t in op.inputs if is_partial(t, self._ways)]
        others = [self._shards_of(t, None)[0] for t in op.inputs if not is_partial(t, self._ways)]
        sums = []
        for shard, terms in enumerate(zip(*partial, strict=True)):
            with tf.control_dependencies(self._waits(op, shard)):
                every = [*terms, *others[: 0 if shard else None]]
                sums.append(tf.raw_ops.AddN(inputs=every, name=f"{op.name}/shard_{shard}"))
        return [sums]

    def _waits(self, op: tf.Operation, shard: int | None = None) -> list[tf.Operation]:
        """A shard's copy waits only for the same shard's copy of another op."""
        own = slice(None) if shard is None else slice(shard, shard + 1)
        groups = (self._done[o][own] if o in self._done else [o] for o in op.control_inputs)
        return [other for group in groups for other in group]

    def _shards_of(self, tensor: tf.Tensor, cut: Cut | None) -> Sequence[tf.Tensor]:
        if (tensor, cut) not in self._shards:
            whole = self._whole(tensor)
            parts = self._cut_up(whole, cut) if cut else self._spread(whole)
            self._shards[tensor, cut] = parts
        return self._shards[tensor, cut]

    def _spread(self, whole: tf.Tensor) -> list[tf.Tensor]:
        """Each shard gets a tensor of its own, so that no later rewrite joins two of them."""
        if whole.op.type == "Const":
            return [whole] * self._count
        parts = [tf.identity(whole) for _ in range(self._count)]
        self.entries += [part.op for part in parts]
        return parts

    def _collect(self, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        collected = list(map(tf.identity, parts))
        self.exits += [tensor.op for tensor in collected]
        return collected

    def _cut_up(self, whole: tf.Tensor, cut: Cut) -> list[tf.Tensor]:
        blocks = math.prod(dims(whole)[: cut.axis]) * cut.groups
        # Whole rows of a matrix are split off without being copied.
        rows = tf.reshape(whole, [blocks if blocks > 1 else self._count, -1])
        parts = tf.split(rows, self._count, axis=int(blocks > 1))
        self.entries.append(parts[0].op)
        return [tf.reshape(part, self._shape(whole, cut)) for part in parts]

    def _whole(self, tensor: tf.Tensor) -> tf.Tensor:
        if tensor.op in self._ways and tensor not in self._wholes:
            if cut := self._ways[tensor.op].outputs[tensor.value_index]:
                blocks = math.prod(dims(tensor)[: cut.axis]) * cut.groups
                rows = [tf.reshape(part, [blocks, -1]) for part in self._shards[tensor, cut]]
                joined = tf.concat(rows, 1)
                self._wholes[tensor] = tf.reshape(joined, dims(tensor))
            else:
                self._wholes[tensor] = joined = tf.add_n(self._terms[tensor])
            self.exits += [joined.op, self._wholes[tensor].op]
        return self._wholes.get(tensor, tensor)

    def _shape(self, tensor: tf.Tensor, cut: Cut | None) -> list[int]:
        sizes = enumerate(dims(tensor))
        return [size // self._count if cut and axis == cut.axis else size for axis, size in sizes]
