"""Batches of examples of like length, made by queue runners, from `tf.contrib.training`."""

import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

v1 = tf.compat.v1


def bucket(
    tensors: Any,
    which_bucket: Any,
    batch_size: Any,
    num_buckets: int,
    num_threads: int = 1,
    capacity: int = 32,
    bucket_capacities: Any = None,
    shapes: Any = None,
    dynamic_pad: bool = False,
    allow_smaller_final_batch: bool = False,
    keep_input: Any = True,
    shared_name: str | None = None,
    name: str | None = None,
) -> tuple[Any, Any]:
    """The number of a bucket, and a batch of the examples that were sent to it."""
    sizes = _for_each(batch_size, num_buckets)
    capacities = _for_each(bucket_capacities or capacity, num_buckets)
    keys = sorted(tensors) if isinstance(tensors, dict) else range(len(tensors))
    with v1.name_scope(name, "bucket"):
        example = [tf.convert_to_tensor(tensors[key]) for key in keys]
        dtypes = [part.dtype for part in example]
        shapes = [tf.TensorShape(shape) for shape in shapes or [part.shape for part in example]]
        kind = tf.queue.PaddingFIFOQueue if dynamic_pad else tf.queue.FIFOQueue
        queues = [
            kind(room, dtypes, shapes, shared_name=shared_name and f"{shared_name}_{index}")
            for index, room in enumerate(capacities)
        ]
        chosen = tf.queue.QueueBase.from_list(tf.cast(which_bucket, tf.int32), queues)
        send = v1.cond(tf.convert_to_tensor(keep_input), lambda: chosen.enqueue(example), tf.no_op)
        closed = (tf.errors.OutOfRangeError, tf.errors.CancelledError)
        v1.train.add_queue_runner(
            v1.train.QueueRunner(
                queues[0],
                [send] * num_threads,
                close_op=tf.group([queue.close() for queue in queues]),
                cancel_op=tf.group([queue.close(True) for queue in queues]),
                queue_closed_exception_types=closed,
            )
        )

        batches = tf.queue.FIFOQueue(
            capacity, [tf.int32, *dtypes], shared_name=shared_name and f"{shared_name}_top_queue"
        )
        moves = []
        for index, (queue, size) in enumerate(zip(queues, sizes, strict=True)):
            take = queue.dequeue_up_to if allow_smaller_final_batch else queue.dequeue_many
            moves.append(batches.enqueue([index, *tf.nest.flatten(take(size))]))
        v1.train.add_queue_runner(
            v1.train.QueueRunner(batches, moves, queue_closed_exception_types=closed)
        )

        number, *batch = batches.dequeue()
        number.set_shape([])
        fixed = isinstance(batch_size, int) and not allow_smaller_final_batch
        for part, shape in zip(batch, shapes, strict=True):
            part.set_shape(tf.TensorShape([batch_size if fixed else None]).concatenate(shape))
    return number, dict(zip(keys, batch, strict=True)) if isinstance(tensors, dict) else batch


def bucket_by_sequence_length(
    input_length: Any,
    tensors: Any,
    batch_size: Any,
    bucket_boundaries: Sequence[int],
    num_threads: int = 1,
    capacity: int = 32,
    bucket_capacities: Any = None,
    shapes: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Any, Any]:
    """The lengths and the examples of a batch. Further arguments are those of `bucket`."""
    if not bucket_boundaries or any(a >= b for a, b in itertools.pairwise(bucket_boundaries)):
        raise ValueError(f"bucket_boundaries must increase, and are {bucket_boundaries}.")
    keys = sorted(tensors) if isinstance(tensors, dict) else range(len(tensors))
    input_length = tf.convert_to_tensor(input_length)
    _, (lengths, *batch) = bucket(
        [input_length, *(tensors[key] for key in keys)],
        tf.reduce_sum(tf.cast(input_length >= list(bucket_boundaries), tf.int32)),
        batch_size,
        len(bucket_boundaries) + 1,
        num_threads,
        capacity,
        bucket_capacities,
        shapes and [[], *shapes],
        *args,
        **kwargs,
    )
    return lengths, dict(zip(keys, batch, strict=True)) if isinstance(tensors, dict) else batch


def _for_each(value: Any, count: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise ValueError(f"Give one number, or one for each of {count} buckets, not {value}.")
    return values
