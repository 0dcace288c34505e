"""Copies a run for one set of shapes: what follows from them is worked out, and loops unrolled."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf import rewiring
from monitrain.compiler.fusion import arrays
from monitrain.compiler.fusion.arrays import ARRAY_OPS, Array, NotFixedError
from monitrain.compiler.fusion.branches import Branches, Flags
from monitrain.compiler.fusion.known import MOST_KNOWN, Folder, Known, changes_nothing
from monitrain.compiler.fusion.loops import condition_and_body, input_from
from monitrain.compiler.fusion.units import in_units
from monitrain.graph import ENTERS, MERGES, Fetch, copy_ops, in_run_order, is_handle

MOST_UNROLLED = 30_000  # Ops, over all iterations.

# An optimiser makes the gradients of an op wait for each other, so that no weight changes before
# it has been read. That would force each to be stored, so the updates wait for the readers instead.
_GATE = re.compile(r".*_grad(_\d+)?/tuple(_\d+)?/group_deps")

_KNOWN_TYPES = (tf.int32, tf.int64, tf.bool, tf.float32)

Waits = tuple[tf.Operation, ...]


class FixedCopy:
    """A copy of `ops` in the default graph, whose feeds are `given` with their real shapes.

    Args:
        verbatim: The ops to copy just as they are.
        unrolled: The ops of the loops to unroll, and those that make their stacks and arrays.
        flags: The only values that these feeds will have. The branches they rule out are left out.

    Attributes:
        copies: For each op, the ops that do the same: none, one, or one for each iteration.

    Raises:
        NotFixedError: If a loop cannot be unrolled after all.
    """

    def __init__(
        self,
        ops: Collection[tf.Operation],
        given: Iterable[tuple[tf.Tensor, tf.Tensor]],
        verbatim: Collection[tf.Operation],
        unrolled: Collection[tf.Operation],
        flags: Flags,
    ) -> None:
        self.copies: dict[tf.Operation, list[tf.Operation]] = collections.defaultdict(list)
        self._graph = tf.compat.v1.get_default_graph()
        self._verbatim, self._unrolled = verbatim, unrolled
        self._values: dict[tf.Tensor, Any] = dict(given)
        self._fed = set(self._values)
        self._done: dict[tf.Operation, Waits] = {}  # What to wait for in place of each op.
        units = in_units(ops)
        self._branches = Branches(units, flags, self._fed, verbatim)
        self._conditional = self._branches.conditional
        self._constants: dict[Any, tf.Tensor] = {}
        self._folder, self._room = Folder(), MOST_UNROLLED
        for unit in units:
            if unit[0] in self._branches.dead:
                continue
            if len(unit) == 1:
                self._add_outside_loops(unit[0])
            elif unit[0] in self._conditional or unit[0] not in unrolled:
                self._copy_loop(unit)
            else:
                self._unroll(unit)

    def __getitem__(self, original: Fetch) -> Fetch:
        if not isinstance(original, tf.Operation):
            return self._tensor(self._values[original])
        done = self._done[original]
        return done[0] if len(done) == 1 else tf.group(*done)

    def _add_outside_loops(self, op: tf.Operation) -> None:
        branches = self._branches
        result = branches.taken.get(op, *op.outputs[:1] or [None])
        live = [place for place, tensor in enumerate(op.inputs) if tensor not in branches.dead]
        if result in branches.values and result not in self._fed:
            source = op if op.type == "Const" else None
            self._values[result] = Known(np.array(branches.values[result]), source=source)
            self._done[op] = ()
        elif op in branches.taken:
            self._pass_on(op, result)
        elif op.type in MERGES and len(live) == 1 < len(op.inputs):
            self._pass_on(op, result, live[0])
            self._values.setdefault(
                op.outputs[1], Known(np.array(live[0], np.int32), self._done[op])
            )
        else:
            self._add(op)

    def _add(self, op: tf.Operation, *, suffix: str = "") -> None:
        inputs, waits = [self._values[tensor] for tensor in op.inputs], self._waits(op)
        # A constant in place of an op in a branch would be there even if the branch is not taken.
        in_branch = any(part in self._conditional for part in (*op.inputs, *op.control_inputs))
        outputs = None if in_branch or op in self._verbatim else self._simplify(op, inputs, waits)
        if outputs is None:
            new = self._copy(op, inputs, waits, suffix)
            outputs, self._done[op] = new.outputs, (new,)
        else:
            # All that is left of an array's op is the order of its reads and writes, which holds.
            made = [v.op for v in outputs if isinstance(v, tf.Tensor) and op.type not in ARRAY_OPS]
            known = [w for value in outputs if isinstance(value, Known) for w in value.waits]
            self._done[op] = _unique(waits, filter(_runs, made), known)
        for tensor, value in zip(op.outputs, outputs, strict=True):
            if tensor not in self._fed:
                self._values[tensor] = value

    def _simplify(self, op: tf.Operation, inputs: list[Any], waits: Waits) -> list[Any] | None:
        """What stands for the outputs of `op`, or None if it has to be copied."""
        if op.type == "Const":
            output = op.outputs[0]
            if output.shape.num_elements() > MOST_KNOWN or output.dtype not in _KNOWN_TYPES:
                return None
            return [Known(tf.make_ndarray(op.get_attr("value")), waits, op)]
        if op.type in ARRAY_OPS and (op in self._unrolled or isinstance(inputs[0], Array | list)):
            return [self._after(v, waits) for v in arrays.apply(op, inputs, self._tensor)]
        if op.type in ("NoOp", "ControlTrigger") and op in self._unrolled:
            return []
        if op.type == "Identity" or changes_nothing(op, inputs):
            if isinstance(inputs[0], tf.Tensor) and (waits or is_handle(inputs[0])):
                return None
            return [self._after(inputs[0], waits)]
        if op.type == "ZerosLike" and isinstance(like := inputs[0], tf.Tensor):
            if like.shape.is_fully_defined() and like.dtype.is_floating and not waits:
                return [tf.zeros(like.shape, like.dtype.base_dtype, op.name)]
        elif results := self._folder.results(op, inputs):
            waits = _unique(waits, *(value.waits for value in inputs if isinstance(value, Known)))
            return [Known(result, waits) for result in results]
        return None

    def _copy(self, op: tf.Operation, inputs: list[Any], waits: Waits, suffix: str) -> tf.Operation:
        def edit(node: Any) -> None:
            if node.name == op.name:
                node.name += suffix

        given = zip(op.inputs, map(self._tensor, inputs), strict=True)
        new = copy_ops([op], given, edit=edit, control=False)[op]
        for other in waits:
            rewiring.add_control_input(new, other)
        self.copies[op].append(new)
        return new

    def _waits(self, op: tf.Operation) -> Waits:
        awaited = op.control_inputs
        if op.type == "Identity" and op not in self._verbatim and op not in self._conditional:
            awaited = [other for other in awaited if not _GATE.fullmatch(other.name)]
        return _unique(*(self._done.get(other, ()) for other in awaited))

    def _after(self, value: Any, waits: Waits) -> Any:
        if waits and isinstance(value, Known):
            return dataclasses.replace(value, waits=_unique(value.waits, waits), source=None)
        if waits and isinstance(value, tf.Tensor):
            with self._graph.control_dependencies(waits):
                return tf.identity(value)
        return value

    def _tensor(self, value: Any) -> tf.Tensor:
        if isinstance(value, Array | list):
            raise NotFixedError
        if not isinstance(value, Known):
            return value
        array, source = value.value, value.source
        key = (source, array.dtype, array.shape, array.tobytes(), value.waits)
        if key not in self._constants:
            if source is not None:
                self._constants[key] = self._copy(source, [], value.waits, "").outputs[0]
            else:
                with self._graph.control_dependencies(value.waits):
                    self._constants[key] = tf.constant(array, name="monitrain_known")
        return self._constants[key]

    def _copy_loop(self, loop: list[tf.Operation]) -> None:
        inside = set(loop)
        read = [t for op in loop for t in op.inputs if t.op not in inside or t in self._fed]
        awaited = [other for op in loop for other in op.control_inputs if other in self._done]
        names = {op.name: op.get_attr("frame_name") for op in loop if op.type in ENTERS}

        def keep_frame(node: Any) -> None:
            if node.op in ENTERS and node.name in names:
                node.attr["frame_name"].s = names[node.name]

        copies = copy_ops(loop, [(part, self[part]) for part in read + awaited], edit=keep_frame)
        for op in loop:
            self.copies[op].append(copies[op])
            self._done[op] = (copies[op],)
            self._values.update((t, copies[t]) for t in op.outputs if t not in self._fed)

    def _unroll(self, loop: list[tf.Operation]) -> None:
        values, of_type = self._values, collections.defaultdict(list)
        for op in in_run_order(loop):
            of_type[op.type].append(op)
        (condition,) = of_type["LoopCond"]
        test, body = condition_and_body(loop)
        for op in of_type["Enter"]:
            self._pass_on(op, op.outputs[0])
        state = {op: values[input_from(op, "Enter")] for op in of_type["Merge"]}
        for number in range(MOST_UNROLLED):
            values.update((merge.outputs[0], value) for merge, value in state.items())
            for op in test:
                self._add(op, suffix=f"/iteration_{number}")
            goes_on, self._room = values[condition.inputs[0]], self._room - len(loop)
            if not isinstance(goes_on, Known) or self._room < 0:
                raise NotFixedError
            for op in of_type["Switch"]:
                self._pass_on(op, op.outputs[int(goes_on.value)])
            if not goes_on.value:
                break
            for op in body:
                self._add(op, suffix=f"/iteration_{number}")
            for op in of_type["NextIteration"]:
                self._pass_on(op, op.outputs[0])
            state = {op: values[input_from(op, "NextIteration")] for op in state}
        for op in of_type["Exit"]:
            self._pass_on(op, op.outputs[0])

    def _pass_on(self, op: tf.Operation, output: tf.Tensor, place: int = 0) -> None:
        value = self._after(self._values[op.inputs[place]], self._waits(op))
        if output not in self._fed:
            self._values[output] = value
        is_made = isinstance(value, tf.Tensor) and _runs(value.op)
        self._done[op] = (value.op,) if is_made else getattr(value, "waits", ())


def _runs(op: tf.Operation) -> bool:
    return op.type != "Placeholder"


def _unique(*groups: Iterable[tf.Operation]) -> Waits:
    return tuple(dict.fromkeys(op for group in groups for op in group))
