"""The input that an evaluation or a prediction reads inside the graph."""

import contextlib
from collections.abc import Iterator, Sequence

import tensorflow as tf
from tensorflow.compat import v1

from monitrain.data import GraphIterators
from monitrain.errors import UsageError
from monitrain.graph import (
    ITERATORS,
    PYTHON_OPS,
    Fetch,
    consumers,
    open_function,
    state_written,
    upstream,
    walk,
)
from monitrain.runtime.evaluation.batches import endless_error, limit_option
from monitrain.runtime.evaluation.setup import Setup

_MAY_END_A_DATASET = ("TakeDataset", "TakeWhileDataset")
_MAY_END_A_QUEUE = {"CountUpTo", "ResourceCountUpTo", *ITERATORS, *PYTHON_OPS}


class GraphInput:
    """The iterators and queues that `fetches` read. Make it while the graph is open.

    Attributes:
        readers: The ops that use up input.
    """

    def __init__(self, fetches: Sequence[Fetch], fed: Sequence[tf.Tensor], setup: Setup) -> None:
        self._iterators, self._setup = GraphIterators(fetches, fed), setup
        self.readers = self._iterators.readers
        self._sources = state_written(self.readers)
        self._endless = next(filter(_is_endless, self._sources), None)
        self._session: v1.Session | None = None

    @property
    def uses_queues(self) -> bool:
        return any(op.type not in ITERATORS for op in self._sources)

    def require_an_end(self, limit: int | None) -> None:
        if self._endless is not None and limit is None:
            raise endless_error(f"The graph's input {self._endless.name}", self._setup)

    def start(self, session: v1.Session, limit: int | None) -> bool:
        """Go to the start of the input, and return whether that can be done more than once."""
        self.require_an_end(limit)
        if session is not self._session:
            self._session = session
            self._iterators.start(session)
        can_rewind = self._iterators.rewind() is None
        if not can_rewind and limit is None and self._setup.during_training:
            raise UsageError(
                f"{self.readers[0].name} cannot be started again for each evaluation. Read a "
                "tf.data iterator that has one initialiser, or make this input repeat and pass "
                f"{limit_option(self._setup)}."
            )
        return can_rewind

    @contextlib.contextmanager
    def reading(self, session: v1.Session, limit: int | None) -> Iterator[None]:
        self.start(session, limit)
        try:
            yield
        finally:  # Another reader of it, or a checkpoint, must not find it part way.
            self._iterators.rewind()


def _is_endless(source: tf.Operation) -> bool:
    """Whether the graph shows that an iterator or a queue never runs out."""
    if source.type == "OneShotIterator":
        factory = open_function(source.graph, source.get_attr("dataset_factory").name)
        return _repeats(factory.outputs[0].op)
    if source.type in ITERATORS:
        makers = [op for op in consumers(source) if op.type == "MakeIterator"]
        return bool(makers) and all(_repeats(maker.inputs[0].op) for maker in makers)
    runners = source.graph.get_collection(v1.GraphKeys.QUEUE_RUNNERS)
    fillers = {runner.queue.queue_ref.op: runner.enqueue_ops for runner in runners}
    ops = walk([source], lambda op: upstream(fillers.get(op, ())))
    return source in fillers and not any(op.type in _MAY_END_A_QUEUE for op in ops)


def _repeats(dataset: tf.Operation) -> bool:
    if dataset.type == "RepeatDataset" or dataset.type.startswith("ShuffleAndRepeatDataset"):
        count = tf.get_static_value(dataset.inputs[1 if dataset.type == "RepeatDataset" else 4])
        if count is not None and count < 0:
            return True
    inputs = [tensor.op for tensor in dataset.inputs if tensor.dtype == tf.variant]
    return dataset.type not in _MAY_END_A_DATASET and bool(inputs) and all(map(_repeats, inputs))
