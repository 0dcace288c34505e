"""Copies part of a graph into the default graph: the same one, another one or a function."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from monitrain._tf import rewiring
from monitrain._tf.graph import function_def
from monitrain.graph.frames import Frames
from monitrain.graph.functions import functions_under, rename_functions
from monitrain.graph.ops import BACK_EDGES, ENTERS, takes_functions
from monitrain.graph.walks import Fetch, in_run_order, predecessors

Rewrite: TypeAlias = Callable[[tf.Operation, list[Any]], Sequence[Any] | tf.Operation | None]
Edit: TypeAlias = Callable[[Any], None]


class Copies:
    """Maps tensors and ops to their copies. What was not copied maps to itself."""

    def __init__(self) -> None:
        self._pairs: dict[int, tuple[Fetch, Any]] = {}  # A function's tensors cannot be hashed.

    def __contains__(self, original: Fetch) -> bool:
        return id(original) in self._pairs

    def __getitem__(self, original: Fetch) -> Any:
        return self._pairs.get(id(original), (None, original))[1]

    def add(self, original: Fetch, duplicate: Any) -> None:
        """Record a copy, unless `original` has one already."""
        self._pairs.setdefault(id(original), (original, duplicate))


def copy_ops(
    ops: Iterable[tf.Operation],
    given: Mapping[tf.Tensor, Any] | Iterable[tuple[tf.Tensor, Any]] = (),
    *,
    rewrite: Rewrite | None = None,
    edit: Edit | None = None,
    own_functions: bool = False,
    control: bool = True,
) -> Copies:
    """Copy `ops` into the default graph and name scope. The originals are left as they are.

    Args:
        ops: Copied in this order, where it is a valid one. A v1 loop must be there whole. Inputs
            that come from other ops are shared with the originals.
        given: What the copies read in place of these tensors. Map a fed tensor to itself.
        rewrite: Called with each op and the copies of its inputs. It builds and returns stand-ins
            for the outputs, or an op to stand for it, or returns None to have it copied as it is.
        edit: Changes each `NodeDef` before it is added, also those inside copied functions.
        own_functions: Whether to copy functions that the graph has already. A session shares a
            function's stateful kernels among all its callers.
        control: Whether to keep control dependencies.
    """
    ops = in_run_order(ops)
    copier = _Copier(rewrite, edit, control)
    for tensor, value in given.items() if isinstance(given, Mapping) else given:
        copier.copies.add(tensor, value)
    graph, copied = copier.graph, set(ops)
    shared = [o for op in ops for o in predecessors(op) if o not in copied and o.graph is graph]
    with graph.control_dependencies(None), rewiring.unchecked(shared):
        copier.add_all(ops, own_functions)
    return copier.copies


def unplace(node: Any) -> None:
    """An `edit` that lets an op run on any device of the machine that loads it."""
    node.device = ""
    node.attr.pop("_class", None)


class _Copier:
    def __init__(self, rewrite: Rewrite | None, edit: Edit | None, control: bool) -> None:
        self.graph = tf.compat.v1.get_default_graph()
        self.copies = Copies()
        self._rewrite, self._edit, self._control = rewrite, edit, control
        self._frames = Frames()
        self._frame_suffix = b"/" + self.graph.unique_name("copied_frame").encode()
        self._function_names: dict[str, str] = {}

    def add_all(self, ops: list[tf.Operation], own_functions: bool) -> None:
        self._own_functions = own_functions
        self._awaited = {other for op in ops for other in op.control_inputs}
        self._has_v1_loops = any(op.type in ENTERS for op in ops)
        back_edges = []
        for op in ops:
            inputs = [self.copies[tensor] for tensor in op.inputs]
            loops_back = [i for i, t in enumerate(op.inputs) if t.op.type in BACK_EDGES]
            for index in loops_back:  # The other input of the Merge stands in until the end.
                inputs[index] = inputs[1 - index]
                back_edges.append((op, index))
            waits = [self.copies[other] for other in op.control_inputs] if self._control else []
            waits = [other for other in waits if other.graph is self.graph]
            if loops_back or not self._add_rewritten(op, inputs, waits):
                self._add_same(op, inputs, waits)
        for op, index in back_edges:
            rewiring.set_input(self.copies[op], index, self.copies[op.inputs[index]])

    def _add_same(self, op: tf.Operation, inputs: list[Any], waits: list[tf.Operation]) -> None:
        node = op.node_def
        node.attr.pop("_class", None)  # It names ops of the original.
        if op.type in ENTERS:
            node.attr["frame_name"].s += self._frame_suffix
        if takes_functions(op.type):
            self._add_functions(op.graph, node)
        if self._edit:
            self._edit(node)
        with self.graph.control_dependencies(waits):
            new = rewiring.add_node(self.graph, node, inputs)
        self.copies.add(op, new)
        for tensor, output in zip(op.outputs, new.outputs, strict=True):
            rewiring.copy_shape(tensor, output)
            self.copies.add(tensor, output)

    def _add_rewritten(self, op: tf.Operation, inputs: list[Any], waits: list[Any]) -> bool:
        if self._rewrite is None:
            return False
        # New constants join a v1 loop's frame only through a control edge.
        in_loop = self._has_v1_loops and op.type not in ENTERS and self._frames.enter_of(op)
        anchor = [value.op for value in inputs[:1]] if in_loop else []
        with self.graph.control_dependencies(waits + anchor):
            made = self._rewrite(op, list(inputs))
            if made is None:
                return False
            if isinstance(made, tf.Operation):
                self.copies.add(op, made)
                made = made.outputs
            elif self._control and (waits or op in self._awaited or not made):
                made = [tf.identity(value) for value in made]  # It may be just an input.
                self.copies.add(op, tf.group(made))
        for tensor, output in zip(op.outputs, made, strict=True):
            if self._control and tf.is_symbolic_tensor(output):
                output.set_shape(tensor.shape)
                self.copies.add(op, output.op)
            self.copies.add(tensor, output)
        return True

    def _add_functions(self, source: tf.Graph, node: Any) -> None:
        """Give the graph the functions that `node` needs, and point `node` at them."""
        names, added = self._function_names, []
        for function in functions_under(source, [node]):
            name = function.signature.name
            if name not in names and (self._own_functions or not function_def(self.graph, name)):
                names[name] = rewiring.copy_name(source, name) if self._own_functions else name
                added.append(copy.deepcopy(function))
        for function in added:
            function.signature.name = names[function.signature.name]
            for inner in function.node_def:
                rename_functions(inner, names)
                if self._edit:
                    self._edit(inner)
        if added:
            rewiring.add_functions(self.graph, added)
        rename_functions(node, names)
