"""Beam search, with the length and coverage penalties of Wu et al. (arXiv:1609.08144)."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from monitrain.tf1.contrib.rnn.parts import size_of
from monitrain.tf1.contrib.seq2seq.attention import AttentionWrapperState
from monitrain.tf1.contrib.seq2seq.decoding import Decoder, has_batch_axis
from monitrain.tf1.contrib.seq2seq.helpers import embedder, start_and_end

v1 = tf.compat.v1
each = tf.nest.map_structure


class BeamSearchDecoderState(NamedTuple):
    cell_state: Any
    log_probs: Any
    finished: Any
    lengths: Any
    accumulated_attention_probs: Any


class BeamSearchDecoderOutput(NamedTuple):
    scores: Any
    predicted_ids: Any
    parent_ids: Any


class FinalBeamSearchDecoderOutput(NamedTuple):
    predicted_ids: Any
    beam_search_decoder_output: Any


def tile_batch(t: Any, multiplier: int, name: str | None = None) -> Any:
    """Repeat each example of each tensor in `t`, once for each beam."""

    def repeat(tensor: Any) -> tf.Tensor:
        tensor = tf.convert_to_tensor(tensor)
        rows = tf.gather(tensor, tf.range(tf.shape(tensor)[0] * multiplier) // multiplier)
        batch = tf.compat.dimension_value(tensor.shape[0])
        known = batch is not None and not tf.is_tensor(multiplier)
        return tf.ensure_shape(rows, [batch * multiplier if known else None, *tensor.shape[1:]])

    with v1.name_scope(name, "tile_batch"):
        return each(repeat, t)


def gather_tree(
    step_ids: Any,
    parent_ids: Any,
    max_sequence_lengths: Any,
    end_token: Any,
    name: str | None = None,
) -> tf.Tensor:
    """Each final beam's ids, [time, batch, beam], with `end_token` from the first one on."""
    with v1.name_scope(name, "GatherTree"):
        step_ids = tf.convert_to_tensor(step_ids)
        ids = tf.gather(step_ids, _ancestors(parent_ids, max_sequence_lengths), batch_dims=2)
        late = tf.range(tf.shape(ids)[0])[:, None] >= max_sequence_lengths
        ends = tf.cast(tf.equal(ids, end_token) | late[..., None], tf.int32)
        return tf.ensure_shape(tf.where(tf.cumsum(ends) > 0, end_token, ids), step_ids.shape)


def _ancestors(parent_ids: Any, lengths: Any) -> tf.Tensor:
    """Which beam each final beam was at each step. Steps past an example's length move none."""
    steps, batch, width = tf.unstack(tf.shape(parent_ids), 3)
    final = tf.tile(tf.range(width)[None], [batch, 1])
    within = tf.range(steps)[:, None] < lengths
    parents = tf.where(within[..., None], parent_ids, final)
    moves = tf.concat([parents[1:], final[None]], 0)
    return tf.scan(
        lambda beams, move: tf.reshape(_follow(move, beams), tf.shape(final)),
        moves,
        final,
        reverse=True,
    )


class BeamSearchDecoder(Decoder):
    """Keeps the `beam_width` best hypotheses. The initial state must come from `tile_batch`."""

    def __init__(
        self,
        cell: Any,
        embedding: Any,
        start_tokens: Any,
        end_token: Any,
        initial_state: Any,
        beam_width: int,
        output_layer: Any = None,
        length_penalty_weight: Any = 0.0,
        coverage_penalty_weight: Any = 0.0,
        reorder_tensor_arrays: bool = True,
    ) -> None:
        self._cell, self._output_layer, self._beam_width = cell, output_layer, beam_width
        self._embedding_fn = embedder(embedding)
        start_tokens, self._end_token = start_and_end(start_tokens, end_token)
        self._batch_size = size_of(start_tokens, 0)
        self._start_tokens = tf.tile(start_tokens[:, None], [1, beam_width])
        self._start_inputs = self._embedding_fn(self._start_tokens)
        self._initial_cell_state = each(self._split, initial_state)
        self._length_penalty_weight = length_penalty_weight
        self._coverage_penalty_weight = coverage_penalty_weight
        self._covers = tf.is_tensor(coverage_penalty_weight) or coverage_penalty_weight != 0
        self._reorder_tensor_arrays = reorder_tensor_arrays

    @property
    def batch_size(self) -> Any:
        return tf.convert_to_tensor(self._batch_size)

    @property
    def tracks_own_finished(self) -> bool:
        return True

    @property
    def output_size(self) -> Any:
        return BeamSearchDecoderOutput(*[tf.TensorShape([self._beam_width])] * 3)

    @property
    def output_dtype(self) -> Any:
        dtype = tf.nest.flatten(self._initial_cell_state)[0].dtype
        return BeamSearchDecoderOutput(dtype, tf.int32, tf.int32)

    def initialize(self, name: str | None = None) -> tuple[Any, Any, Any]:
        # The beams start out equal, so all but the first are ruled out.
        lengths = tf.zeros_like(self._start_tokens, tf.int64)
        spare = tf.range(self._beam_width, dtype=tf.int64) > lengths
        log_probs = tf.cast(tf.where(spare, -np.inf, 0.0), self.output_dtype.scores)
        cell_state = self._initial_cell_state
        coverage = _alignments(cell_state) if self._covers else ()
        state = BeamSearchDecoderState(cell_state, log_probs, spare, lengths, coverage)
        return spare, self._start_inputs, state

    def step(self, time: Any, inputs: Any, state: Any, name: str | None = None) -> tuple:
        outputs, cell_state = self._cell(*each(self._merge, (inputs, state.cell_state)))
        logits, cell_state = each(self._split, (outputs, cell_state))
        if self._output_layer is not None:
            logits = self._output_layer(logits)

        # A candidate is a beam and a word. A finished beam can only repeat the end, at no cost.
        words, dtype, done = size_of(logits, -1), logits.dtype, state.finished[..., None]
        is_end = tf.equal(tf.range(words), self._end_token)
        only_end = tf.where(is_end, tf.zeros([], dtype), dtype.min)
        log_probs = state.log_probs[..., None] + tf.where(done, only_end, tf.nn.log_softmax(logits))
        lengths = tf.cast(state.lengths[..., None] + tf.cast(~done & ~is_end, tf.int64), dtype)
        scores = log_probs / ((5 + lengths) / 6) ** tf.cast(self._length_penalty_weight, dtype)
        coverage = state.accumulated_attention_probs
        if self._covers:
            coverage += _alignments(cell_state) * tf.cast(~done, dtype)
            capped = tf.where(coverage > 0, tf.minimum(coverage, 1), 1)
            penalty = tf.reduce_sum(tf.math.log(capped), 2, keepdims=True)
            scores += self._coverage_penalty_weight * penalty * tf.cast(done, dtype)

        def flat(candidates: Any) -> tf.Tensor:
            return tf.reshape(candidates, [self._batch_size, -1])

        scores, best = tf.math.top_k(flat(scores), self._beam_width)
        parents, ids = best // words, best % words
        kept = each(lambda part: _follow(part, parents), (cell_state, *state[2:4], coverage))
        cell_state, was_finished, lengths, coverage = kept
        finished = was_finished | tf.equal(ids, self._end_token)
        lengths += tf.cast(~was_finished, tf.int64)
        log_probs = _follow(flat(log_probs), best)
        state = BeamSearchDecoderState(cell_state, log_probs, finished, lengths, coverage)
        inputs = v1.cond(
            tf.reduce_all(finished), lambda: self._start_inputs, lambda: self._embedding_fn(ids)
        )
        return BeamSearchDecoderOutput(scores, ids, parents), state, inputs, finished

    def finalize(self, outputs: Any, final_state: Any, sequence_lengths: Any) -> tuple[Any, Any]:
        lengths = tf.cast(final_state.lengths, tf.int32)
        longest = tf.reduce_max(lengths, 1)
        ids = gather_tree(outputs.predicted_ids, outputs.parent_ids, longest, self._end_token)

        def reorder(part: Any) -> Any:
            if not isinstance(part, tf.TensorArray):
                return part
            history = part.stack()
            steps = tf.shape(outputs.parent_ids)[0]
            within = tf.range(steps)[:, None, None] < lengths
            ancestors = _ancestors(outputs.parent_ids, longest)
            beams = tf.where(within, ancestors, tf.range(self._beam_width))
            rows = tf.reshape(history, [steps, self._batch_size, self._beam_width, -1])
            return tf.reshape(tf.gather(rows, beams, batch_dims=2), tf.shape(history))

        if self._reorder_tensor_arrays:
            final_state = final_state._replace(cell_state=each(reorder, final_state.cell_state))
        return FinalBeamSearchDecoderOutput(ids, outputs), final_state

    def _split(self, part: Any) -> Any:
        """From [batch * beam, ...] to [batch, beam, ...]."""
        return _reshape(part, [self._batch_size, self._beam_width], 1)

    def _merge(self, part: Any) -> Any:
        return _reshape(part, [self._batch_size * self._beam_width], 2)


def _reshape(part: Any, leading: list[Any], first_kept: int) -> Any:
    if not has_batch_axis(part):
        return part
    kept = [size_of(part, axis) for axis in range(first_kept, part.shape.rank)]
    return tf.reshape(part, leading + kept)


def _follow(part: Any, beams: Any) -> Any:
    return tf.gather(part, beams, batch_dims=1) if has_batch_axis(part) else part


def _alignments(cell_state: Any) -> tf.Tensor:
    """The mean of all the alignments in a cell's state, or in its layers' states."""
    layers = [cell_state] if isinstance(cell_state, AttentionWrapperState) else cell_state
    found = [
        tf.reduce_mean(tf.nest.flatten(layer.alignments), 0)
        for layer in (layers if isinstance(layers, tuple | list) else ())
        if isinstance(layer, AttentionWrapperState)
    ]
    if not found:
        raise ValueError("coverage_penalty_weight needs a cell with an AttentionWrapper.")
    return tf.reduce_mean(found, 0)
