"""Batches from a `tf.data.Dataset`, resumed from TensorFlow's own iterator state."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

from monitrain._tf import data as private
from monitrain.data import fingerprint, iterator_state
from monitrain.data.batches import Batch
from monitrain.data.readers import Reader, open_reader
from monitrain.data.source import ReadOptions, logger
from monitrain.data.streams import Position, StreamSource
from monitrain.errors import UsageError

_SAVE_ATTEMPTS = 4


class DatasetSource(StreamSource):
    """The iterator runs ahead of the consumed batches, so the queue is saved along with it."""

    kind = "a tf.data.Dataset"

    def __init__(self, dataset: tf.data.Dataset, options: ReadOptions) -> None:
        self._dataset = dataset
        self._spec = dataset.element_spec
        if _is_unbatched(self._spec):
            raise UsageError(
                f"The {options.role} is a Dataset of single examples, {self._spec}. "
                "Batch it, as in dataset.batch(64)."
            )
        self._reader = open_reader(dataset, options.role, options.session_config)
        self.reads_ahead = iterator_state.is_saveable(self._reader.op_types)  # Not from_generator.
        length = self._reader.cardinality()
        self.endless = length == tf.data.INFINITE_CARDINALITY
        super().__init__(options, length if length >= 0 else None)

    def _inexact(self) -> str | None:
        reason = iterator_state.unsaved_part(self._reader.op_types)
        seeds = [shuffle.seeds for shuffle in private.shuffles(self._dataset)]
        if reason is None and any(map(iterator_state.is_unseeded, seeds)):
            reason = iterator_state.UNSEEDED
        return reason and f"the {self._options.role} is a Dataset that {reason}"

    def close(self) -> None:
        self._move_to(self._position)
        self._reader.close()

    def _specs(self) -> dict[Any, Any]:
        return {
            key: tf.TensorSpec([None, *spec.shape[1:]], spec.dtype)
            if isinstance(spec, tf.TensorSpec) and spec.shape.rank
            else spec
            for key, spec in self._by_name(self._spec).items()
        }

    def _open(self, position: Position) -> Iterator[Any]:
        self._reader.start(position.epoch)
        elements = self._skip(_elements(self._reader), position.read)
        # TensorFlow may pass on a generator's own array, which the generator may then reuse.
        return elements if self.reads_ahead else ([a.copy() for a in e] for e in elements)

    def _named(self, position: Position, raw: Any) -> Batch:
        return super()._named(position, _packed(self._spec, raw))

    def _state(self) -> dict[str, Any]:
        made_by = {"spec": self._description(), "pipeline": self._fingerprint}
        state = super()._state() | made_by | {"ahead": None}
        if self._fingerprint is None:
            return state
        for _ in range(_SAVE_ATTEMPTS):
            if self._error is not None:  # The iterator is past the batch that failed.
                break
            saved = None if self._batches is None else self._reader.save()
            if saved is None and self._batches is not None:
                break
            if saved is None or self._reader.is_whole(saved):
                queue = [[*at, [_to_bytes(array) for array in raw]] for at, raw in self._queue]
                state["ahead"] = {"cursor": list(self._cursor), "iterator": saved, "queue": queue}
                break
            # A batch later, the shuffle that had run out may have begun its next pass.
            with contextlib.suppress(Exception):  # It is kept for the peek that reaches it.
                self._read()
        return state

    def _resume(self, state: Mapping[str, Any]) -> None:
        """A state holds elements, so only the same pipeline uses it. Others read up to there."""
        super()._resume(state)
        ahead, made_by = state["ahead"], state.get("pipeline")
        if made_by is not None and made_by != self._fingerprint:
            logger.warning(
                f"The pipeline of the {self._options.role} or its data has changed. "
                f"The new one goes on from batch {state['read'] + 1} of the epoch."
            )
            return
        if ahead is None or made_by is None or state["spec"] != self._description():
            return
        if not all(self._options.allows(epoch) for epoch, _, _ in ahead["queue"]):
            return
        cursor = Position(*ahead["cursor"])
        if ahead["iterator"] is not None:
            try:
                self._reader.restore(cursor.epoch, ahead["iterator"])
            except tf.errors.OpError:  # Reading up to the position serves as well.
                return
            self._batches = _elements(self._reader)
        self._cursor = cursor
        for epoch, read, arrays in ahead["queue"]:
            self._queue.append((Position(epoch, read), [_from_bytes(array) for array in arrays]))

    @functools.cached_property
    def _fingerprint(self) -> str | None:
        return fingerprint.of_dataset(self._dataset)

    def _description(self) -> list[Any]:
        """What must be the same for saved batches to be of use."""
        parts = tf.nest.flatten(self._spec, expand_composites=True)
        shapes = [[part.dtype.name, part.shape.rank and part.shape.as_list()] for part in parts]
        return [self._options.worker, self._options.workers, shapes]


def read_epoch(dataset: tf.data.Dataset, epoch: int, options: ReadOptions) -> Iterator[Any]:
    """One pass over `dataset`, as NumPy values."""
    with contextlib.closing(open_reader(dataset, options.role, options.session_config)) as reader:
        reader.start(epoch)
        for arrays in _elements(reader):
            yield _packed(dataset.element_spec, arrays)


def _elements(reader: Reader) -> Iterator[list[np.ndarray]]:
    with contextlib.suppress(tf.errors.OutOfRangeError):
        while True:
            yield reader.read()


def _is_unbatched(spec: Any) -> bool:
    """A scalar beside values that have no batch dimension in common marks a single example."""
    shapes = [leaf.shape for leaf in tf.nest.flatten(spec) if hasattr(leaf, "shape")]
    sizes = [shape.as_list()[0] if shape.rank else None for shape in shapes if shape.rank != 0]
    shared = None in sizes or len(set(sizes)) < len(sizes)
    return len(sizes) < len(shapes) and not shared


def _packed(spec: Any, arrays: list[np.ndarray]) -> Any:
    """Flat arrays in the structure of `spec`, as the values that `Session.run` takes."""
    remaining = iter(arrays)

    def pack(spec: Any) -> Any:
        if isinstance(spec, tf.TensorSpec):
            return next(remaining)
        if isinstance(spec, Mapping):
            values = {key: pack(spec[key]) for key in sorted(spec)}  # As tf.nest orders them.
            return {key: values[key] for key in spec}
        if isinstance(spec, tuple):
            return tuple(map(pack, spec))
        if isinstance(spec, tf.SparseTensorSpec):
            return tf.compat.v1.SparseTensorValue(*(next(remaining) for _ in range(3)))
        if isinstance(spec, tf.RaggedTensorSpec):
            value = next(remaining)
            for splits in reversed([next(remaining) for _ in range(spec.ragged_rank)]):
                value = tf.compat.v1.ragged.RaggedTensorValue(value, splits)
            return value
        raise UsageError(f"A Dataset's elements must be dense, sparse or ragged tensors: {spec}.")

    return pack(spec)


def _to_bytes(array: np.ndarray) -> bytes:
    dtype = tf.string if array.dtype == object else None
    return bytes(tf.make_tensor_proto(array, dtype).SerializeToString())


def _from_bytes(saved: bytes) -> np.ndarray:
    return tf.make_ndarray(TensorProto.FromString(saved))
