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
from monitrain.checkpoints.catalog import Entry
from monitrain.checkpoints.checkpoint import BLOB, STATE, Checkpoint, Info, checksum
from monitrain.checkpoints.contents import Saver, some
from monitrain.checkpoints.reading import DamagedError, opened
from monitrain.checkpoints.state import encode
from monitrain.checkpoints.store import Store
from monitrain.errors import CheckpointError, DivergedError, UsageError
from monitrain.lock import WriterLock

_log = logging.getLogger("monitrain")
_MISMATCH_ADVICE = (
    "To resume, build the model as it was. To start a changed model from these weights, give it "
    "a new directory and warm_start from this one, excluding the reshaped variables."
)


class _DivergedCheckpoint(DamagedError):
    """Stock saved weights that are NaN or infinite, as monitrain never does."""

    def __str__(self) -> str:
        return f"The checkpoint {self.prefix} holds NaN or Inf in {self.cause}."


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
                self._lock.check()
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
        with files.explained(f"read {self.directory}"):
            self._lock.check()

    def diverged(self, session: Any) -> list[str]:
        """The variables in which training has produced NaN or infinity."""
        return self._health.diverged(session, self._health.examine(session))

    def restore(self, session: Any) -> Checkpoint | None:
        """Restore the newest good checkpoint. Returns None only if there is none, good or bad."""
        self._ready()
        entries = catalog.scan(self.directory)
        if not catalog.current(entries):
            catalog.require_unused(self.directory)
            return None
        extra: list[str] = []

        def load(entry: Entry) -> None:
            arguments = (session, self.saver, self._items, entry.checkpoint, _MISMATCH_ADVICE)
            extra[:] = restoring.restore(*arguments)
            self._health.allow(entry.info.nonfinite)

        def load_healthy(entry: Entry) -> None:
            load(entry)
            if not entry.info.serial and (names := self.diverged(session)):
                raise _DivergedCheckpoint(entry.checkpoint.prefix, some(names))

        found, passed = restoring.newest_good(entries, load_healthy)
        if found is None:
            found, later = restoring.newest_good(entries, load)
            if found is None:  # They stay where they are, so that the next start stops here too.
                problems = "".join(f"\n  {error}" for _, error in passed)
                raise CheckpointError(
                    f"No checkpoint in {self.directory} can be restored:{problems}\n"
                    "Put back a good copy, or use another directory to start again."
                )
            _log.warning(
                "%s There is no better one, so the run resumes from it.", passed[len(later)][1]
            )
            self._health.allow_initial(session, self._health.examine(session))
            passed = later
        with files.explained(f"write to {self.directory}"):
            self._warn_if_latest_is_gone(entries, found)
            return self._make_latest(found, extra, passed)

    def _warn_if_latest_is_gone(self, entries: list[Entry], found: Entry) -> None:
        names = {entry.name for entry in entries}
        for path in catalog.listed_paths(self.directory)[-1:]:
            if names.isdisjoint(catalog.listed_as(path)):
                _log.warning(
                    "The checkpoint file in %s names %r as the latest, but that is gone. "
                    "Resuming from step %d.",
                    *(self.directory, path, found.checkpoint.step),
                )

    def _make_latest(
        self, entry: Entry, extra: list[str], passed: list[tuple[Entry, DamagedError]]
    ) -> Checkpoint:
        """Set aside what was `passed` over, and keep a copy if `entry` has `extra` variables."""
        step = entry.checkpoint.step
        for other, error in passed:
            folder = "diverged" if isinstance(error, _DivergedCheckpoint) else "damaged"
            aside = self._store.set_aside(other, folder)
            _log.warning("%s It is kept as %s; resuming from step %d.", error, aside, step)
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

    def keep_copy(self, checkpoint: Checkpoint) -> str:
        """Put a copy of one of the directory's checkpoints in `kept/`, and return its prefix."""
        self._ready()
        with files.explained(f"write to {self.directory}"):
            return self._store.keep_copy(catalog.candidates(checkpoint.prefix, "latest")[-1])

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
            with files.session_runs(session):
                self._refuse_diverged(session, found, step)
            meta_graph = self._meta_graph(session)
        info = Info(
            pins=[pin] if isinstance(pin, str) else list(pin),
            permanent=self._is_permanent_due(),
            nonfinite={
                name: sorted(kinds) for name, kinds in self._health.allowed.items() if kinds
            },
            state_crc32=checksum(text, blob),
            negative_step=step < 0,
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
        # Outside its graph, a Saver takes itself for an eager one.
        with session.graph.as_default(), files.session_runs(session):
            self.saver.save(
                session, stem, global_step=step, write_meta_graph=False, write_state=False
            )
        with opened(draft) as (reader, _):
            saved = filter(reader.has_tensor, floats)
            return health.nonfinite((name, reader.get_tensor(name)) for name in saved), lambda: None

    def _refuse_diverged(self, session: Any, found: health.Findings, step: int) -> None:
        if found and step == 0 and not catalog.scan(self.directory):
            self._health.allow_initial(session, found)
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
