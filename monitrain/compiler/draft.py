"""`Draft`: a private copy of a run, to edit and then hand to one session.

The session gets the edited ops under new names. The user's graph never holds them, so what is
saved or exported from it, and the seeds of the ops that the user adds later, stay the same.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from monitrain._tf import rewiring
from monitrain._tf.compiler import Endpoints, extend_session, private_scope
from monitrain._tf.graph import function_def
from monitrain.compiler.step import Shapes
from monitrain.graph import (
    ENTERS,
    VARIABLES,
    Fetch,
    Frames,
    Signature,
    copy_ops,
    downstream,
    draws,
    functions_under,
    is_random_type,
    upstream,
)


class Draft:
    """A copy of the ops of `signature`, in a graph of its own, with the same static shapes.

    Args:
        shapes: The only shapes that these feeds will have.
        copier: Makes the copy, as a `fusion.fixed_copy.FixedCopy`.

    Attributes:
        graph: Where the copies are, and where new ops go.
        feeds: Placeholders that stand for the signature's feeds. More may be appended.
        fetches: The copies of the signature's fetches, or what has replaced them.
    """

    def __init__(
        self,
        source: tf.Graph,
        signature: Signature,
        shapes: Shapes | None = None,
        copier: Callable[..., Any] | None = None,
    ) -> None:
        self._source = source
        self._parts: dict[tf.Operation, list[tf.Operation]] = {}
        self.graph = tf.Graph()
        with self.graph.as_default():
            with self.graph.name_scope("monitrain_fed"):
                self.feeds = [
                    tf.compat.v1.placeholder(t.dtype.base_dtype, (shapes or {}).get(t, t.shape))
                    for t in signature.feeds
                ]
            fed = list(zip(signature.feeds, self.feeds, strict=True))
            if copier:
                self._copies = copier(signature.ops, fed)
                self._every_copy = self._copies.copies
            else:
                self._copies = copy_ops(signature.ops, fed, edit=self._keep_frame)
                self._every_copy = {op: [self._copies[op]] for op in signature.ops}
            self.fetches: list[Fetch] = [self._copies[fetch] for fetch in signature.fetches]
        self._fed = {stand_in.op: feed for feed, stand_in in fed}
        self._originals = {c: op for op, copies in self._every_copy.items() for c in copies}
        same = filter(self._is_connected_alike, self._originals) if copier else self._originals
        self._unedited = {op: _content(op) for op in [*same, *self._fed]}

    def copy_of(self, original: Fetch) -> Any:
        """The copy of one of the user's ops or tensors."""
        return self._copies[original]

    def copies_of(self, original: tf.Operation) -> list[tf.Operation]:
        """The copies of one of the user's ops. A `copier` may have made none, or many."""
        return [op for c in self._every_copy.get(original, []) for op in self._parts.get(c, [c])]

    def set_parts(self, op: tf.Operation, parts: list[tf.Operation]) -> None:
        """Have `copies_of` give `parts`, which each do some of the work of `op`, in its place."""
        self._parts[op] = parts

    def ops(self) -> Collection[tf.Operation]:
        """The ops that the run needs as it now stands."""
        return upstream(self.fetches).keys()

    @contextlib.contextmanager
    def beside(self, op: tf.Operation) -> Iterator[None]:
        """Build ops that run where `op` does: on its device, in its v1 loop, after the same ops."""
        in_loop = op.inputs and op.type not in ENTERS and Frames().enter_of(op)
        with self.graph.as_default(), self.graph.device(op.device), tf.name_scope(f"{op.name}/"):
            # A constant joins the frame of a v1 loop only through a control edge.
            anchors = [tf.identity(tensor).op for tensor in op.inputs] if in_loop else []
            with self.graph.control_dependencies(op.control_inputs + anchors):
                yield

    def replace(self, op: tf.Operation, outputs: Sequence[tf.Tensor]) -> None:
        """Make all that reads, fetches or waits for `op` use `outputs`, which must not need it."""
        with self.graph.as_default():
            done = tf.group([tf.identity(output) for output in outputs])
        self.replace_tensors(dict(zip(op.outputs, outputs, strict=True)))
        self.replace_waits(op, done)

    def replace_waits(self, op: tf.Operation, done: tf.Operation) -> None:
        """Make all that waits for `op`, or runs it as a target, use `done`."""
        rewiring.move_waiters(op, done)
        self.fetches = [done if fetch is op else fetch for fetch in self.fetches]

    def replace_tensors(self, moved: Mapping[tf.Tensor, tf.Tensor]) -> None:
        """Make all that reads or fetches a key of `moved` use its value."""
        for old, new in moved.items():
            new.set_shape(old.shape)
            rewiring.move_consumers(old, new)
        self.fetches = [moved.get(fetch, fetch) for fetch in self.fetches]

    def install(self, session: tf.compat.v1.Session) -> "Installed":
        """Give `session` the new and the edited ops, with all that follows from them.

        A seeded random op is never given twice, as the session would start its numbers again. It
        stays the user's, and only for this run is it connected to its new inputs.
        """
        needed = dict.fromkeys([*self.ops(), *(feed.op for feed in self.feeds)])
        random = set(filter(keeps_numbers, needed))
        if random != set(filter(keeps_numbers, self._originals)):
            raise ValueError("the run no longer has the same random ops")
        others = {op: None for op in needed if op not in random}
        edited = [op for op in others if _content(op) != self._unedited.get(op)]
        new = downstream(edited, others)
        if copied := [op.name for op in self._originals if op in new and op.type in VARIABLES]:
            raise ValueError(f"the variable {copied[0]} waits for an op that has changed")
        scope = private_scope()
        names = {op: self._originals[op].name for op in needed if op in self._originals}
        names |= {op: scope + op.name for op in new}
        installed = Installed(names, self._fed, {})
        for op in random:
            original = self._originals[op]
            waits = {names[other] for other in op.control_inputs}
            if not waits <= {other.name for other in original.control_inputs}:
                raise ValueError(f"the random op {original.name} waits for an op that has changed")
            for old, now in zip(original.inputs, map(installed.name, op.inputs), strict=True):
                if old.name != now:
                    installed.connections[old.name] = now
        nodes = [self._node(op, installed) for op in new]
        functions = functions_under(self.graph, nodes)
        functions = [f for f in functions if not function_def(self._source, f.signature.name)]
        extend_session(session, nodes, functions)
        return installed

    def install_apart(self, session: tf.compat.v1.Session, fetches: Sequence[Fetch]) -> "Installed":
        """Give all that `fetches` need to a session that has none of the user's ops."""
        scope = private_scope()
        installed = Installed({op: scope + op.name for op in upstream(fetches)}, {}, {})
        nodes = [self._node(op, installed) for op in installed.names]
        for node in nodes:
            node.attr.pop("_class", None)
        extend_session(session, nodes, functions_under(self.graph, nodes))
        return installed

    def _node(self, op: tf.Operation, installed: "Installed") -> Any:
        node = op.node_def
        node.name = installed.name(op)
        node.input[:] = map(installed.name, op.inputs)
        node.input.extend(f"^{installed.name(other)}" for other in op.control_inputs)
        node.attr.pop("_class", None)  # It names ops of the draft.
        if op in self._originals and "_class" in (attrs := self._originals[op].node_def.attr):
            node.attr["_class"].CopyFrom(attrs["_class"])
        return node

    def _is_connected_alike(self, copy: tf.Operation) -> bool:
        """Whether `copy` reads and waits for the copies of just what its original does."""
        original, originals = self._originals[copy], self._originals

        def source(tensor: tf.Tensor) -> tf.Tensor | None:
            op = originals.get(tensor.op)
            return self._fed.get(tensor.op) if op is None else op.outputs[tensor.value_index]

        awaited = {originals.get(other) for other in copy.control_inputs}
        return all(
            source(a) is b for a, b in zip(copy.inputs, original.inputs, strict=True)
        ) and awaited == set(original.control_inputs)

    def _keep_frame(self, node: Any) -> None:
        """The edited part of a v1 loop runs in one frame with the part that is not edited."""
        if node.op in ENTERS and (original := rewiring.find_op(self._source, node.name)):
            node.attr["frame_name"].s = original.get_attr("frame_name")


def is_unseeded(op: tf.Operation) -> bool:
    """Whether `op` is a random op that draws other numbers in every session."""
    return is_random_type(op.type) and (op.get_attr("seed"), op.get_attr("seed2")) == (0, 0)


def keeps_numbers(op: tf.Operation) -> bool:
    """Whether `op` draws random numbers that a program may expect to be the same each time."""
    return draws(op) and not is_unseeded(op)


def _content(op: tf.Operation) -> Any:
    node = op.node_def
    node.attr.pop("_has_manual_control_dependencies", None)  # Set once another op waits for it.
    return node


@dataclasses.dataclass(frozen=True)
class Installed:
    """What a session calls the parts of a draft that it was given."""

    names: dict[tf.Operation, str]
    fed: dict[tf.Operation, tf.Tensor]
    connections: dict[str, str]

    def name(self, part: Fetch) -> str:
        if isinstance(part, tf.Operation):
            return self.names[part]
        if part.op in self.fed:
            return self.fed[part.op].name
        return f"{self.names[part.op]}:{part.value_index}"

    def endpoints(self, feeds: Sequence[tf.Tensor], fetches: Sequence[Fetch]) -> Endpoints:
        return Endpoints(
            tuple(map(self.name, feeds)), tuple(map(self.name, fetches)), self.connections
        )
