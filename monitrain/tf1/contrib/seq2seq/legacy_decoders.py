"""The decoders of `tf.contrib.legacy_seq2seq`. A sequence is a list of a tensor for each step."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from monitrain.tf1.contrib.rnn.parts import Linear, additive_attention, weighted_sum, width

v1 = tf.compat.v1

Decoded = tuple[list[Any], Any]
"""The output of each step, and the last state."""


def rnn_decoder(
    decoder_inputs: Sequence[Any],
    initial_state: Any,
    cell: Any,
    loop_function: Callable | None = None,
    scope: Any = None,
) -> Decoded:
    """Run `cell`. `loop_function(last_output, step)` replaces every input but the first."""
    with v1.variable_scope(scope or "rnn_decoder"):
        return _unroll(cell, decoder_inputs, initial_state, loop_function)


def attention_decoder(
    decoder_inputs: Sequence[Any],
    initial_state: Any,
    attention_states: Any,
    cell: Any,
    output_size: int | None = None,
    num_heads: int = 1,
    loop_function: Callable | None = None,
    dtype: Any = None,
    scope: Any = None,
    initial_state_attention: bool = False,
) -> Decoded:
    """`rnn_decoder` with attention over [batch, time, depth] states (arXiv:1412.7449)."""
    if not decoder_inputs or num_heads < 1:
        raise ValueError("attention_decoder needs at least one input and one head.")
    depth = width(attention_states)

    def head(index: int) -> Callable:
        keys = attention_states @ v1.get_variable(f"AttnW_{index}", [1, 1, depth, depth])[0, 0]
        vector = v1.get_variable(f"AttnV_{index}", [depth])
        with v1.variable_scope(f"Attention_{index}"):
            to_query = Linear(initial_state, depth, True)
        return lambda state: weighted_sum(
            tf.nn.softmax(additive_attention(keys, to_query(state), vector)), attention_states
        )

    def step(inputs: Any, states: Any) -> Any:
        state, contexts = states
        parts = [inputs, *contexts]
        output, state = cell(Linear(parts, width(inputs), True)(parts), state)
        contexts = [attend(state) for attend in heads]
        with v1.variable_scope("AttnOutputProjection"):
            parts = [output, *contexts]
            output = Linear(parts, output_size or cell.output_size, True)(parts)
        return output, (state, contexts)

    with v1.variable_scope(scope or "attention_decoder", dtype=dtype):
        heads = [head(index) for index in range(num_heads)]
        nothing = tf.zeros([tf.shape(decoder_inputs[0])[0], depth], attention_states.dtype)
        first = [attend(initial_state) if initial_state_attention else nothing for attend in heads]
        outputs, (state, _) = _unroll(step, decoder_inputs, (initial_state, first), loop_function)
    return outputs, state


def embedding_rnn_decoder(
    decoder_inputs: Sequence[Any],
    initial_state: Any,
    cell: Any,
    num_symbols: int,
    embedding_size: int,
    output_projection: Any = None,
    feed_previous: bool = False,
    update_embedding_for_previous: bool = True,
    scope: Any = None,
) -> Decoded:
    """`rnn_decoder` on ids. With `feed_previous`, it reads its own likeliest ids."""
    with v1.variable_scope(scope or "embedding_rnn_decoder"):
        table = v1.get_variable("embedding", [num_symbols, embedding_size])
        greedy = extract_argmax_and_embed(table, output_projection, update_embedding_for_previous)
        inputs = [v1.nn.embedding_lookup(table, ids) for ids in decoder_inputs]
        return rnn_decoder(inputs, initial_state, cell, greedy if feed_previous else None)


def embedding_attention_decoder(
    decoder_inputs: Sequence[Any],
    initial_state: Any,
    attention_states: Any,
    cell: Any,
    num_symbols: int,
    embedding_size: int,
    num_heads: int = 1,
    output_size: int | None = None,
    output_projection: Any = None,
    feed_previous: bool = False,
    update_embedding_for_previous: bool = True,
    dtype: Any = None,
    scope: Any = None,
    initial_state_attention: bool = False,
) -> Decoded:
    """`attention_decoder` on ids."""
    with v1.variable_scope(scope or "embedding_attention_decoder", dtype=dtype):
        table = v1.get_variable("embedding", [num_symbols, embedding_size])
        greedy = extract_argmax_and_embed(table, output_projection, update_embedding_for_previous)
        return attention_decoder(
            [v1.nn.embedding_lookup(table, ids) for ids in decoder_inputs],
            initial_state,
            attention_states,
            cell,
            output_size,
            num_heads,
            greedy if feed_previous else None,
            initial_state_attention=initial_state_attention,
        )


def extract_argmax_and_embed(
    embedding: Any, output_projection: Any = None, update_embedding: bool = True
) -> Callable:
    """A `loop_function` that gives the embedding of the last output's likeliest id."""

    def embed(output: Any, step: int) -> tf.Tensor:
        if output_projection is not None:
            output = v1.nn.xw_plus_b(output, *output_projection)
        vectors = v1.nn.embedding_lookup(embedding, tf.argmax(output, 1))
        return vectors if update_embedding else tf.stop_gradient(vectors)

    return embed


def _unroll(cell: Any, steps: Sequence[Any], state: Any, loop_function: Callable | None) -> Decoded:
    outputs: list[Any] = []
    for index, inputs in enumerate(steps):
        if index:
            v1.get_variable_scope().reuse_variables()
            if loop_function:
                with v1.variable_scope("loop_function"):
                    inputs = loop_function(outputs[-1], index)
        output, state = cell(inputs, state)
        outputs.append(output)
    return outputs, state
