"""An iterator over a `tf.data.Dataset`, eager or in a graph, that can start at any epoch."""

import abc
import copy
import dataclasses
import math
import weakref
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf import data as private
from monitrain.data import iterator_state
from monitrain.data.iterator_state import State
from monitrain.errors import UsageError
from monitrain.graph import (
    PLACEHOLDERS,
    VARIABLES,
    copy_ops,
    op_types,
    unplace,
    upstream,
)


@dataclasses.dataclass
class _Shuffles:
    """Where a dataset's shuffles stand. They belong to the dataset: every iterator moves them."""

    origin: State | None = None  # An iterator's state at the start of the first epoch.
    last: tuple[object, int] | None = None  # Who moved them last, and for which epoch.


class Reader(abc.ABC):
    """Reads elements as flat lists of arrays. Epoch n's order does not depend on other readers."""

    def __init__(self, dataset: tf.data.Dataset, shuffles: _Shuffles) -> None:
        self.op_types = op_types(private.function_ops(dataset))
        self._reshuffles = [shuffle for shuffle in private.shuffles(dataset) if shuffle.reshuffles]
        self._repeats = any(shuffle.repeats for shuffle in self._reshuffles)
        self._me = object()
        self._shuffles = shuffles

    @abc.abstractmethod
    def read(self) -> list[np.ndarray]:
        """The next element, or `OutOfRangeError` at the end of the epoch."""

    @abc.abstractmethod
    def cardinality(self) -> int:
        """The number of elements in an epoch; negative if that is unknown or infinite."""

    @abc.abstractmethod
    def _serialize(self) -> State: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def _initialize(self) -> None: ...

    @abc.abstractmethod
    def _deserialize(self, state: State) -> None: ...

    def start(self, epoch: int) -> None:
        shuffles = self._shuffles
        self._initialize()
        if self._reshuffles and (self._repeats or shuffles.last != (self._me, epoch - 1)):
            if shuffles.last is None:
                shuffles.origin = self.save()
            elif shuffles.origin is not None:
                self._deserialize(shuffles.origin)
            for _ in range(epoch * max(map(_passes, self._reshuffles))):
                self._initialize()  # This draws the seeds for one pass, and reads nothing.
        shuffles.last = self._me, epoch

    def save(self) -> State | None:
        """The iterator's state, or None if TensorFlow cannot save it."""
        try:
            return self._serialize()
        except tf.errors.OpError:
            return None

    def is_whole(self, state: State) -> bool:
        """`start` makes up for a missing shuffle, but not inside the dataset's own `repeat`."""
        return not self._repeats or iterator_state.count_shuffles(state) >= len(self._reshuffles)

    def restore(self, epoch: int, state: State) -> None:
        self.start(0)
        self._shuffles.last = None, epoch
        self._deserialize(state)


def _passes(shuffle: private.Shuffle) -> int:
    """How many orders an epoch takes from `shuffle`."""
    return math.prod(max(1, int(tf.get_static_value(n) or 1)) for n in shuffle.repeats)


def open_reader(
    dataset: tf.data.Dataset, role: str, session_config: tf.compat.v1.ConfigProto | None = None
) -> Reader:
    """A dataset that was built in a graph is read on the CPU, in a session of its own."""
    if tf.is_symbolic_tensor(tf.data.experimental.to_variant(dataset)):
        return _GraphReader(dataset, role, session_config)
    return _EagerReader(dataset)


def _kept(dataset: tf.data.Dataset, make: Any) -> Any:
    """`make(dataset)`, made once and kept for as long as the dataset lives."""
    if "_monitrain" not in vars(dataset):
        vars(dataset)["_monitrain"] = make(dataset)
    return vars(dataset)["_monitrain"]


def _prepared(dataset: tf.data.Dataset, ahead: bool) -> tf.Tensor:
    """`dataset` as a variant. With `ahead`, the next batches are made while the model trains."""
    options = tf.data.Options()
    options.experimental_warm_start = False  # Starting an epoch must read nothing.
    if ahead:
        dataset = dataset.prefetch(tf.data.AUTOTUNE)
    else:
        options.experimental_optimization.inject_prefetch = False
    return tf.data.experimental.to_variant(dataset.with_options(options))


def _may_read_ahead(dataset: tf.data.Dataset) -> bool:
    """A Python generator may look at the model, so it must wait for the step before."""
    return iterator_state.is_saveable(op_types(private.function_ops(dataset)))


class _EagerReader(Reader):
    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset = dataset  # It owns the Python functions that the pipeline calls.
        self._spec = dataset.element_spec
        self._structure = private.flat_structure(dataset)
        self._encoded = tf.variant in self._structure["output_types"]
        with private.eagerly():
            self._variant, shuffles = _kept(
                dataset, lambda d: (_prepared(d, _may_read_ahead(d)), _Shuffles())
            )
            with tf.device(self._variant.device):
                self._iterator = tf.raw_ops.AnonymousIteratorV3(**self._structure)
        super().__init__(dataset, shuffles)

    def read(self) -> list[np.ndarray]:
        with private.eagerly():
            tensors = tf.raw_ops.IteratorGetNext(iterator=self._iterator, **self._structure)
            if self._encoded:
                element = private.decode(self._spec, tensors)
                tensors = tf.nest.flatten(element, expand_composites=True)
        return [private.view(tensor) for tensor in tensors]

    def cardinality(self) -> int:
        with private.eagerly():
            return int(self._dataset.cardinality())

    def _serialize(self) -> State:
        with private.eagerly():
            return list(private.view(iterator_state.serialize(self._iterator)))

    def close(self) -> None:
        self._iterator = None

    def _initialize(self) -> None:
        with private.eagerly():
            tf.raw_ops.MakeIterator(dataset=self._variant, iterator=self._iterator)

    def _deserialize(self, state: State) -> None:
        with private.eagerly():
            iterator_state.deserialize(self._iterator, state)


class _GraphOps:
    """A copy of a dataset's pipeline in a graph of its own, with the ops that read it.

    A session on the dataset's graph would object to every change made to the model there.
    """

    def __init__(self, dataset: tf.data.Dataset, role: str) -> None:
        variant = tf.data.experimental.to_variant(dataset)
        pipeline = upstream([variant])
        for op in pipeline:
            if op.type in PLACEHOLDERS | VARIABLES:
                raise UsageError(
                    f"The {role} is a Dataset that depends on {op.name} ({op.type}), which has a "
                    "value only in the model's session. Read it in the graph through an iterator, "
                    "and pass None as the data."
                )
        tables = [
            table
            for table in variant.graph.get_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS)
            if any(op in pipeline for op in upstream([table]))
        ]
        ops = upstream([variant, *tables])
        # A session copies its graph several times for each kind of run, so the data is fed.
        data = [op.outputs[0] for op in ops if _is_large_constant(op)]
        with tf.Graph().as_default() as self.graph:
            given = {t: tf.compat.v1.placeholder(t.dtype, t.shape) for t in data}
            self.feeds = {fed: tf.get_static_value(tensor) for tensor, fed in given.items()}
            rest = [op for op in ops if not _is_large_constant(op)]
            copies = copy_ops(rest, given, edit=unplace)
            self.tables = [copies[table] for table in tables]
            copied = tf.data.experimental.from_variant(copies[variant], dataset.element_spec)
            self._add_iterator(copied, _may_read_ahead(dataset))

    def _add_iterator(self, dataset: tf.data.Dataset, ahead: bool) -> None:
        structure = private.flat_structure(dataset)
        variant = _prepared(dataset, ahead)
        # Making the dataset anew for each epoch would repeat the first epoch's order.
        holder = tf.raw_ops.VarHandleOp(dtype=tf.variant, shape=[], shared_name=variant.op.name)
        self.make = tf.raw_ops.AssignVariableOp(resource=holder, value=variant)
        held = tf.raw_ops.ReadVariableOp(resource=holder, dtype=tf.variant)
        self.cardinality = tf.raw_ops.DatasetCardinality(input_dataset=held)
        iterator = tf.raw_ops.IteratorV2(shared_name="", container="", **structure)
        self.release = [tf.raw_ops.DestroyResourceOp(resource=r) for r in (holder, iterator)]
        self.initialize = tf.raw_ops.MakeIterator(dataset=held, iterator=iterator)
        tensors = tf.raw_ops.IteratorGetNext(iterator=iterator, **structure)
        element = private.decode(dataset.element_spec, tensors)
        self.element = tf.nest.flatten(element, expand_composites=True)
        self.save = iterator_state.serialize(iterator)
        self.state = iterator_state.state_input()
        self.restore = iterator_state.deserialize(iterator, self.state)


def _is_large_constant(op: tf.Operation) -> bool:
    return op.type == "Const" and op.outputs[0].shape.num_elements() > 10_000


class _GraphReader(Reader):
    def __init__(
        self, dataset: tf.data.Dataset, role: str, session_config: tf.compat.v1.ConfigProto | None
    ) -> None:
        super().__init__(dataset, _Shuffles())
        self._dataset = dataset  # Its graph owns the Python functions that the pipeline calls.
        self._ops = _kept(dataset, lambda d: _GraphOps(d, role))
        config = copy.deepcopy(session_config) or tf.compat.v1.ConfigProto()
        config.device_count["GPU"], config.allow_soft_placement = 0, True
        self._session = tf.compat.v1.Session(graph=self._ops.graph, config=config)
        self._release = weakref.finalize(self, _release, self._session, self._ops)
        self._session.run(self._ops.tables, self._ops.feeds)
        self._session.run(self._ops.make, self._ops.feeds)
        self._next = self._session.make_callable(self._ops.element)

    def read(self) -> list[np.ndarray]:
        return [np.asarray(v, dtype=object if isinstance(v, bytes) else None) for v in self._next()]

    def cardinality(self) -> int:
        return int(self._session.run(self._ops.cardinality))

    def _serialize(self) -> State:
        return list(self._session.run(self._ops.save))

    def close(self) -> None:
        self._release()

    def _initialize(self) -> None:
        self._session.run(self._ops.initialize)

    def _deserialize(self, state: State) -> None:
        self._session.run(self._ops.restore, {self._ops.state: state})


def _release(session: tf.compat.v1.Session, ops: _GraphOps) -> None:
    session.run(ops.release)  # A shuffle that outlives its session logs a warning.
    session.close()
