"""What a step is made of and roughly what it costs, judged from the graph alone."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from monitrain.compiler.step import Shapes
from monitrain.graph import LOOPS, Signature, may_wait, op_types

_PRODUCTS_PER_ELEMENT = 16  # Multiply-adds of a matrix product that cost as much as one element.

# Handing a run to the thread pool costs about 35 microseconds. Above these sizes that is lost in
# the arithmetic, and running ops side by side gains more.
_INLINE_OPS = 128
_INLINE_WORK = 2_000_000


def runs_inline(run: Signature, shapes: Shapes, config: tf.compat.v1.ConfigProto) -> bool:
    """Whether `run` is small and self-contained enough to go on the calling thread."""
    chose_threads = config.inter_op_parallelism_threads or config.session_inter_op_thread_pool
    if chose_threads or config.operation_timeout_in_ms or len(run.ops) > _INLINE_OPS:
        return False
    types = op_types(run.ops)
    return (
        len(types) <= _INLINE_OPS
        and not any(is_loop(kind) or may_wait(kind) for kind in set(types))
        and not has_accelerator(config)
        and work([run], shapes) <= _INLINE_WORK
    )


def is_loop(op_type: str) -> bool:
    """Whether this type is a loop, or the one op that each v1 loop has once."""
    return op_type in LOOPS or op_type == "LoopCond"


def has_accelerator(config: tf.compat.v1.ConfigProto) -> bool:
    kinds = {device.device_type for device in tf.config.get_visible_devices()} - {"CPU"}
    return any(config.device_count.get(kind, 1) for kind in kinds)


def elements(tensors: Iterable[tf.Tensor], shapes: Shapes) -> int:
    """About how many elements `tensors` hold."""
    return sum(math.prod(sizes(tensor, shapes)) for tensor in tensors)


def work(runs: Sequence[Signature], shapes: Shapes) -> float:
    """About how many elements `runs` compute."""

    def cost(op: tf.Operation) -> float:
        made = elements(op.outputs, shapes)
        if "MatMul" in op.type and (op.inputs[0].shape.rank or 0) > 1:
            flipped = any(op.node_def.attr[name].b for name in ("transpose_a", "adj_x"))
            return made * sizes(op.inputs[0], shapes)[-2 if flipped else -1] / _PRODUCTS_PER_ELEMENT
        if op.type in ("Conv2D", "Conv3D"):
            window = math.prod(sizes(op.inputs[1], shapes)[:-1])
            return 3 * made * window / _PRODUCTS_PER_ELEMENT  # With both gradients.
        return made

    return sum(elements(run.feeds, shapes) + sum(map(cost, run.ops)) for run in runs)


def sizes(tensor: tf.Tensor, shapes: Shapes) -> Sequence[int]:
    """An estimate of the shape of `tensor`: a size that is not known is taken to be the batch's."""
    if tensor in shapes:
        return shapes[tensor]
    known: list[Any] = [None] if tensor.shape.rank is None else tensor.shape.as_list()
    if None not in known:
        return known
    batch = max((shape[0] for shape in shapes.values() if shape), default=1)
    return [batch if size is None else size for size in known]
