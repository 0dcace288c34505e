"""Many steps as one loop, compiled by XLA."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from monitrain._tf.engine import PreparedRun
from monitrain._tf.graph import editing
from monitrain.engine.translate import Translation
from monitrain.graphs import Signature


def compile_loop(
    session: tf.compat.v1.Session,
    runs: Sequence[Signature],
    buffers: Mapping[tf.Tensor, np.ndarray],
    constants: Mapping[tf.Tensor, np.ndarray],
    loss: tf.Tensor | None,
) -> PreparedRun:
    """Add the loop to the graph, as `(start, stop, *buffers) -> (reached, last loss, passed)`.

    It runs steps from `start` until `stop`, or until one gives a loss that is not finite or fails
    a check. `reached` is the step after that one. If a check failed, the whole call is undone.
    """
    written: dict[tf.Tensor, None] = {}

    def step(number: tf.Tensor, rows: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        translation = Translation()
        fixed = {feed: tf.constant(value, feed.dtype) for feed, value in constants.items()}
        for index, run in enumerate(runs):
            row = number * len(runs) + index
            batch = {
                feed: tf.gather(all_rows, row) for feed, all_rows in zip(buffers, rows, strict=True)
            }
            given = batch | fixed
            values = translation.add_run(run, {feed: given[feed] for feed in run.feeds})
        written.update(translation.written)
        last = tf.zeros([]) if loss is None else tf.reshape(values[loss], [])
        return [number + 1, tf.cast(last, tf.float64), translation.passed()]

    def loop(start: tf.Tensor, stop: tf.Tensor, *rows: tf.Tensor) -> list[tf.Tensor]:
        traced = tf.function(step, autograph=False).get_concrete_function(start, rows)
        before = {handle: _read(handle) for handle in written}
        reached, last, passed = tf.while_loop(
            lambda number, last, passed: (number < stop) & tf.math.is_finite(last) & passed,
            lambda number, *_: traced(number, rows),
            [start, tf.zeros([], tf.float64), True],
        )

        def undo() -> tf.Operation:
            return tf.group(
                [tf.raw_ops.AssignVariableOp(resource=h, value=old) for h, old in before.items()]
            )

        tf.cond(passed, tf.no_op, undo)
        return [reached, last, passed]

    graph = session.graph
    with (
        editing(graph),
        graph.control_dependencies(None),
        graph.colocate_with(None, ignore_existing=True),
        graph.device(None),
        graph.name_scope(None),
        graph.name_scope("monitrain_loop"),
    ):
        feeds = [tf.compat.v1.placeholder(tf.int32, []) for _ in ("start", "stop")]
        feeds += [
            tf.compat.v1.placeholder(feed.dtype, rows.shape) for feed, rows in buffers.items()
        ]
        results = tf.function(loop, autograph=False, jit_compile=True)(*feeds)
    return PreparedRun(session, feeds, results, inline=True)


def _read(handle: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=handle.op.get_attr("dtype"))
