"""Reads TensorFlow's trace of one run: each op's type, its time and the user's line behind it."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from monitrain.graph import PLAIN_CALLS, source_line

_LABEL = re.compile(r".*? = (\w+)\((.*)\)")
_ADDED_PREFIX = re.compile(r"^(monitrain_private_\d+/|ConstantFolding/|ArithmeticOptimizer/)+")
_GRADIENT = re.compile(r"(?:^|/)gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?(?:/|$)")
# The prefix of a kernel's variant, and the suffix that makes a function's name unique.
_DECORATION = re.compile(r"^_+(MklNative|Mkl|inference_)?|_[0-9a-f]{8,}.*|_specialized_for_.*")


class OpTime(NamedTuple):
    """Times are in microseconds. A gradient has the `line` of the op that it differentiates."""

    name: str
    type: str
    line: str | None
    is_gradient: bool
    device: str
    start: int
    duration: int


def read_trace(metadata: tf.compat.v1.RunMetadata, graph: tf.Graph) -> list[OpTime]:
    """Each op once. A function that ran as one op has its body in the trace too, with no line."""
    ops = list(_all_ops(metadata, graph))
    calls = [op for op in ops if op.type in PLAIN_CALLS or not hasattr(tf.raw_ops, op.type)]
    return [op for op in ops if op.line or not any(_is_inside(op, call) for call in calls)]


def _is_inside(op: OpTime, call: OpTime) -> bool:
    return op is not call and 0 <= op.start - call.start <= call.duration - op.duration


def _all_ops(metadata: tf.compat.v1.RunMetadata, graph: tf.Graph) -> Iterator[OpTime]:
    for device in metadata.step_stats.dev_stats:
        origins: dict[str, tuple[str | None, bool]] = {}
        for node in sorted(device.node_stats, key=lambda node: node.all_start_micros):
            # "_SOURCE" is the executor's own start, and no op of the graph.
            if node.node_name == "_SOURCE" or not (label := _LABEL.match(node.timeline_label)):
                continue
            name = _ADDED_PREFIX.sub("", node.node_name)
            # An op that an optimisation added has no line, and takes that of what feeds it.
            inputs = (_node_name(text) for text in label[2].split(", "))
            candidates = [_origin(name, graph), *(origins.get(each) for each in inputs)]
            origin = next((each for each in candidates if each and each[0]), (None, False))
            origins[node.node_name] = origin
            kind = _DECORATION.sub("", label[1])
            times = (node.all_start_micros, node.all_end_rel_micros)
            yield OpTime(name, kind, *origin, device.device, *times)


def _origin(name: str, graph: tf.Graph) -> tuple[str | None, bool]:
    gradient = _GRADIENT.search(name)
    op = (gradient and _nearest_op(gradient[1], graph)) or _nearest_op(name, graph)
    return op and _place(op), bool(gradient)


def _place(op: tf.Operation) -> str:
    """The user's line, or else the name scope, as for the layers of a Keras model."""
    line = source_line(op) or ""
    is_launcher = line.startswith("monitrain:")
    return line if line and not is_launcher else f"in {op.name.rpartition('/')[0] or op.name}"


def _nearest_op(name: str, graph: tf.Graph) -> Any:
    """The op of this name, or the one that it was made from, such as a loop for its body's ops."""
    while name:
        with contextlib.suppress(KeyError, ValueError):
            return graph.get_operation_by_name(name)
        name = name.rpartition("/")[0]
    return None


def _node_name(reference: str) -> str:
    return reference.lstrip("^").partition(":")[0]
