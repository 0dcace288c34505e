"""The `tf.data` iterators inside a graph: initialising, rewinding, saving and restoring them."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from monitrain.data import fingerprint, iterator_state
from monitrain.data.iterator_state import State
from monitrain.graph import ITERATORS, PLACEHOLDERS, Fetch, op_types, reads_input, upstream, walk

logger = logging.getLogger("monitrain")

_SESSION_LOST = (tf.errors.AbortedError, tf.errors.UnavailableError)


class _Iterator:
    """One of the graph's iterators, with the ops that move it.

    Attributes:
        reads: How many elements a batch of the step takes from it; 0 if only hooks read it.
        initializer: The op that starts it, unless only the user knows how.
        beginning: For a one-shot iterator, the state that stands in for an initialiser.
    """

    def __init__(self, op: tf.Operation, reads: int) -> None:
        handle = op.outputs[0]
        self.op, self.name, self.reads = op, op.name, reads
        self._makers = [user for user in handle.consumers() if user.type == "MakeIterator"]
        pipeline = upstream(self._makers)
        needs_feeds = any(other.type in PLACEHOLDERS for other in pipeline)
        # Of several initialisers, as for training and validation, only the user knows the one.
        self.initializer = self._makers[0] if len(self._makers) == 1 and not needs_feeds else None
        self.beginning: State | None = None
        types = op_types([op, *pipeline])
        self.saveable = iterator_state.is_saveable(types)
        self.unsaved_part = iterator_state.unsaved_part(types)
        shuffles = [other for other in pipeline if other.type.startswith("Shuffle")]
        if any(iterator_state.is_unseeded(shuffle.inputs[2:4]) for shuffle in shuffles):
            self.unsaved_part = self.unsaved_part or iterator_state.UNSEEDED
        structure = {key: op.get_attr(key) for key in ("output_types", "output_shapes")}
        with op.graph.as_default(), tf.name_scope("monitrain_input"):
            self._state = iterator_state.state_input()
            with op.graph.colocate_with(op):
                self._save = iterator_state.serialize(handle)
                self._restore = iterator_state.deserialize(handle, self._state)
                self._next = tf.raw_ops.IteratorGetNext(iterator=handle, **structure)[0].op

    @functools.cached_property
    def fingerprint(self) -> str | None:
        return fingerprint.of_ops(self._makers or [self.op])

    def save(self, session: tf.compat.v1.Session) -> State | None:
        try:
            return list(session.run(self._save)) if self.saveable else None
        except _SESSION_LOST:
            raise
        except tf.errors.OpError:  # It is not initialised, or has a part that cannot be saved.
            return None

    def restore(self, session: tf.compat.v1.Session, state: State) -> None:
        session.run(self._restore, {self._state: state})

    @property
    def can_rewind(self) -> bool:
        return self.initializer is not None or self.beginning is not None

    def rewind(self, session: tf.compat.v1.Session) -> None:
        if self.beginning is None:
            session.run(self.initializer)
        else:
            self.restore(session, self.beginning)

    def skip(self, session: tf.compat.v1.Session, count: float) -> int:
        """Read past up to `count` elements, and return how many there were."""
        read, skipped = session.make_callable(self._next), 0
        try:
            while skipped < count:
                read()
                skipped += 1
        except tf.errors.OutOfRangeError:
            pass
        return skipped


class GraphIterators:
    """The input that `fetches` read inside the graph. Make it while the graph is still open.

    Args:
        others: More of the graph's readers, which a hook's own runs may use.

    Attributes:
        readers: The ops of `fetches` that use up input.
        read_too_far: Whether their iterators are past batches that no step used.
    """

    def __init__(
        self,
        fetches: Sequence[Fetch],
        feeds: Sequence[tf.Tensor] = (),
        others: Sequence[tf.Operation] = (),
    ) -> None:
        self.readers = list(filter(reads_input, upstream(fetches, feeds)))
        read = [op for reader in self.readers for op in _iterators_of(reader)]
        # A reader that is given a string handle may read any iterator.
        everything = others[0].graph.get_operations() if others else ()
        rest = [op for op in everything if op.type in ITERATORS]
        self._iterators = {op: _Iterator(op, read.count(op)) for op in dict.fromkeys(read + rest)}
        self._others, self.read_too_far = others, False
        self._unready: list[_Iterator] = []
        self._session: tf.compat.v1.Session | None = None

    def start(self, session: tf.compat.v1.Session, *, others: bool = False) -> None:
        """Initialise the iterators of `readers`, or of the `others` too, in a new session."""
        self._session, self._unready, self.read_too_far = session, [], False
        for iterator in self._iterators.values():
            if not (iterator.reads or others):
                continue
            if iterator.initializer is not None:
                session.run(iterator.initializer)
            elif iterator.op.type == "OneShotIterator":
                iterator.beginning = iterator.save(session)

    def initialise(self, session: tf.compat.v1.Session) -> None:
        """Run the initialisers of the iterators of `readers`, and take no charge of them."""
        session.run(
            [it.initializer for it in self._iterators.values() if it.reads and it.initializer]
        )

    def rewind(self, *also: tf.Operation) -> str | None:
        """Start the input of `readers`, and of `also`, again. Return a name if that cannot be."""
        iterators: dict[_Iterator, None] = {}
        for reader in (*self.readers, *also):
            found = [self._iterators[op] for op in _iterators_of(reader)]
            if stuck := [it.name for it in found if not it.can_rewind] if found else [reader.name]:
                return stuck[0]
            iterators.update(dict.fromkeys(found))
        for iterator in iterators:
            iterator.rewind(self._session)
        return None

    def inexact(self, *, others: bool) -> str | None:
        """Which part cannot resume exactly, and why. With `others`, their queues count too."""
        reasons = [
            f"{op.name} ({op.type}) has no position that TensorFlow can save"
            for op in (*self.readers, *(self._others if others else ()))
            if not _iterators_of(op) and op.type != "IteratorGetNext"
        ]
        for iterator in self._iterators.values():
            if iterator in self._unready:
                if iterator.reads or others:
                    reasons.append(f"{iterator.name} cannot be saved before the first step")
            elif iterator.unsaved_part:
                reasons.append(f"{iterator.name} {iterator.unsaved_part}")
            elif iterator.fingerprint is None:
                reasons.append(
                    f"{iterator.name} reads data that may change between runs, so a resume skips "
                    "the batches that the train op took, and not any that hooks took"
                )
        return f"the graph's input {reasons[0]}" if reasons else None

    def state_dict(self) -> dict[str, Any]:
        """Each iterator's state, and the fingerprint of the pipeline that made what it holds."""
        ready = [it for it in self._iterators.values() if it not in self._unready]
        usable = [it for it in ready if it.fingerprint and not (it.reads and self.read_too_far)]
        return {
            "iterators": {
                it.name: it.save(self._session) if it in usable else None for it in ready
            },
            "pipelines": {it.name: it.fingerprint for it in ready},
        }

    def restore(self, state: Mapping[str, Any] | None, *, batches: int, passes: int = 0) -> None:
        """Move the iterators to `state`. It is called when hooks have initialised their own.

        A state holds cached and buffered elements, so it is used only with the pipeline that made
        it. Any other reads past `batches`, less `passes` whole epochs.
        """
        session = self._session
        for iterator in self._iterators.values():
            one_shot = iterator.op.type == "OneShotIterator"
            started = one_shot or (iterator.reads and iterator.initializer is not None)
            if not started and iterator.saveable and iterator.save(session) is None:
                self._unready.append(iterator)
            elif state is not None and iterator.name in state["iterators"]:
                self._restore(iterator, state, batches, passes)

    def _restore(
        self, iterator: _Iterator, state: Mapping[str, Any], batches: int, passes: int
    ) -> None:
        session, name = self._session, iterator.name
        saved, made_by = state["iterators"][name], state.get("pipelines", {}).get(name)
        if saved is not None and made_by is not None and made_by == iterator.fingerprint:
            if iterator_state.lost_repeated_shuffle(saved, fresh=iterator.save(session) or []):
                logger.warning(
                    f"{name} was saved just as its shuffle ran out, when TensorFlow forgets which "
                    "order comes next. No example is lost, but the order will differ from an "
                    "unbroken run's. For an exact resume, put repeat() straight after shuffle()."
                )
            # If TensorFlow rejects the state, reading up to the position serves as well.
            with contextlib.suppress(tf.errors.NotFoundError, tf.errors.InvalidArgumentError):
                iterator.restore(session, saved)
                return
        # A generator may keep its own place, or ask the model for each batch.
        count = batches * iterator.reads if iterator.saveable else 0
        if count and passes and iterator.can_rewind:
            length = iterator.skip(session, count + 1)
            count = max(0, count - passes * (length - length % iterator.reads))
            iterator.rewind(session)
        if made_by is not None and made_by != iterator.fingerprint:
            where = f"goes on from batch {count + 1}" if count else "starts from its beginning"
            logger.warning(f"The pipeline of {name} or its data has changed. The new one {where}.")
        elif count:
            logger.info(f"Reading past {count} batches of {name} to resume.")
        iterator.skip(session, count)


def _iterators_of(reader: tf.Operation) -> list[tf.Operation]:
    def handles(op: tf.Operation) -> Iterable[tf.Operation]:
        return [tensor.op for tensor in op.inputs if tensor.dtype == tf.resource]

    return [op for op in walk([reader], handles) if op.type in ITERATORS]
