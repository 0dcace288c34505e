"""Turns a step that reads `tf.data` iterators into one that is fed their batches."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from monitrain.compiler.step import Step
from monitrain.graph import (
    ITERATORS,
    PYTHON_OPS,
    VARIABLES,
    Signature,
    functions_under,
    name_and_line,
    node_name,
    op_types,
    upstream,
)

_SEES_TRAINING = PYTHON_OPS | VARIABLES | {"MutableHashTableV2", "MutableDenseHashTableV2"}
_BATCHERS = {"BatchDataset", "BatchDatasetV2", "ParallelBatchDataset", "MapAndBatchDataset"}
_BATCHERS |= {"PaddedBatchDataset", "PaddedBatchDatasetV2"}


def fed(step: Step) -> Step:
    """`step`, with a feed for each output of the readers that may run ahead of it."""
    readers = tuple(op for op in _readers(step) if _why_in_place(op, step) is None)
    if not readers:
        return step
    runs = tuple(
        Signature((*run.feeds, *outputs_of(op for op in readers if op in run.ops)), run.fetches)
        for run in step.runs
    )
    shapes = dict(step.shapes)
    for op in readers:
        batch = _batch_size(op) or 1
        shapes |= {
            t: tuple(n or batch for n in t.shape.as_list()) if t.shape.rank else ()
            for t in op.outputs
        }
    return dataclasses.replace(step, runs=runs, shapes=shapes, readers=readers)


def outputs_of(readers: Any) -> list[tf.Tensor]:
    return [tensor for op in readers for tensor in op.outputs]


def tied_to_the_step(step: Step) -> Iterator[str]:
    """Why each of the readers that `fed` leaves in place has to run with its own step."""
    return (
        f"{name_and_line(op)} {why}" for op in _readers(step) if (why := _why_in_place(op, step))
    )


def irregular(step: Step) -> Iterator[str]:
    """Why the batches that `fed` gave `step` may not fit rows of numbers in its shapes."""
    for op in step.readers:
        shapes = [tensor.shape for tensor in op.outputs]
        if not all(tensor.dtype.is_numeric or tensor.dtype.is_bool for tensor in op.outputs):
            yield f"{name_and_line(op)} gives strings or sparse values. Map them to dense numbers."
        elif not all(shape[1:].is_fully_defined() for shape in shapes):
            text = "gives examples whose size may vary. Pad them to one, or use `tf.ensure_shape`."
            yield f"{name_and_line(op)} {text}"
        elif not all(shape.is_fully_defined() for shape in shapes) and not _batch_size(op):
            yield f"{name_and_line(op)} gives batches of unknown size. Batch once, by a constant."


def runs_in_parallel(reader: tf.Operation) -> bool:
    """Whether the reader's pipeline has a function, which TensorFlow may call on many threads."""
    return any("Map" in kind or "Interleave" in kind for kind in op_types(_pipeline(reader)))


def _readers(step: Step) -> list[tf.Operation]:
    ops = dict.fromkeys(op for run in step.runs for op in run.ops)
    return [op for op in ops if op.type == "IteratorGetNext"]


def _why_in_place(reader: tf.Operation, step: Step) -> str | None:
    if reader.inputs[0].op.type not in ITERATORS or reader.control_inputs:
        return (
            "reads an iterator that is chosen by a handle, or reads it in a branch or after other "
            "ops. Call `get_next` on the iterator itself, at the top of the graph."
        )
    if any(tensor in step.shapes for tensor in reader.outputs):
        return "gives a batch of which a part is fed. Feed all of it, or none."
    if not _SEES_TRAINING.isdisjoint(op_types(_pipeline(reader))):
        return (
            "reads a pipeline that runs Python or reads variables, and so may look at the weights. "
            "Build it from TensorFlow's ops and constants alone."
        )
    return None


def _pipeline(reader: tf.Operation) -> list[tf.Operation]:
    handle = reader.inputs[0]
    return [*upstream([handle, *(op for op in handle.consumers() if op.type == "MakeIterator")])]


def _batch_size(reader: tf.Operation) -> int | None:
    """The size that the pipeline batches by, if it has just one and that is a constant."""
    ops = _pipeline(reader)
    sizes = [
        tf.get_static_value(op.inputs[_size_input(op.type)]) for op in ops if op.type in _BATCHERS
    ]
    for function in functions_under(reader.graph, (op.node_def for op in ops if not op.inputs)):
        nodes = {node.name: node for node in function.node_def}
        for node in (node for node in nodes.values() if node.op in _BATCHERS):
            size = nodes.get(node_name(node.input[_size_input(node.op)]))
            value = size.attr["value"].tensor if size and size.op == "Const" else None
            sizes.append(value and tf.make_ndarray(value))
    distinct = {None if size is None else int(size) for size in sizes}
    return distinct.pop() if len(distinct) == 1 else None


def _size_input(op_type: str) -> int:
    return -3 if op_type == "MapAndBatchDataset" else 1
