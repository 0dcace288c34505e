"""How far each asynchronous worker is through its share of the data, kept beside the variables."""

import functools
import secrets
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain.cluster import Layout
from monitrain.cluster.notes import pack, unpack
from monitrain.hooks import Hook
from monitrain.trainer.role import Job


class Ledger(Hook):
    """Counts each worker's steps from a common origin, so that any of them can find its place.

    Attributes:
        kept: Set on the chief before each start: whether the servers' ledger still holds.
        generation: Names the variables' history. It changes when the chief restores them.
    """

    def __init__(self, job: Job, layout: Layout) -> None:
        self.kept, self.generation = False, b""
        self._supply, self._runs = job.supply, len(job.program.runs)
        self._index, self._workers = layout.shard
        self._shape = [self._workers, job.config.batch_size]
        self._saved: Mapping[str, Any] = {}
        self._placed = layout.is_chief  # Its supply is in every checkpoint.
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
        job.program.append(lambda: [self._counts.assign_add(one, read_value=False)])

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
                saved = {"origin": self._supply.state_dict(), "counts": [0] * self._workers}
            values = (secrets.token_hex(8), pack(saved["origin"]), saved["counts"])
            feeds = dict(zip(self._values, values, strict=True))
            session.run([cell.initializer for cell in self._cells], feeds)
        self.generation, origin, counts = session.run(self._cells)
        self._origin = unpack(origin)
        self._seek(int(counts[self._index]) * self._runs)

    def state_dict(self) -> dict[str, Any]:
        counts = self.run.session.run(self._counts).tolist()
        return {"shape": self._shape, "origin": self._origin, "counts": counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved = state

    def _seek(self, batches: int) -> None:
        supply, source, origin = self._supply, self._supply.source, self._origin
        if source is not None:
            start = origin["data"].get("consumed", 0)
            if source.rewindable:
                lost = not self._placed or source.consumed > start + batches
            else:  # What an iterator has given cannot be had again.
                lost = not self._placed and start > 0
            if lost:
                supply.load_state_dict(origin)
            source.advance(max(0, start + batches - source.consumed))
        supply.draws, self._placed = origin["draws"] + batches, True
