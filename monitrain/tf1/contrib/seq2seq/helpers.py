"""Helpers: what a `BasicDecoder` picks from each output, and reads at the next step.

Programs subclass these, so the attributes have the names that 1.15 gave them.
"""

import abc
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.rnn import _transpose_batch_time

v1 = tf.compat.v1


class Helper(abc.ABC):
    @property
    @abc.abstractmethod
    def batch_size(self) -> Any: ...

    @property
    def sample_ids_shape(self) -> tf.TensorShape:
        """The shape of one example's sample."""
        return tf.TensorShape([])

    @property
    def sample_ids_dtype(self) -> tf.DType:
        return tf.int32

    @abc.abstractmethod
    def initialize(self, name: str | None = None) -> tuple[Any, Any]:
        """Which examples are finished already, and the first inputs."""

    @abc.abstractmethod
    def sample(self, time: Any, outputs: Any, state: Any, name: str | None = None) -> Any: ...

    @abc.abstractmethod
    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any, name: str | None = None
    ) -> tuple[Any, Any, Any]:
        """Which examples are finished, the next inputs, and the next state."""


class CustomHelper(Helper):
    """A helper made of three functions."""

    def __init__(
        self,
        initialize_fn: Callable,
        sample_fn: Callable,
        next_inputs_fn: Callable,
        sample_ids_shape: Any = None,
        sample_ids_dtype: Any = None,
    ) -> None:
        self._initialize_fn, self._sample_fn = initialize_fn, sample_fn
        self._next_inputs_fn = next_inputs_fn
        self._sample_ids_shape = tf.TensorShape(sample_ids_shape or [])
        self._sample_ids_dtype = sample_ids_dtype or tf.int32
        self._batch_size = None

    @property
    def batch_size(self) -> Any:
        if self._batch_size is None:
            raise ValueError("This helper has a batch size only once initialize() has been called.")
        return self._batch_size

    @property
    def sample_ids_shape(self) -> tf.TensorShape:
        return self._sample_ids_shape

    @property
    def sample_ids_dtype(self) -> tf.DType:
        return self._sample_ids_dtype

    def initialize(self, name: str | None = None) -> tuple[Any, Any]:
        finished, inputs = self._initialize_fn()
        self._batch_size = tf.size(finished)
        return finished, inputs

    def sample(self, time: Any, outputs: Any, state: Any, name: str | None = None) -> Any:
        return self._sample_fn(time=time, outputs=outputs, state=state)

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any, name: str | None = None
    ) -> tuple[Any, Any, Any]:
        return self._next_inputs_fn(time=time, outputs=outputs, state=state, sample_ids=sample_ids)


class InferenceHelper(CustomHelper):
    """Feeds back what `sample_fn` picks, until `end_fn` says that it is the end."""

    def __init__(
        self,
        sample_fn: Callable,
        sample_shape: Any,
        sample_dtype: Any,
        start_inputs: Any,
        end_fn: Callable,
        next_inputs_fn: Callable | None = None,
    ) -> None:
        batch_size = tf.shape(start_inputs)[0]
        to_inputs = next_inputs_fn or tf.identity
        super().__init__(
            lambda: (tf.fill([batch_size], False), start_inputs),
            lambda outputs, **_: sample_fn(outputs),
            lambda sample_ids, state, **_: (end_fn(sample_ids), to_inputs(sample_ids), state),
            sample_shape,
            sample_dtype,
        )
        self._batch_size = batch_size


class TrainingHelper(Helper):
    """Reads the true inputs. Its samples are the likeliest ids."""

    def __init__(
        self, inputs: Any, sequence_length: Any, time_major: bool = False, name: str | None = None
    ) -> None:
        with v1.name_scope(name, "TrainingHelper"):
            self._inputs = tf.convert_to_tensor(inputs)
            steps = self._inputs if time_major else _transpose_batch_time(self._inputs)
            self._input_tas = unstack_to_array(steps)
            self._zero_inputs = tf.zeros_like(steps[0])
            self._sequence_length = tf.convert_to_tensor(sequence_length)
            self._sequence_length.shape.assert_has_rank(1)
            self._batch_size = tf.size(self._sequence_length)

    @property
    def inputs(self) -> tf.Tensor:
        return self._inputs

    @property
    def sequence_length(self) -> tf.Tensor:
        return self._sequence_length

    @property
    def batch_size(self) -> Any:
        return self._batch_size

    def initialize(self, name: str | None = None) -> tuple[Any, Any]:
        return self._read(0)

    def sample(
        self, time: Any, outputs: Any, state: Any = None, name: str | None = None, **_: Any
    ) -> Any:
        return tf.argmax(outputs, -1, tf.int32)

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any = None, name: str | None = None
    ) -> tuple[Any, Any, Any]:
        return *self._read(time + 1), state

    def _read(self, time: Any) -> tuple[Any, Any]:
        finished = self._sequence_length <= time
        return finished, v1.cond(
            tf.reduce_all(finished), lambda: self._zero_inputs, lambda: self._input_tas.read(time)
        )


class ScheduledEmbeddingTrainingHelper(TrainingHelper):
    """Sometimes reads a draw from its own output. The sample is -1 where it reads the truth."""

    def __init__(
        self,
        inputs: Any,
        sequence_length: Any,
        embedding: Any,
        sampling_probability: Any,
        time_major: bool = False,
        seed: int | None = None,
        scheduling_seed: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(inputs, sequence_length, time_major, name)
        self._embedding_fn = embedder(embedding)
        self._sampling_probability = tf.cast(sampling_probability, tf.float32)
        self._seed, self._scheduling_seed = seed, scheduling_seed

    def sample(
        self, time: Any, outputs: Any, state: Any = None, name: str | None = None, **_: Any
    ) -> Any:
        chance = tf.random.uniform([self.batch_size], seed=self._scheduling_seed)
        return tf.where(chance < self._sampling_probability, _draw(outputs, self._seed), -1)

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any = None, name: str | None = None
    ) -> tuple[Any, Any, Any]:
        finished, truth = self._read(time + 1)
        drawn = self._embedding_fn(tf.maximum(sample_ids, 0))
        return finished, v1.where(sample_ids < 0, truth, drawn), state


class GreedyEmbeddingHelper(Helper):
    """Reads the embedding of its likeliest id, until that is `end_token`."""

    def __init__(self, embedding: Any, start_tokens: Any, end_token: Any) -> None:
        self._embedding_fn = embedder(embedding)
        self._start_tokens, self._end_token = start_and_end(start_tokens, end_token)
        self._batch_size = tf.size(self._start_tokens)
        self._start_inputs = self._embedding_fn(self._start_tokens)

    @property
    def batch_size(self) -> Any:
        return self._batch_size

    def initialize(self, name: str | None = None) -> tuple[Any, Any]:
        return tf.fill([self._batch_size], False), self._start_inputs

    def sample(self, time: Any, outputs: Any, state: Any, name: str | None = None) -> Any:
        return tf.argmax(outputs, -1, tf.int32)

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any, name: str | None = None
    ) -> tuple[Any, Any, Any]:
        finished = tf.equal(sample_ids, self._end_token)
        # The end token need not have an embedding.
        inputs = v1.cond(
            tf.reduce_all(finished),
            lambda: self._start_inputs,
            lambda: self._embedding_fn(sample_ids),
        )
        return finished, inputs, state


class SampleEmbeddingHelper(GreedyEmbeddingHelper):
    """Reads the embedding of an id that it draws from its output."""

    def __init__(
        self,
        embedding: Any,
        start_tokens: Any,
        end_token: Any,
        softmax_temperature: Any = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(embedding, start_tokens, end_token)
        self._softmax_temperature, self._seed = softmax_temperature, seed

    def sample(self, time: Any, outputs: Any, state: Any, name: str | None = None) -> Any:
        if self._softmax_temperature is not None:
            outputs /= self._softmax_temperature
        return _draw(outputs, self._seed)


def embedder(embedding: Any) -> Callable:
    """A function from ids to vectors, given one or a table."""
    return embedding if callable(embedding) else lambda ids: v1.nn.embedding_lookup(embedding, ids)


def start_and_end(start_tokens: Any, end_token: Any) -> tuple[tf.Tensor, tf.Tensor]:
    start, end = (tf.convert_to_tensor(ids, tf.int32) for ids in (start_tokens, end_token))
    if start.shape.rank != 1 or end.shape.rank != 0:
        raise ValueError("start_tokens must be a vector, and end_token a scalar.")
    return start, end


def unstack_to_array(steps: Any) -> tf.TensorArray:
    array = tf.TensorArray(steps.dtype, tf.shape(steps)[0], element_shape=steps.shape[1:])
    return array.unstack(steps)


def _draw(logits: Any, seed: int | None) -> tf.Tensor:
    return tf.random.categorical(logits, 1, tf.int32, seed)[:, 0]
