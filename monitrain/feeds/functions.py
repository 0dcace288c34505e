"""The insides of the functions that ops call, as places that a walk can visit."""

from typing import Any, NamedTuple

import tensorflow as tf

from monitrain._tf.graph import function_def
from monitrain.graph import BRANCHES, node_name


class Function:
    """A `FunctionDef`, indexed by name."""

    def __init__(self, graph: tf.Graph, name: str) -> None:
        definition = function_def(graph, name)
        signature = definition.signature
        self.nodes = {node.name: node for node in definition.node_def}
        self.arguments = [argument.name for argument in signature.input_arg]
        self.positions = {name: i for i, name in enumerate(self.arguments)}
        self.results = [node_name(definition.ret[out.name]) for out in signature.output_arg]
        self.effects = list(definition.control_ret.values())


class Inner(NamedTuple):
    """A node or an argument of a function, as one op calls it."""

    call: tf.Operation
    function: Function
    name: str

    @property
    def node(self) -> Any:
        """The `NodeDef`, or None for an argument."""
        return self.function.nodes.get(self.name)

    @property
    def argument(self) -> tf.Tensor:
        """What the call passes for this argument. A branch's first input is its selector."""
        return self.call.inputs[self.function.positions[self.name] + (self.call.type in BRANCHES)]

    def inputs(self, *, control: bool) -> list["Inner"]:
        names = (name for name in self.node.input if control or not name.startswith("^"))
        return [self._replace(name=node_name(name)) for name in names]
