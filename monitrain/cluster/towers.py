"""Splits each batch over one machine's devices, by copying the ops that lead to the gradients."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from monitrain._tf.cluster import set_device
from monitrain._tf.graph import editing
from monitrain._tf.rewiring import move_waiters
from monitrain.cluster.gradients import (
    Gradients,
    batch_rows,
    is_variable,
    mean_weight,
    source,
    supply,
)
from monitrain.errors import UsageError
from monitrain.graph import (
    ENTERS,
    Copies,
    changes_state,
    copy_ops,
    downstream,
    draws,
    is_random_type,
    is_write,
    upstream,
)
from monitrain.model import Model

_OF_A_V1_LOOP = ENTERS | {"StackV2", "TensorArrayV3"}


def replicate(model: Model, calls: Sequence[Gradients], count: int) -> Model:
    """`model`, with gradients and loss averaged over `count` towers. The variables are shared."""
    devices = _devices(count)
    taps = [tap for call in calls for tap in call.taps]
    loss = model.step_loss
    wanted = [*map(source, taps), *([] if loss is None else [loss])]
    with editing(model.graph), model.graph.name_scope("towers"):
        weights = [mean_weight(model, call.losses) for call in calls]
        weights += [] if loss is None else [mean_weight(model, [loss])]
        needed = upstream([*wanted, *weights])
        columns = _columns(model, needed)
        ops = _per_tower(columns, needed)
        rows = batch_rows(model, wanted)
        sizes = (rows + tf.range(count - 1, -1, -1)) // count
        parts = {column: tf.split(column, sizes, num=count) for column in columns}
        towers = [
            _tower(ops, {column: parts[column][i] for column in columns}, i, device)
            for i, device in enumerate(devices)
        ]

        def shares(weight: tf.Tensor) -> list[tf.Tensor]:
            each = tf.stack([tower[weight] for tower in towers])
            each = tf.where(sizes > 0, each, tf.zeros_like(each))
            return tf.unstack(tf.math.divide_no_nan(each, tf.reduce_sum(each)), count)

        def weighted(tensor: tf.Tensor, shares: list[tf.Tensor]) -> list[tf.Tensor]:
            return [  # An empty tower's mean is NaN.
                tf.math.multiply_no_nan(tower[tensor], tf.cast(share, tensor.dtype))
                for tower, share in zip(towers, shares, strict=True)
            ]

        for call, by in zip(calls, map(shares, weights), strict=False):
            for tap in call.dense:
                supply(tap, tf.add_n(weighted(source(tap), by)))
            for values, indices in call.sparse:
                supply(values, tf.concat(weighted(source(values), by), 0))
                own = source(indices)
                supply(indices, tf.concat([tower[own] for tower in towers], 0))
        if loss is None:
            return model
        mean = tf.add_n(weighted(loss, shares(weights[-1])), name="loss")
        move_waiters(loss.op, mean.op, keep=upstream([mean]))
        return dataclasses.replace(model, train_loss=mean)


def _devices(count: int) -> list[str]:
    gpus = len(tf.config.get_visible_devices("GPU"))
    if 0 < gpus < count:
        raise UsageError(f"devices={count}, but TensorFlow sees {gpus} GPUs.")
    return [f"/device:{'GPU' if gpus else 'CPU'}:{index}" for index in range(count)]


def _columns(model: Model, needed: Collection[tf.Operation]) -> list[tf.Tensor]:
    """The inputs that have a row for each example."""
    columns = []
    for name, tensor in model.inputs.items():
        if not any(part.op in needed for part in tf.nest.flatten(tensor, expand_composites=True)):
            continue
        if not isinstance(tensor, tf.Tensor) or (
            tensor.shape.rank and tensor.shape[:1].is_fully_defined()
        ):
            raise UsageError(
                f"With devices > 1 the input {name!r} is split by rows, so it must be a dense "
                "tensor whose first dimension is None."
            )
        columns += [] if tensor.shape.rank == 0 else [tensor]
    return columns


def _per_tower(columns: list[tf.Tensor], needed: Collection[tf.Operation]) -> list[tf.Operation]:
    """What follows from the batch or from chance. An update stays single, as it is run once."""
    allowed = {op for op in needed if not is_write(op.type)}
    first = [op for op in needed if op.type in _OF_A_V1_LOOP or draws(op)]
    reached = downstream([*columns, *first], allowed)
    ops = [op for op in needed if op in reached]
    if writer := next(filter(changes_state, ops), None):
        raise UsageError(
            f"With devices > 1, {writer.name} would update its variables once on each device. "
            "Make that update outside the cond, loop or function, or use one worker a device."
        )
    return ops


def _tower(
    ops: list[tf.Operation], parts: dict[tf.Tensor, tf.Tensor], index: int, device: str
) -> Copies:
    def reseed(node: Any) -> None:  # Or every tower would draw the same noise for its rows.
        if is_random_type(node.op) and (node.attr["seed"].i or node.attr["seed2"].i):
            node.attr["seed"].i += index << 32

    with tf.name_scope(f"tower_{index}"):
        copies = copy_ops(ops, parts, edit=reseed, own_functions=True)
    for op in ops:
        if not any(map(is_variable, op.inputs)):  # Such an op runs where its variable is.
            set_device(copies[op], device)
    return copies
