"""Builds a flat step's ops in the function that is being traced."""

import functools
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from monitrain.compiler.backends.xla import forms
from monitrain.compiler.backends.xla.checks import checks
from monitrain.compiler.backends.xla.flatten import Branch, Node, Value


def translate(nodes: Iterable[Node], tensors: dict[Value, tf.Tensor]) -> tf.Tensor:
    """Build `nodes`, and return whether the CPU kernels would have taken all their inputs.

    `tensors` must hold the feeds that vary and the variables' handles. It gains all other values.
    The tracer keeps the uses of a variable in the order in which they are built.
    """
    passed = []
    for node in nodes:
        if node.op.type == "VarHandleOp":
            continue
        inputs = [tensor_of(value, tensors) for value in node.inputs]
        if node.branches:
            branches = (functools.partial(_branch, branch, tensors) for branch in node.branches)
            *outputs, branch_passed = tf.cond(inputs[0], *branches)
            passed.append(branch_passed)
        else:
            passed += checks(node.op, inputs)
            outputs = forms.build(node, inputs)
        tensors.update(zip(node.outputs, outputs, strict=True))
    return functools.reduce(tf.logical_and, passed, tf.constant(True))


def tensor_of(value: Value, tensors: dict[Value, tf.Tensor]) -> tf.Tensor:
    return tensors[value] if value.fed is None else tf.constant(value.fed, value.tensor.dtype)


def _branch(branch: Branch, outer: dict[Value, tf.Tensor]) -> list[Any]:
    tensors = dict(outer)
    passed = translate(branch.nodes, tensors)
    return [*(tensor_of(value, tensors) for value in branch.results), passed]
