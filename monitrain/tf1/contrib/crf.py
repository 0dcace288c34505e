"""`tf.contrib.crf`: a linear-chain conditional random field.

`inputs` are [batch, time, tags] scores. `transition_params[a, b]` scores tag b after tag a.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.tf1.contrib.rnn.parts import width

v1 = tf.compat.v1


def crf_log_likelihood(
    inputs: Any, tag_indices: Any, sequence_lengths: Any, transition_params: Any = None
) -> tuple[tf.Tensor, Any]:
    """Each sequence's log-likelihood, and the transitions, which are a new variable by default."""
    inputs = tf.convert_to_tensor(inputs)
    if transition_params is None:
        transition_params = v1.get_variable("transitions", [width(inputs)] * 2)
    score = crf_sequence_score(inputs, tag_indices, sequence_lengths, transition_params)
    return score - crf_log_norm(inputs, sequence_lengths, transition_params), transition_params


def crf_sequence_score(
    inputs: Any, tag_indices: Any, sequence_lengths: Any, transition_params: Any
) -> tf.Tensor:
    unary = crf_unary_score(tag_indices, sequence_lengths, inputs)
    return unary + crf_binary_score(tag_indices, sequence_lengths, transition_params)


def crf_unary_score(tag_indices: Any, sequence_lengths: Any, inputs: Any) -> tf.Tensor:
    tags, within = _without_padding(tag_indices, sequence_lengths)
    return _sum_where(within, tf.gather(inputs, tags, axis=2, batch_dims=2))


def crf_binary_score(tag_indices: Any, sequence_lengths: Any, transition_params: Any) -> tf.Tensor:
    tags, within = _without_padding(tag_indices, sequence_lengths)
    pairs = tags[:, :-1] * tf.shape(transition_params, tags.dtype)[0] + tags[:, 1:]
    return _sum_where(within[:, 1:], tf.gather(tf.reshape(transition_params, [-1]), pairs))


def crf_log_norm(inputs: Any, sequence_lengths: Any, transition_params: Any) -> tf.Tensor:
    """The log of the summed weight of all tag sequences."""
    totals = _forward(tf.reduce_logsumexp, inputs, sequence_lengths, transition_params)
    empty = tf.convert_to_tensor(sequence_lengths) <= 0
    return tf.where(empty, tf.zeros([], totals.dtype), tf.reduce_logsumexp(totals[-1], 1))


def crf_decode(potentials: Any, transition_params: Any, sequence_length: Any) -> tuple[Any, Any]:
    """The best tags, with zeros past each length, and their score."""
    potentials = tf.convert_to_tensor(potentials)
    best = _forward(tf.reduce_max, potentials, sequence_length, transition_params)
    lengths = tf.maximum(tf.cast(sequence_length, tf.int32), 1)
    into = tf.transpose(transition_params)

    def back(following: Any, step: Any) -> tf.Tensor:
        time, scores = step
        scores = v1.where(time + 1 < lengths, scores + tf.gather(into, following), scores)
        tags = tf.where(time < lengths, tf.argmax(scores, 1, tf.int32), 0)
        return tf.ensure_shape(tags, following.shape)

    steps = (tf.range(tf.shape(best)[0]), best)
    tags = tf.scan(back, steps, tf.zeros_like(lengths), reverse=True)
    return tf.ensure_shape(tf.transpose(tags), potentials.shape[:2]), tf.reduce_max(best[-1], 1)


def viterbi_decode(score: Any, transition_params: Any) -> tuple[list[Any], Any]:
    """`crf_decode` in NumPy, for one [time, tags] sequence."""
    best, choices = score[0], []
    for step in score[1:]:
        paths = best[:, None] + transition_params
        choices.append(paths.argmax(0))
        best = step + paths.max(0)
    tags = [best.argmax()]
    for choice in reversed(choices):
        tags.append(choice[tags[-1]])
    return tags[::-1], np.max(best)


def _forward(combine: Any, inputs: Any, lengths: Any, transitions: Any) -> tf.Tensor:
    """For each step and tag, `combine` over the paths that end there. Padding changes nothing."""
    steps, lengths = tf.transpose(inputs, [1, 0, 2]), tf.cast(lengths, tf.int32)
    transitions = tf.convert_to_tensor(transitions)

    def advance(before: Any, step: Any) -> tf.Tensor:
        time, scores = step
        after = scores + combine(before[:, :, None] + transitions, 1)
        return tf.ensure_shape(v1.where((time > 0) & (time < lengths), after, before), before.shape)

    return tf.scan(advance, (tf.range(tf.shape(steps)[0]), steps), steps[0])


def _without_padding(tags: Any, lengths: Any) -> tuple[tf.Tensor, tf.Tensor]:
    tags = tf.cast(tags, tf.int32)
    within = tf.sequence_mask(lengths, tf.shape(tags)[1])
    return tf.where(within, tags, 0), within


def _sum_where(within: Any, scores: Any) -> tf.Tensor:
    return tf.reduce_sum(scores * tf.cast(within, scores.dtype), 1)
