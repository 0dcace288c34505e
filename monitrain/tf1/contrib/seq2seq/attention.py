"""The cell that adds attention to another cell."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from monitrain.tf1.contrib.rnn.parts import RNNCell, skip_autograph, weighted_sum, width

v1 = tf.compat.v1

_WRONG_BATCH = (
    "The attention's memory and the decoder have different batch sizes. For a beam search, pass "
    "the memory, its lengths and the encoder's state through tile_batch, and give zero_state the "
    "batch size times the beam width."
)


class AttentionWrapperState(NamedTuple):
    cell_state: Any
    attention: Any
    time: Any
    alignments: Any
    alignment_history: Any
    attention_state: Any

    def clone(self, **kwargs: Any) -> "AttentionWrapperState":
        """A copy with some fields replaced. New tensors take the shapes of the old."""

        def like(old: Any, new: Any) -> Any:
            both = isinstance(old, tf.Tensor) and isinstance(new, tf.Tensor)
            return tf.ensure_shape(new, old.shape) if both and old is not new else new

        return tf.nest.map_structure(like, self, self._replace(**kwargs))


def compute_attention(
    attention_mechanism: Any, cell_output: Any, attention_state: Any, attention_layer: Any
) -> tuple[Any, Any, Any]:
    """One mechanism's attention vector, its alignments and its next state."""
    alignments, state = attention_mechanism(cell_output, state=attention_state)
    attention = weighted_sum(alignments, attention_mechanism.values)
    if attention_layer is not None:
        attention = attention_layer(tf.concat([cell_output, attention], 1))
    return attention, alignments, state


class AttentionWrapper(RNNCell):
    """Gives a cell the last attention with its input, and attends with its output.

    With a list of mechanisms, their attention vectors are joined, and the state holds tuples.
    """

    def __init__(
        self,
        cell: Any,
        attention_mechanism: Any,
        attention_layer_size: Any = None,
        alignment_history: bool = False,
        cell_input_fn: Callable | None = None,
        output_attention: bool = True,
        initial_cell_state: Any = None,
        name: str | None = None,
        attention_layer: Any = None,
        attention_fn: Callable | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self._is_multi = isinstance(attention_mechanism, list | tuple)
        mechanisms, layers = _listed(attention_mechanism), _listed(attention_layer)
        if attention_layer_size is not None:
            if layers:
                raise ValueError("Give either attention_layer_size or attention_layer, not both.")
            options = {"use_bias": False, "name": "attention_layer", "dtype": mechanisms[0].dtype}
            layers = [v1.layers.Dense(size, **options) for size in _listed(attention_layer_size)]
        if layers and len(layers) != len(mechanisms):
            raise ValueError(f"Give one attention layer to each of {len(mechanisms)} mechanisms.")
        sizes = [width(mechanism.values) for mechanism in mechanisms]
        for index, layer in enumerate(layers):
            joined = tf.TensorShape([None, cell.output_size + sizes[index]])
            sizes[index] = int(layer.compute_output_shape(joined)[-1])
        self._cell, self._attention_mechanisms = cell, mechanisms
        self._attention_layers, self._attention_layer_size = layers or None, sum(sizes)
        self._cell_input_fn = cell_input_fn or (lambda *parts: tf.concat(parts, -1))
        self._attention_fn = attention_fn or compute_attention
        self._output_attention, self._alignment_history = output_attention, alignment_history
        # Keras would replace the tuples in an attribute with wrappers of its own.
        object.__setattr__(self, "_initial_cell_state", initial_cell_state)

    @property
    def output_size(self) -> Any:
        return self._attention_layer_size if self._output_attention else self._cell.output_size

    @property
    def state_size(self) -> AttentionWrapperState:
        sizes = [mechanism.alignments_size for mechanism in self._attention_mechanisms]
        return AttentionWrapperState(
            self._cell.state_size,
            self._attention_layer_size,
            tf.TensorShape([]),
            self._item_or_tuple(sizes),
            self._item_or_tuple(size if self._alignment_history else () for size in sizes),
            self._item_or_tuple(each.state_size for each in self._attention_mechanisms),
        )

    def zero_state(self, batch_size: Any, dtype: Any) -> AttentionWrapperState:
        mechanisms, cell_state = self._attention_mechanisms, self._initial_cell_state
        if cell_state is None:
            cell_state = self._cell.zero_state(batch_size, dtype)
        with tf.control_dependencies(self._batch_size_checks(batch_size, _WRONG_BATCH)):
            cell_state = tf.nest.map_structure(tf.identity, cell_state)
        alignments = [mechanism.initial_alignments(batch_size, dtype) for mechanism in mechanisms]
        histories = (
            tf.TensorArray(dtype, 0, dynamic_size=True, element_shape=first.shape)
            if self._alignment_history
            else ()
            for first in alignments
        )
        return AttentionWrapperState(
            cell_state,
            tf.zeros([batch_size, self._attention_layer_size], dtype),
            tf.zeros([], tf.int32),
            self._item_or_tuple(alignments),
            self._item_or_tuple(histories),
            self._item_or_tuple(each.initial_state(batch_size, dtype) for each in mechanisms),
        )

    @skip_autograph
    def call(self, inputs: Any, state: Any) -> tuple[Any, AttentionWrapperState]:
        if not isinstance(state, AttentionWrapperState):
            raise TypeError(
                f"An AttentionWrapper cannot start from a {type(state).__name__}. "
                "Use its zero_state(batch_size, dtype).clone(cell_state=your_state)."
            )
        inputs = self._cell_input_fn(inputs, state.attention)
        output, cell_state = self._cell(inputs, state.cell_state)
        with tf.control_dependencies(self._batch_size_checks(tf.shape(output)[0], _WRONG_BATCH)):
            output = tf.identity(output)
        results = []
        for index, mechanism in enumerate(self._attention_mechanisms):
            before, history = state.attention_state, state.alignment_history
            if self._is_multi:
                before, history = before[index], history[index]
            layer = self._attention_layers[index] if self._attention_layers else None
            attention, alignments, after = self._attention_fn(mechanism, output, before, layer)
            history = history.write(state.time, alignments) if self._alignment_history else ()
            results.append((attention, alignments, history, after))
        attentions, *fields = zip(*results, strict=True)
        attention = tf.concat(attentions, 1)
        state = AttentionWrapperState(
            cell_state, attention, state.time + 1, *map(self._item_or_tuple, fields)
        )
        return attention if self._output_attention else output, state

    def _item_or_tuple(self, items: Iterable[Any]) -> Any:
        return tuple(items) if self._is_multi else next(iter(items))

    def _batch_size_checks(self, batch_size: Any, message: str) -> list[Any]:
        return [
            v1.assert_equal(batch_size, mechanism.batch_size, message=message)
            for mechanism in self._attention_mechanisms
        ]


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
