"""Bidirectional layers, each of which reads both directions of the one below."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

v1 = tf.compat.v1


def stack_bidirectional_rnn(
    cells_fw: Sequence[Any],
    cells_bw: Sequence[Any],
    inputs: Any,
    initial_states_fw: Sequence[Any] | None = None,
    initial_states_bw: Sequence[Any] | None = None,
    dtype: Any = None,
    sequence_length: Any = None,
    scope: Any = None,
) -> tuple[Any, tuple, tuple]:
    def layer(below: Any, forward: Any, backward: Any, *states: Any) -> Any:
        return v1.nn.static_bidirectional_rnn(
            forward, backward, below, *states, dtype, sequence_length, v1.get_variable_scope()
        )

    return _stack(layer, inputs, cells_fw, cells_bw, initial_states_fw, initial_states_bw, scope)


def stack_bidirectional_dynamic_rnn(
    cells_fw: Sequence[Any],
    cells_bw: Sequence[Any],
    inputs: Any,
    initial_states_fw: Sequence[Any] | None = None,
    initial_states_bw: Sequence[Any] | None = None,
    dtype: Any = None,
    sequence_length: Any = None,
    parallel_iterations: int | None = None,
    time_major: bool = False,
    scope: Any = None,
    swap_memory: bool = False,
) -> tuple[Any, tuple, tuple]:
    options = (dtype, parallel_iterations, swap_memory, time_major)

    def layer(below: Any, forward: Any, backward: Any, *states: Any) -> Any:
        outputs, last = v1.nn.bidirectional_dynamic_rnn(
            forward, backward, below, sequence_length, *states, *options
        )
        return tf.concat(outputs, 2), *last

    return _stack(layer, inputs, cells_fw, cells_bw, initial_states_fw, initial_states_bw, scope)


def _stack(
    layer: Callable,
    inputs: Any,
    cells_fw: Any,
    cells_bw: Any,
    states_fw: Any,
    states_bw: Any,
    scope: Any,
) -> tuple[Any, tuple, tuple]:
    zero_states = [None] * len(cells_fw)
    lists = (cells_fw, cells_bw, states_fw or zero_states, states_bw or zero_states)
    if not cells_fw or len(set(map(len, lists))) > 1:
        raise ValueError("Give each layer one cell, and any initial state, for both directions.")
    last_states = []
    with v1.variable_scope(scope or "stack_bidirectional_rnn"):
        for index, arguments in enumerate(zip(*lists, strict=True)):
            with v1.variable_scope(f"cell_{index}"):
                inputs, *last = layer(inputs, *arguments)
            last_states.append(last)
    last_fw, last_bw = zip(*last_states, strict=True)
    return inputs, last_fw, last_bw
