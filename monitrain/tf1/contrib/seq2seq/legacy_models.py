"""The whole models and the losses of `tf.contrib.legacy_seq2seq`."""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from monitrain.tf1.contrib.rnn.wrappers import EmbeddingWrapper, OutputProjectionWrapper
from monitrain.tf1.contrib.seq2seq.legacy_decoders import (
    Decoded,
    embedding_attention_decoder,
    embedding_rnn_decoder,
    rnn_decoder,
)

v1 = tf.compat.v1

_unused_copies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def basic_rnn_seq2seq(
    encoder_inputs: Sequence[Any],
    decoder_inputs: Sequence[Any],
    cell: Any,
    dtype: Any = tf.float32,
    scope: Any = None,
) -> Decoded:
    """Encode with a copy of `cell`, and decode from its last state."""
    with v1.variable_scope(scope or "basic_rnn_seq2seq"):
        _, state = v1.nn.static_rnn(_copy(cell), encoder_inputs, dtype=dtype)
        return rnn_decoder(decoder_inputs, state, cell)


def tied_rnn_seq2seq(
    encoder_inputs: Sequence[Any],
    decoder_inputs: Sequence[Any],
    cell: Any,
    loop_function: Callable | None = None,
    dtype: Any = tf.float32,
    scope: Any = None,
) -> Decoded:
    """Encode and decode with the same variables."""
    scope = scope or "tied_rnn_seq2seq"
    with v1.variable_scope("combined_tied_rnn_seq2seq") as outer:
        _, state = v1.nn.static_rnn(cell, encoder_inputs, dtype=dtype, scope=scope)
        outer.reuse_variables()
        return rnn_decoder(decoder_inputs, state, cell, loop_function, scope)


def embedding_rnn_seq2seq(
    encoder_inputs: Sequence[Any],
    decoder_inputs: Sequence[Any],
    cell: Any,
    num_encoder_symbols: int,
    num_decoder_symbols: int,
    embedding_size: int,
    output_projection: Any = None,
    feed_previous: Any = False,
    dtype: Any = None,
    scope: Any = None,
) -> Decoded:
    """`basic_rnn_seq2seq` on ids. It outputs logits, unless given an `output_projection`."""
    with v1.variable_scope(scope or "embedding_rnn_seq2seq", dtype=dtype):
        _, state = _encode(cell, encoder_inputs, num_encoder_symbols, embedding_size)
        if output_projection is None:
            cell = OutputProjectionWrapper(cell, num_decoder_symbols)
        arguments = (decoder_inputs, state, cell, num_decoder_symbols, embedding_size)
        return _decode(
            feed_previous,
            lambda **feeding: embedding_rnn_decoder(*arguments, output_projection, **feeding),
        )


def embedding_attention_seq2seq(
    encoder_inputs: Sequence[Any],
    decoder_inputs: Sequence[Any],
    cell: Any,
    num_encoder_symbols: int,
    num_decoder_symbols: int,
    embedding_size: int,
    num_heads: int = 1,
    output_projection: Any = None,
    feed_previous: Any = False,
    dtype: Any = None,
    scope: Any = None,
    initial_state_attention: bool = False,
) -> Decoded:
    """`embedding_rnn_seq2seq` with attention over the encoder's outputs."""
    with v1.variable_scope(scope or "embedding_attention_seq2seq", dtype=dtype):
        encoded, state = _encode(cell, encoder_inputs, num_encoder_symbols, embedding_size)
        if output_projection is None:
            cell = OutputProjectionWrapper(cell, num_decoder_symbols)
        arguments = (decoder_inputs, state, tf.stack(encoded, 1), cell, num_decoder_symbols)
        return _decode(
            feed_previous,
            lambda **feeding: embedding_attention_decoder(
                *arguments,
                embedding_size,
                num_heads,
                output_projection=output_projection,
                initial_state_attention=initial_state_attention,
                **feeding,
            ),
        )


def sequence_loss_by_example(
    logits: Sequence[Any],
    targets: Sequence[Any],
    weights: Sequence[Any],
    average_across_timesteps: bool = True,
    softmax_loss_function: Callable | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """Each example's weighted cross-entropy."""
    if not len(logits) == len(targets) == len(weights):
        counts = f"{len(logits)} logits, {len(targets)} targets and {len(weights)} weights"
        raise ValueError(f"The lists must be equally long, and there are {counts}.")
    loss = softmax_loss_function or _cross_entropy
    with v1.name_scope(name, "sequence_loss_by_example"):
        steps = zip(logits, targets, weights, strict=True)
        total = tf.add_n([loss(labels=ids, logits=step) * weight for step, ids, weight in steps])
        return total / (tf.add_n(list(weights)) + 1e-12) if average_across_timesteps else total


def sequence_loss(
    logits: Sequence[Any],
    targets: Sequence[Any],
    weights: Sequence[Any],
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    softmax_loss_function: Callable | None = None,
    name: str | None = None,
) -> tf.Tensor:
    with v1.name_scope(name, "sequence_loss"):
        losses = sequence_loss_by_example(
            logits, targets, weights, average_across_timesteps, softmax_loss_function
        )
        total = tf.reduce_sum(losses)
        batch = tf.cast(tf.shape(targets[0])[0], total.dtype)
        return total / batch if average_across_batch else total


def model_with_buckets(
    encoder_inputs: Sequence[Any],
    decoder_inputs: Sequence[Any],
    targets: Sequence[Any],
    weights: Sequence[Any],
    buckets: Sequence[tuple[int, int]],
    seq2seq: Callable,
    softmax_loss_function: Callable | None = None,
    per_example_loss: bool = False,
    name: str | None = None,
) -> tuple[list[Any], list[Any]]:
    """Build `seq2seq` for each pair of lengths, on shared variables. Gives outputs and losses."""
    if len(encoder_inputs) < buckets[-1][0] or min(len(targets), len(weights)) < buckets[-1][1]:
        raise ValueError(f"The inputs, targets and weights must fill the bucket {buckets[-1]}.")
    loss = sequence_loss_by_example if per_example_loss else sequence_loss
    outputs: list[Any] = []
    losses = []
    with v1.name_scope(name, "model_with_buckets"):
        for read, written in buckets:
            with v1.variable_scope(v1.get_variable_scope(), reuse=bool(outputs) or None):
                outputs.append(seq2seq(encoder_inputs[:read], decoder_inputs[:written])[0])
                scored = (outputs[-1], targets[:written], weights[:written])
                losses.append(loss(*scored, softmax_loss_function=softmax_loss_function))
    return outputs, losses


def _copy(cell: Any) -> Any:
    """A cell like `cell` as it was first given, since a later bucket finds it with variables."""
    operations = v1.get_default_graph().get_operations()
    shared = {id(tensor): tensor for op in operations for tensor in op.outputs}  # As a keep_prob.
    if cell not in _unused_copies:
        _unused_copies[cell] = copy.deepcopy(cell, dict(shared))
    return copy.deepcopy(_unused_copies[cell], shared)


def _encode(cell: Any, ids: Sequence[Any], symbols: int, size: int) -> Decoded:
    encoder = EmbeddingWrapper(_copy(cell), symbols, size)
    return v1.nn.static_rnn(encoder, ids, dtype=v1.get_variable_scope().dtype)


def _decode(feed_previous: Any, decoder: Callable[..., Decoded]) -> Decoded:
    """Build the decoder, or both kinds if `feed_previous` is a tensor."""
    if isinstance(feed_previous, bool):
        return decoder(feed_previous=feed_previous)

    def branch(feeding: bool) -> Decoded:
        with v1.variable_scope(v1.get_variable_scope(), reuse=not feeding or None):
            return decoder(feed_previous=feeding, update_embedding_for_previous=False)

    return v1.cond(feed_previous, lambda: branch(True), lambda: branch(False), strict=True)


def _cross_entropy(labels: Any, logits: Any) -> tf.Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.reshape(labels, [-1]), logits)
