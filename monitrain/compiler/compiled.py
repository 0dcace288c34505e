"""Many steps as one loop, compiled by XLA."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.compiler import PreparedRun
from monitrain._tf.graph import editing
from monitrain.compiler.translate import Translation, by_name
from monitrain.graph import Signature

_SCALAR = tf.TensorSpec([], tf.int32)


def compile_loop(
    session: tf.compat.v1.Session,
    runs: Sequence[Signature],
    buffers: Mapping[tf.Tensor, np.ndarray],
    constants: Mapping[tf.Tensor, np.ndarray],
    loss: tf.Tensor | None,
) -> PreparedRun:
    """Add the loop to the graph, as `(start, stop, *buffers) -> (reached, last loss)`.

    It runs steps from `start`, and halts at `stop`, after a step whose loss is not finite, or
    before a step that would fail a check.
    """

    def loop(start: tf.Tensor, stop: tf.Tensor, *tables: tf.Tensor) -> Any:
        passed = []

        def step(number: tf.Tensor) -> tf.Tensor:
            translation = Translation()
            given = {feed: tf.constant(value, feed.dtype) for feed, value in constants.items()}
            for index, run in enumerate(runs):
                for feed, table in zip(buffers, tables, strict=True):
                    given[feed] = tf.gather(table, number * len(runs) + index)
                values = translation.add(run.fetches, {t.name: given[t] for t in run.feeds})
            passed.append(translation.passed())
            last = 0 if loss is None else values[loss.name]
            return tf.cast(tf.reshape(last, []), tf.float64)

        traced = tf.function(step, autograph=False).get_concrete_function(_SCALAR)

        def goes_on(number: tf.Tensor, last: tf.Tensor) -> tf.Tensor:
            # Only what the checks need is computed twice: as a rule, a look at the labels.
            ahead = Translation()
            values = ahead.add(passed, by_name(traced.inputs, [number, *traced.captured_inputs]))
            if ahead.writes:
                raise ValueError("it checks a value that the step itself changes")
            return (number < stop) & tf.math.is_finite(last) & values[passed[0].name]

        first = (start, tf.zeros([], tf.float64))
        return tf.while_loop(goes_on, lambda number, _: (number + 1, traced(number)), first)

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
        feeds += [tf.compat.v1.placeholder(t.dtype, table.shape) for t, table in buffers.items()]
        function = tf.function(loop, autograph=False, jit_compile=True)
        results = function.get_concrete_function(*feeds)(*feeds)
    return PreparedRun(session, feeds, results, inline=not session.sess_str)
