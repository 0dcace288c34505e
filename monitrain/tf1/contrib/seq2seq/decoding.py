"""The decoding loop, and the decoder that follows one hypothesis."""

import abc
import contextlib
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.ops.rnn import _transpose_batch_time

v1 = tf.compat.v1
each = tf.nest.map_structure


class Decoder(abc.ABC):
    """What `dynamic_decode` runs."""

    @property
    def batch_size(self) -> Any:
        raise NotImplementedError

    @property
    def output_size(self) -> Any:
        """The shape of each output for one example, nested as the outputs are."""
        raise NotImplementedError

    @property
    def output_dtype(self) -> Any:
        raise NotImplementedError

    @property
    def tracks_own_finished(self) -> bool:
        """Whether an entry that has finished may go on, as when beams change places."""
        return False

    @abc.abstractmethod
    def initialize(self, name: str | None = None) -> tuple[Any, Any, Any]:
        """Which entries are finished already, the first inputs and the first state."""

    @abc.abstractmethod
    def step(self, time: Any, inputs: Any, state: Any, name: str | None = None) -> tuple:
        """The outputs, the next state, the next inputs, and which entries are finished."""

    def finalize(self, outputs: Any, final_state: Any, sequence_lengths: Any) -> tuple[Any, Any]:
        """Called after the loop with the time-major outputs, to change them or the state."""
        raise NotImplementedError


class BasicDecoderOutput(NamedTuple):
    rnn_output: Any
    sample_id: Any


class BasicDecoder(Decoder):
    """Runs a cell, and asks a helper for each next input."""

    def __init__(
        self, cell: Any, helper: Any, initial_state: Any, output_layer: Any = None
    ) -> None:
        self._cell, self._helper = cell, helper
        self._initial_state, self._output_layer = initial_state, output_layer

    @property
    def batch_size(self) -> Any:
        return self._helper.batch_size

    @property
    def output_size(self) -> Any:
        return BasicDecoderOutput(self._rnn_output_size(), self._helper.sample_ids_shape)

    @property
    def output_dtype(self) -> Any:
        dtype = tf.nest.flatten(self._initial_state)[0].dtype
        dtypes = each(lambda _: dtype, self._rnn_output_size())
        return BasicDecoderOutput(dtypes, self._helper.sample_ids_dtype)

    def initialize(self, name: str | None = None) -> tuple[Any, Any, Any]:
        finished, inputs = self._helper.initialize()
        return finished, inputs, self._initial_state

    def step(self, time: Any, inputs: Any, state: Any, name: str | None = None) -> tuple:
        outputs, state = self._cell(inputs, state)
        if self._output_layer is not None:
            outputs = self._output_layer(outputs)
        now = {"time": time, "outputs": outputs, "state": state}
        sample_ids = self._helper.sample(**now)
        finished, inputs, state = self._helper.next_inputs(**now, sample_ids=sample_ids)
        return BasicDecoderOutput(outputs, sample_ids), state, inputs, finished

    def _rnn_output_size(self) -> Any:
        if self._output_layer is None:
            return self._cell.output_size
        shapes = each(tf.TensorShape([None]).concatenate, self._cell.output_size)
        return each(lambda shape: shape[1:], self._output_layer.compute_output_shape(shapes))


def dynamic_decode(
    decoder: Any,
    output_time_major: bool = False,
    impute_finished: bool = False,
    maximum_iterations: Any = None,
    parallel_iterations: int = 32,
    swap_memory: bool = False,
    scope: Any = None,
) -> tuple[Any, Any, Any]:
    """Step `decoder` until every entry has finished. Gives outputs, last state and lengths.

    With `impute_finished`, a finished entry outputs zeros and keeps its state.
    """

    def step(time: Any, arrays: Any, state: Any, inputs: Any, finished: Any, lengths: Any) -> Any:
        outputs, new_state, new_inputs, ended = decoder.step(time, inputs, state)
        if not decoder.tracks_own_finished:
            ended = tf.logical_or(ended, finished)
        if impute_finished:
            outputs = each(lambda new: v1.where(finished, tf.zeros_like(new), new), outputs)
            new_state = each(lambda old, new: _keep(finished, old, new), state, new_state)
        arrays = each(lambda array, output: array.write(time, output), arrays, outputs)
        lengths = tf.where(finished, lengths, time + 1)
        return time + 1, arrays, new_state, new_inputs, ended, lengths

    def new_array(size: Any, dtype: Any) -> tf.TensorArray:
        batch = tf.get_static_value(tf.convert_to_tensor(decoder.batch_size))
        shape = None if tf.is_tensor(size) else tf.TensorShape([batch]).concatenate(size)
        return tf.TensorArray(dtype, 0, dynamic_size=True, element_shape=shape)

    with v1.variable_scope(scope, "decoder"):
        finished, inputs, state = decoder.initialize()
        arrays = each(new_array, decoder.output_size, decoder.output_dtype)
        _, arrays, state, _, _, lengths = v1.while_loop(
            lambda time, arrays, state, inputs, finished, lengths: ~tf.reduce_all(finished),
            step,
            (0, arrays, state, inputs, finished, tf.zeros_like(finished, tf.int32)),
            parallel_iterations=parallel_iterations,
            swap_memory=swap_memory,
            maximum_iterations=maximum_iterations,
        )
        outputs = each(lambda array: array.stack(), arrays)
        with contextlib.suppress(NotImplementedError):
            outputs, state = decoder.finalize(outputs, state, lengths)
        if not output_time_major:
            outputs = each(_transpose_batch_time, outputs)
    return outputs, state, lengths


def has_batch_axis(part: Any) -> bool:
    """Whether a part of a state has a row for each entry. A history or a step count has none."""
    return not isinstance(part, tf.TensorArray) and part.shape.rank != 0


def _keep(finished: Any, old: Any, new: Any) -> Any:
    return v1.where(finished, old, new) if has_batch_axis(old) else new
