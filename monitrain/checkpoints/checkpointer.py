"""`Checkpointer`: the one writer of a run directory."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from monitrain import files
from monitrain._tf.checkpoints import pads_step
from monitrain.checkpoints import catalog, contents, health, restoring, snapshot
from monitrain.checkpoints.catalog import BLOB, STATE, Checkpoint, Entry, Info
from monitrain.checkpoints.contents import Saver, some
from monitrain.checkpoints.lock import WriterLock
from monitrain.checkpoints.reading import DamagedError, opened
from monitrain.checkpoints.state import encode
from monitrain.checkpoints.store import Store
from monitrain.errors import CheckpointError, DivergedError, UsageError

_log = logging.getLogger("monitrain")
_WAY_FORWARD = (
    "To resume, build the model as it was. To start a changed model from these weights, give it "
    "a new directory and warm_start from this one, excluding the reshaped variables."
)


class Checkpointer:
    """Saves and restores the default graph. Make it once all the variables exist.

    Args:
        directory: A local path or a URL.
        saver: Says what is saved, and replaces `keep` with its own rules.
        basename: Checkpoints are called `<basename>-<step>`.
        keep: How many recent checkpoints stay, besides pinned ones. None keeps all.
        save_graph: Whether to write `graph.pbtxt` and each checkpoint's `.meta`.

    Attributes:
        saver: The Saver in use. Give it to the Scaffold, which otherwise builds a second one.
    """

    def __init__(
        self,
        directory: files.Path,
        saver: Saver | None = None,
        *,
        basename: str = "model.ckpt",
        keep: int | None = 5,
        save_graph: bool = True,
    ) -> None:
        if not basename or os.path.basename(basename) != basename:
            raise UsageError(f"The checkpoint basename {basename!r} must be a plain file name.")
        graph = tf.compat.v1.get_default_graph()
        self.directory = files.absolute(directory)
        self.saver = saver or contents.default_saver()
        self.saver.build()
        shards = contents.shards_of(self.saver, graph)
        is_users = saver is not None or self.saver in graph.get_collection("savers")
        self._basename = basename
        # No other program can read `ram://`.
        self._save_graph = save_graph and not self.directory.startswith("ram://")
        self._items = [item for shard in shards for item in shard]
        self._health = health.Health(self._items, graph)
        self._store = Store(
            self.directory, basename, self.saver.saver_def.max_to_keep if is_users else keep
        )
        is_plain = type(self.saver) is Saver and (len(shards) == 1 or not is_users)
        self._snapshotter = None
        if is_plain and snapshot.is_worthwhile(self._items):
            self._snapshotter = snapshot.Snapshotter(self._items)
        self._permanent_secs = self.saver.saver_def.keep_checkpoint_every_n_hours * 3600
        self._last_permanent = time.monotonic()
        self._lock: WriterLock | None = None
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None

    def open(self) -> None:
        """Create the directory and become its only writer."""
        with files.explained(f"write to {self.directory}"):
            files.make_directory(self.directory)
            self._lock = WriterLock(self.directory)
            try:
                self._store.tidy()
            except BaseException:
                self._unlock()
                raise

    def close(self) -> None:
        """Finish any save and let go of the directory."""
        if self._lock is None:
            return
        try:
            self.wait()
            with files.explained(f"tidy {self.directory}"):
                self._store.tidy()
        finally:
            if self._thread is None:  # An interrupted wait leaves the save running.
                self._unlock()

    def _unlock(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            lock.release()

    def wait(self) -> None:
        """Return when the last save is on disk, or raise what stopped it."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _ready(self) -> None:
        if self._lock is None:
            raise CheckpointError(f"The Checkpointer for {self.directory} is not open.")
        self.wait()

    def diverged(self, session: Any) -> list[str]:
        """The variables in which training has produced NaN or infinity."""
        return self._health.diverged(session, self._health.examine(session))

    def restore(self, session: Any) -> Checkpoint | None:
        """Restore the newest good checkpoint. Returns None only if there is none, good or bad."""
        self._ready()
        entries = catalog.scan(self.directory)
        self._check_pointer(entries)
        rejected: list[tuple[Entry, str, str]] = []
        for entry in reversed(entries):
            try:
                extra = self._restore(session, entry)
            except DamagedError as error:
                rejected.append((entry, "damaged", str(error)))
                continue
            if not entry.info.serial and (names := self.diverged(session)):
                problem = f"The checkpoint {entry.name} holds NaN or Inf in {some(names)}."
                rejected.append((entry, "diverged", problem))
                continue
            return self._settle(entry, extra, rejected)
        for place, (entry, kind, problem) in enumerate(rejected):
            if kind == "diverged":
                _log.warning("%s There is no better one, so the run resumes from it.", problem)
                extra = self._restore(session, entry)
                self._health.excuse_start(session, self._health.examine(session))
                return self._settle(entry, extra, rejected[:place])
        if rejected:  # They stay where they are, so that the next start stops here too.
            problems = "".join(f"\n  {problem}" for _, _, problem in rejected)
            raise CheckpointError(
                f"No checkpoint in {self.directory} can be restored:{problems}\n"
                "Put back a good copy, or use another directory to start again."
            )
        return None

    def _check_pointer(self, entries: list[Entry]) -> None:
        listed = catalog.listed_names(self.directory)
        if not listed or any(entry.name == listed[-1] for entry in entries):
            return
        pointer = files.join(self.directory, catalog.POINTER)
        problem = f"{pointer} names {listed[-1]!r} as the latest, but it is not in that directory."
        if not entries:
            raise CheckpointError(
                f"{problem} Put its files there to resume, or delete {pointer} to start again."
            )
        _log.warning("%s Resuming from the newest one that is.", problem)

    def _restore(self, session: Any, entry: Entry) -> list[str]:
        extra = restoring.restore(session, self.saver, self._items, entry.checkpoint, _WAY_FORWARD)
        self._health.excuse(entry.info.nonfinite)
        return extra

    def _settle(
        self, entry: Entry, extra: list[str], rejected: list[tuple[Entry, str, str]]
    ) -> Checkpoint:
        """Make the restored checkpoint the directory's latest, and protect what it alone holds."""
        step = entry.checkpoint.step
        with files.explained(f"write to {self.directory}"):
            for other, kind, problem in rejected:
                aside = self._store.set_aside(other, kind)
                _log.warning("%s Moved it to %s; resuming from step %d.", problem, aside, step)
            if extra:
                _log.warning(
                    "The checkpoint at step %d holds variables that the model lacks: %s. "
                    "New checkpoints will not have them, so it is kept as %s.",
                    *(step, some(extra), self._store.keep_copy(entry)),
                )
            entries = catalog.scan(self.directory)
            older = [e.name for e in entries if e.managed and e.name != entry.name]
            self._store.point_at([*older, entry.name])
        return next(e.checkpoint for e in entries if e.name == entry.name)

    def save(
        self, session: Any, step: int, state: Mapping[str, Any], *, pin: Iterable[str] = ()
    ) -> None:
        """Capture the variables and `state` now, and commit them in the background.

        Each name in `pin` moves to this checkpoint, and keeps it from rotation.
        """
        self._ready()
        step = int(step)
        text, blob = encode(state)
        name = f"{self._basename}-{step:0{8 if pads_step(self.saver) else 1}d}"
        draft = files.join(self._store.drafts, name)
        with self._saving(step):
            files.make_directory(self._store.drafts)
            found, write_variables = self._capture(session, step, draft)
            self._refuse_diverged(session, step, found)
            meta_graph = self._meta_graph(session)
        info = Info(
            pins=[pin] if isinstance(pin, str) else list(pin),
            permanent=self._is_permanent_due(),
            nonfinite={
                name: sorted(kinds) for name, kinds in self._health.excused.items() if kinds
            },
            state_crc32=catalog.checksum(text, blob),
        )

        def finish() -> None:
            try:
                with self._saving(step):
                    write_variables()
                    files.write(draft + STATE, text)
                    if blob:
                        files.write(draft + BLOB, blob)
                    if meta_graph is not None:
                        # `str` gives the text format many times faster than `text_format` does.
                        graph_text = str(meta_graph.graph_def).encode()
                        self._store.write_graph(meta_graph.SerializeToString(), graph_text)
                    self._store.commit(name, step, info)
            except BaseException as error:
                self._failure = error

        thread = threading.Thread(target=finish, name="monitrain-checkpoint", daemon=False)
        thread.start()
        self._thread = thread

    @contextlib.contextmanager
    def _saving(self, step: int) -> Iterator[None]:
        advice = "Earlier checkpoints are whole. Check the free space and the permissions there."
        with files.explained(f"save step {step} in {self.directory}", advice):
            try:
                yield
            except BaseException:
                with contextlib.suppress(OSError, tf.errors.OpError):  # Keep the first cause.
                    self._store.tidy()
                raise

    def _capture(
        self, session: Any, step: int, draft: str
    ) -> tuple[health.Findings, Callable[[], None]]:
        """Fix the values to be saved. Returns what is not finite, and the writing still to do."""
        floats = self._health.floats
        snapshotter = self._snapshotter
        if snapshotter is not None and not session.sess_str:  # A cluster's tasks write their own.
            values = snapshotter.take(session)
            named = zip((item.name for item in self._items), values, strict=True)
            found = health.nonfinite(pair for pair in named if pair[0] in floats)
            return found, lambda: snapshotter.write(draft, values)
        stem = files.join(self._store.drafts, self._basename)
        with session.graph.as_default():  # Outside it, a Saver takes itself for an eager one.
            self.saver.save(
                session, stem, global_step=step, write_meta_graph=False, write_state=False
            )
        with opened(draft) as (reader, _):
            saved = filter(reader.has_tensor, floats)
            return health.nonfinite((name, reader.get_tensor(name)) for name in saved), lambda: None

    def _refuse_diverged(self, session: Any, step: int, found: health.Findings) -> None:
        if found and step == 0 and not catalog.scan(self.directory):
            self._health.excuse_start(session, found)
        if names := self._health.diverged(session, found):
            raise DivergedError(
                f"Training has diverged: at step {step} there is NaN or Inf in {some(names)}. "
                "This step was not saved, and earlier checkpoints are untouched."
            )

    def _meta_graph(self, session: Any) -> Any:
        """The graph, if it is still to be written."""
        if not self._save_graph or self._store.has_graph:
            return None
        with session.graph.as_default():
            return self.saver.export_meta_graph()

    def _is_permanent_due(self) -> bool:
        """Follow the Saver's `keep_checkpoint_every_n_hours`."""
        due = time.monotonic() > self._last_permanent + self._permanent_secs
        if due:
            self._last_permanent += self._permanent_secs
        return due
