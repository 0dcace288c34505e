"""How far each asynchronous worker is through its share of the data, kept beside the variables."""

import functools
import secrets
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain.cluster.layout import Layout
from monitrain.cluster.notes import pack, unpack
from monitrain.hooks.base import BuiltinHook

if TYPE_CHECKING:
    from monitrain.trainer.input import TrainingInput
    from monitrain.trainer.program import Program


class Ledger(BuiltinHook):
    """Counts each worker's steps from a common origin, so that any of them can find its place.

    Attributes:
        kept: Set on the chief before each start: whether the servers' ledger still holds.
        generation: Names the variables' history. It changes when the chief restores them.
    """

    state_key = "Ledger"

    def __init__(
        self, program: "Program", data: "TrainingInput", layout: Layout, batch_size: int
    ) -> None:
        self.kept, self.generation = False, b""
        self._data, self._runs = data, len(program.reads_batch)
        self._index, self._workers = layout.shard
        self._shape = [self._workers, batch_size]
        self._saved: Mapping[str, Any] = {}
        self._placed = layout.is_chief  # Its position is in every checkpoint.
        with (
            tf.device(f"{layout.servers[0].device}/device:CPU:0"),
            tf.name_scope("monitrain_ledger"),
        ):
            self._values = [v1.placeholder(dtype) for dtype in (tf.string, tf.string, tf.int64)]
            unsaved = functools.partial(
                v1.Variable, collections=[], trainable=False, use_resource=True
            )
            self._cells = [unsaved(value, validate_shape=False) for value in self._values]
            self._generation, _, self._counts = self._cells
            one = tf.constant([int(i == self._index) for i in range(self._workers)], tf.int64)
        program.append(lambda: [self._counts.assign_add(one, read_value=False)])

    def current(self, session: v1.Session) -> bytes | None:
        """The servers' generation, if they have one."""
        try:
            return session.run(self._generation)
        except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            return None

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
        if self._index == 0 and not (self.kept and self.current(session)):
            saved = self._saved
            if saved.get("shape") != self._shape:
                saved = {"origin": self._data.state_dict(), "counts": [0] * self._workers}
            values = (secrets.token_hex(8), pack(saved["origin"]), saved["counts"])
            feeds = dict(zip(self._values, values, strict=True))
            session.run([cell.initializer for cell in self._cells], feeds)
        self.generation, origin, counts = session.run(self._cells)
        self._origin = unpack(origin)
        self._seek(int(counts[self._index]))

    def state_dict(self) -> dict[str, Any]:
        counts = self.run.session.run(self._counts).tolist()
        return {"shape": self._shape, "origin": self._origin, "counts": counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved = state

    def _seek(self, steps: int) -> None:
        data, source, origin = self._data, self._data.source, self._origin
        batches = steps * data.batches_per_step
        if source.fed:
            start = origin["data"].get("consumed", 0)
            if source.rewindable:
                lost = not self._placed or source.consumed > start + batches
            else:  # What an iterator has given cannot be had again.
                lost = not self._placed and start > 0
            if lost:
                data.load_state_dict(origin)
            source.advance(max(0, start + batches - source.consumed))
        data.draws, self._placed = origin["draws"] + steps * self._runs, True
