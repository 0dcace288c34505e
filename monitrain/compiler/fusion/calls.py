"""Puts an XLA call in the place of each region."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf import rewiring
from monitrain._tf.compiler import PreparedRun
from monitrain.compiler.backends.xla import forms
from monitrain.compiler.backends.xla.checks import checks
from monitrain.compiler.backends.xla.nodes import Node
from monitrain.compiler.draft import Draft
from monitrain.compiler.fusion.regions import CROSS_ENTROPY, Region, is_inlined
from monitrain.graph import Signature

Functions = dict[Hashable, Any]


def call_regions(draft: Draft, regions: Sequence[Region], functions: Functions) -> None:
    """Replace `regions`. Those that are alike, such as a model's layers, share one of `functions`.

    Their own ops stay, and compute whatever else is fetched from inside them.
    """
    moved: dict[tf.Tensor, tf.Tensor] = {}
    for region in regions:
        if (key := _structure(region)) not in functions:
            functions[key] = compiled(functools.partial(_compute, region), region.inputs)
        constants = [t.op for op in region.ops for t in op.inputs if is_inlined(t)]
        waits = [other for op in (*region.ops, *constants) for other in op.control_inputs]
        waits += [_label_check(op) for op in region.ops if op.type == CROSS_ENTROPY]
        with tf.control_dependencies(waits), tf.name_scope(f"{region.outputs[0].op.name}/fused"):
            moved.update(zip(region.outputs, functions[key](*region.inputs), strict=True))
    draft.replace_tensors(moved)


def compiled(function: Callable[..., Any], inputs: Sequence[tf.Tensor]) -> Callable[..., Any]:
    """`function` as an XLA call, for tensors like `inputs`."""
    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs]
    return tf.function(function, autograph=False, jit_compile=True).get_concrete_function(*specs)


def compile_now(session: tf.compat.v1.Session, functions: Iterable[Any]) -> None:
    """Call `functions` on zeros. They compile side by side, and not in the middle of a step."""
    draft, zeros = Draft(session.graph, Signature((), ())), []
    with draft.graph.as_default():
        for function in functions:
            draft.feeds += (fed := [tf.compat.v1.placeholder(t.dtype) for t in function.inputs])
            zeros += [np.zeros(t.shape, t.dtype.as_numpy_dtype) for t in function.inputs]
            draft.fetches.append(tf.nest.flatten(function(*fed))[0].op)
    endpoints = draft.install(session).endpoints(draft.feeds, draft.fetches)
    PreparedRun(session, endpoints, inline=False).run(zeros)


def _structure(region: Region) -> Hashable:
    places: dict[tf.Tensor, int] = {tensor: i for i, tensor in enumerate(region.inputs)}
    parts: list[Any] = [(tensor.dtype, *tensor.shape.as_list()) for tensor in region.inputs]
    for op in region.ops:
        inputs = [_settings(t.op) if is_inlined(t) else places[t] for t in op.inputs]
        parts.append((op.type, _settings(op), *inputs))
        for tensor in op.outputs:
            places.setdefault(tensor, len(places))
    return (*parts, *(places[tensor] for tensor in region.outputs))


def _settings(op: tf.Operation) -> Hashable:
    attrs = op.node_def.attr
    return tuple(
        (name, attrs[name].SerializeToString()) for name in sorted(attrs) if name[0] != "_"
    )


def _compute(region: Region, *arguments: tf.Tensor) -> list[tf.Tensor]:
    # By name, as a traced function's tensors cannot be hashed.
    values = {tensor.name: value for tensor, value in zip(region.inputs, arguments, strict=True)}
    for op in region.ops:
        inputs = [
            tf.constant(tf.get_static_value(t)) if is_inlined(t) else values[t.name]
            for t in op.inputs
        ]
        node = Node.of(op, [not is_inlined(tensor) for tensor in op.inputs])
        for tensor, value in zip(op.outputs, forms.build(node, inputs), strict=True):
            values.setdefault(tensor.name, value)
    return [values[tensor.name] for tensor in region.outputs]


def _label_check(op: tf.Operation) -> tf.Operation:
    """XLA takes any label. With one out of range, this runs the kernel, which raises its error."""
    logits, labels = op.inputs
    no_logits = tf.broadcast_to(0.0, logits.shape.as_list())
    (in_range,) = checks(Node.of(op, [True, True]), [no_logits, labels])
    refused, taken = tf.raw_ops.Switch(data=labels, pred=in_range)
    with tf.control_dependencies([tf.identity(refused)]):
        no_logits = tf.fill(logits.shape.as_list(), 0.0)
    node = op.node_def
    node.name += "/iteration_0"
    kernel = rewiring.add_node(op.graph, node, [no_logits, refused])
    return tf.raw_ops.Merge(inputs=[tf.cast(kernel.outputs[0], taken.dtype), taken]).output.op
