"""Builds a flat step's ops in the function that is being traced."""

import functools
from collections.abc import Iterable

import tensorflow as tf

from monitrain.compiler.backends.xla import forms
from monitrain.compiler.backends.xla.checks import checks
from monitrain.compiler.backends.xla.nodes import Node, Value
from monitrain.graph import is_write


def translate(nodes: Iterable[Node], tensors: dict[Value, tf.Tensor]) -> tf.Tensor:
    """Build `nodes`, and return whether the CPU kernels would have taken all their inputs.

    `tensors` must hold the feeds that vary and the variables' handles. It gains all other values.
    The tracer keeps the uses of a variable in the order in which they are built.
    """

    def is_taken(node: Node) -> tf.Tensor:
        cases = node.guard.items()
        return _all(tf.equal(tf.reshape(tensor_of(c, tensors), []), case) for c, case in cases)

    passed = []
    for node in nodes:
        inputs = [tensor_of(value, tensors) for value in node.inputs]
        passed += [~is_taken(node) | ok if node.guard else ok for ok in checks(node, inputs)]
        if node.guard and is_write(node.kind):
            tf.cond(is_taken(node), functools.partial(forms.build, node, inputs), list)
        else:
            tensors.update(zip(node.outputs, forms.build(node, inputs), strict=True))
    return _all(passed)


def tensor_of(value: Value, tensors: dict[Value, tf.Tensor]) -> tf.Tensor:
    return tensors[value] if value.fed is None else tf.constant(value.fed, value.tensor.dtype)


def _all(conditions: Iterable[tf.Tensor]) -> tf.Tensor:
    return functools.reduce(tf.logical_and, conditions, tf.constant(True))
