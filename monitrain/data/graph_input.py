"""Epochs and a saved position for a graph that reads its own input."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from monitrain.data import iterator_state
from monitrain.data.iterator_state import State
from monitrain.graph import Fetch, inner_nodes, op_types, upstream, walk

logger = logging.getLogger("monitrain")
STATE_VERSION = 1
_KIND = "the graph"
_ITERATORS = ("Iterator", "IteratorV2", "OneShotIterator")
_READS = ("IteratorGetNext", "MultiDeviceIteratorGetNext", "QueueDequeue", "ReaderRead", "Unstage")


def input_ops(ops: Iterable[tf.Operation]) -> list[tf.Operation]:
    """Those of `ops` that use up input: iterator reads and dequeues, and calls that hold any."""
    return [
        op
        for op in ops
        if op.type.startswith(_READS)
        or (
            any(tensor.dtype == tf.resource for tensor in op.inputs)
            and any(node.op.startswith(_READS) for node in inner_nodes(op))
        )
    ]


class _Iterator:
    """One of the graph's iterators, with the ops that save and restore it."""

    def __init__(self, op: tf.Operation) -> None:
        handle = op.outputs[0]
        self.name = op.name
        self.one_shot = op.type == "OneShotIterator"
        makers = [user for user in handle.consumers() if user.type == "MakeIterator"]
        pipeline = upstream(makers)
        needs_feeds = any(other.type == "Placeholder" for other in pipeline)
        # Of several initialisers, as for training and validation, only the user knows the one.
        self.initializer = makers[0] if len(makers) == 1 and not needs_feeds else None
        types = op_types([op, *pipeline])
        self.saveable = iterator_state.is_saveable(types)
        self.unsaved_part = iterator_state.unsaved_part(types)
        shuffles = [other for other in pipeline if other.type.startswith("Shuffle")]
        if any(iterator_state.is_unseeded(shuffle.inputs[2:4]) for shuffle in shuffles):
            self.unsaved_part = self.unsaved_part or iterator_state.UNSEEDED
        with op.graph.as_default(), tf.name_scope("monitrain_input"):
            self.saved = iterator_state.state_input()
            with op.graph.colocate_with(op):
                self.save = iterator_state.serialize(handle)
                self.restore = iterator_state.deserialize(handle, self.saved)


class GraphInput:
    """The input that `fetches` read inside the graph. Make it while the graph is still open.

    Attributes:
        readers: The ops that use up input.
        epoch: How many passes are complete.
        inexact: Which part cannot resume exactly, and why. It is complete after `start`.
    """

    def __init__(self, fetches: Sequence[Fetch], feeds: Sequence[tf.Tensor]) -> None:
        self.readers = input_ops(upstream(fetches, feeds))
        self.epoch = 0
        self._epochs: int | None = None
        sources = {reader: _iterators_of(reader) for reader in self.readers}
        found = dict.fromkeys(op for ops in sources.values() for op in ops)
        self._iterators = [_Iterator(op) for op in found]
        self._others = [reader for reader, ops in sources.items() if not ops]
        self._beginnings: dict[str, State | None] = {}
        reasons = [
            *(
                f"{op.name} ({op.type}) has no position that TensorFlow can save"
                for op in self._others
            ),
            *(f"{it.name} {it.unsaved_part}" for it in self._iterators if it.unsaved_part),
        ]
        self.inexact = f"the graph's input {reasons[0]}" if reasons else None

    @property
    def finished_epochs(self) -> bool:
        return self._epochs is not None and self.epoch >= self._epochs

    def start(
        self, session: tf.compat.v1.Session, state: Mapping[str, Any] | None, *, epochs: int | None
    ) -> None:
        """Initialise the iterators in a new session, and move them to `state`."""
        self._epochs = epochs
        self.epoch = state["epoch"] if state else 0
        saved = state["iterators"] if state and state["kind"] == _KIND else {}
        for iterator in self._iterators:
            if iterator.initializer is not None:
                session.run(iterator.initializer)
            elif (
                iterator.one_shot
            ):  # It has no initialiser; going back to this state serves as one.
                self._beginnings[iterator.name] = _saved(session, iterator)
            elif self.inexact is None and _saved(session, iterator) is None:
                self.inexact = (
                    f"the graph's input {iterator.name} is initialised by your own code, after its "
                    "position could be restored"
                )
            if saved.get(iterator.name) is not None:
                _restore(session, iterator, saved[iterator.name])

    def next_epoch(self, session: tf.compat.v1.Session) -> bool:
        """Count the epoch that just ran out, and start another if one is due and possible."""
        self.epoch += 1
        stuck = [reader.name for reader in self._others] + [
            iterator.name
            for iterator in self._iterators
            if iterator.initializer is None and self._beginnings.get(iterator.name) is None
        ]
        if stuck or not self._iterators:
            if stuck and self._epochs is not None and not self.finished_epochs:
                logger.warning(
                    f"The graph's input {stuck[0]} ran out after epoch {self.epoch} of "
                    f"{self._epochs} and cannot be started again. Make it repeat in the graph."
                )
            return False
        for iterator in self._iterators:  # Also after the last epoch, so that more can follow.
            if iterator.initializer is not None:
                session.run(iterator.initializer)
            else:
                session.run(iterator.restore, {iterator.saved: self._beginnings[iterator.name]})
        return not self.finished_epochs

    def state_dict(self, session: tf.compat.v1.Session) -> dict[str, Any]:
        iterators = {iterator.name: _saved(session, iterator) for iterator in self._iterators}
        return {
            "version": STATE_VERSION,
            "kind": _KIND,
            "epoch": self.epoch,
            "iterators": iterators,
        }


def _iterators_of(reader: tf.Operation) -> list[tf.Operation]:
    def handles(op: tf.Operation) -> list[tf.Operation]:
        return [tensor.op for tensor in op.inputs if tensor.dtype == tf.resource]

    return [op for op in walk([reader], handles) if op.type in _ITERATORS]


def _saved(session: tf.compat.v1.Session, iterator: _Iterator) -> State | None:
    try:
        return list(session.run(iterator.save)) if iterator.saveable else None
    except (tf.errors.UnimplementedError, tf.errors.FailedPreconditionError):
        return None


def _restore(session: tf.compat.v1.Session, iterator: _Iterator, saved: State) -> None:
    if iterator_state.lost_repeated_shuffle(saved, fresh=_saved(session, iterator) or []):
        logger.warning(
            f"{iterator.name} was saved just as its shuffle ran out, when TensorFlow forgets which "
            "order comes next. No example is lost, but the order will differ from an unbroken "
            "run's. For an exact resume, put repeat() straight after shuffle()."
        )
    try:
        session.run(iterator.restore, {iterator.saved: saved})
    except tf.errors.OpError:
        logger.warning(
            f"The saved position of {iterator.name} does not fit its pipeline, which has changed "
            "or is not initialised yet, so it starts from the beginning."
        )
