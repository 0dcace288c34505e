"""When to save. What a checkpoint is, and how it gets to disk, is `monitrain.checkpoints`."""

import contextlib
import logging
import os
from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain._tf.graph import editing
from monitrain.checkpoints import Checkpoint, Checkpointer, list_checkpoints
from monitrain.errors import CheckpointError, DivergedError, UsageError
from monitrain.hooks.base import BuiltinHook
from monitrain.hooks.evaluation import EvalHook
from monitrain.runtime.entry import is_known
from monitrain.runtime.global_step import find_global_step
from monitrain.runtime.shared import Runtime
from monitrain.schedule import NEVER

logger = logging.getLogger("monitrain")

_QUICK_SAVE_BYTES = 16 << 20


class CheckpointSaverHook(BuiltinHook, v1.train.CheckpointSaverHook):
    """Resumes from its directory, and saves at the start, on schedule and however the run ends.

    It takes the arguments of the stock hook. A checkpoint is taken when every hook has seen its
    step, and holds their state. `save_steps` and `save_secs` may both be given, or neither.
    """

    state_key = "CheckpointSaverHook"

    is_main = False  # Whether its directory is the run's own, where there are several savers.

    def __init__(
        self,
        checkpoint_dir: str | os.PathLike[str],
        save_secs: float | None = None,
        save_steps: int | None = None,
        saver: v1.train.Saver | None = None,
        checkpoint_basename: str = "model.ckpt",
        scaffold: v1.train.Scaffold | None = None,
        listeners: Iterable[v1.train.CheckpointSaverListener] | None = None,
        save_graph_def: bool = True,
    ) -> None:
        if saver is not None and scaffold is not None:
            raise UsageError("CheckpointSaverHook takes a saver or a scaffold, not both.")
        super().__init__(
            every_steps=NEVER if save_steps is None else save_steps, every_secs=save_secs
        )
        self.directory = os.fspath(checkpoint_dir)
        self.saver, self._scaffold = saver, scaffold
        self._basename = checkpoint_basename
        self._listeners = list(listeners or ())
        self._save_graph_def = save_graph_def

    def begin(self) -> None:
        if find_global_step(v1.get_default_graph()) is None:
            raise RuntimeError("Checkpoints need a step: call get_or_create_global_step().")
        self._checkpointer: Checkpointer | None = None
        self._restored: Checkpoint | None = None
        self._saved: tuple[int, int] | None = None  # The step and revision last saved.
        self._pins: set[str] = set()
        for listener in self._listeners:
            listener.begin()

    def open(self, graph: tf.Graph) -> Checkpointer:
        """Become the directory's writer, once the graph has all its variables."""
        if self._checkpointer is None:
            saver = self._scaffold.saver if self._scaffold else self.saver
            with editing(graph):
                checkpointer = Checkpointer(
                    self.directory, saver, basename=self._basename, save_graph=self._save_graph_def
                )
            checkpointer.open()
            self._checkpointer = checkpointer
            self.runtime.resources.callback(self._release)
            if self.runtime.user_loop:
                self.runtime.directory = self.run.directory or self.directory
        return self._checkpointer

    def restore(self, session: v1.Session) -> Checkpoint | None:
        """Load the newest good checkpoint into the variables and the hooks."""
        self._restored = self.open(session.graph).restore(session)
        if self._restored:
            self.runtime.load_state_dict(self._restored.state())
        return self._restored

    def resume_in(self, session: v1.Session) -> None:
        """In a session that others made, which may have initialised over the saved values."""
        self.open(session.graph)
        saved = list_checkpoints(self.directory)
        step = session.run(find_global_step(session.graph))
        # With no checkpoint, `restore` refuses a directory that holds the remains of a run.
        if saved[-1].step >= step if saved else step == 0:
            self.restore(session)

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
        self.open(session.graph)
        if self._restored and self._restored.step == self.run.step:
            self._saved = (self.run.step, self.runtime.state.revision)
        else:
            self.request()

    def after_run(self, run_context: Any, run_values: Any) -> None:
        if self._listeners and self.runtime.user_loop and not self._later_hooks_have_state():
            # As in stock, later hooks see what the listeners did at this step. Divergence is
            # left to the deferred save, as a later NanTensorHook has the first word on it.
            with contextlib.suppress(DivergedError):
                self._save()
        self.request()

    def _later_hooks_have_state(self) -> bool:
        hooks = list(self.runtime.hooks.values())
        later = hooks[[hook is self for hook in hooks].index(True) + 1 :]
        savable = (hook for hook in later if hasattr(hook, "load_state_dict"))
        return any(hook.state_dict() or not is_known(hook) for hook in savable)

    def end(self, session: v1.Session) -> None:
        if self.runtime.user_loop:  # As in stock, later hooks find the final checkpoint.
            self._finish()
        self.runtime.defer(self._save if self.runtime.user_loop else self._finish)

    def on_exception(self, error: BaseException) -> None:
        self.runtime.deferred.pop(self._save_on_schedule, False)
        if isinstance(error, DivergedError | v1.train.NanLossDuringTrainingError):
            return
        if not self._checkpointer or not self._saved:  # It failed while starting.
            return
        if self.runtime.state.partial_update:
            logger.warning("The last step broke off midway, so it is not saved.")
        else:
            self.runtime.defer(self._save)

    def request(self, *, pin: str | None = None) -> None:
        """Save when every hook has seen this step. A pinned checkpoint is never rotated out."""
        self._pins.update([pin] if pin else [])
        self.runtime.defer(self._save_on_schedule)

    def _save_on_schedule(self) -> None:
        if self.runtime.user_loop:
            # A user's own loop may look for the file at once, as it could with stock.
            sizes = (
                v.shape.num_elements() or 0
                for v in self.run.session.graph.get_collection("variables")
            )
            self._save(
                wait=bool(self.runtime.state.stop_reason) or 4 * sum(sizes) < _QUICK_SAVE_BYTES
            )
        elif not self.runtime.state.stop_reason or any(
            e.has_work_left for e in self.runtime.find(EvalHook)
        ):
            self._save(wait=False)  # Otherwise the final save is moments away.

    def _finish(self) -> None:
        self._save()
        for listener in self._listeners:
            listener.end(self.run.session, self.run.step)

    def _save(self, wait: bool = True) -> None:
        with self.runtime.saving:
            checkpointer = self.open(self.run.session.graph)
            if self._pins or self._saved != (self.run.step, self.runtime.state.revision):
                self._write(checkpointer)
            if wait:
                checkpointer.wait()

    def _write(self, checkpointer: Checkpointer) -> None:
        run, runtime = self.run, self.runtime
        for listener in self._listeners:
            listener.before_save(run.session, run.step)
        for writer in runtime.writers:  # So that no curve has a gap before a checkpoint.
            with contextlib.suppress(CheckpointError):  # The weights matter more.
                writer.flush()
        # Read before the save: other threads may take steps during it, and those are not in it.
        step, revision = run.step, runtime.state.revision
        try:
            checkpointer.save(run.session, step, runtime.state_dict(), pin=self._pins)
        except DivergedError as error:
            if "NanTensorHook" not in (runtime.state.stop_reason or ""):
                raise
            logger.warning("%s", error)  # The user asked for a quiet stop on NaN.
            self._saved = (step, revision)
            return
        self._saved, self._pins = (step, revision), set()
        for listener in self._listeners:
            checkpointer.wait()
            if listener.after_save(run.session, step):
                run.request_stop(f"requested by {type(listener).__name__}")

    def _release(self) -> None:
        checkpointer, self._checkpointer = self._checkpointer, None
        if checkpointer:
            checkpointer.close()


def main_saver(runtime: Runtime) -> CheckpointSaverHook:
    """Of a run's savers, the one that it resumes from."""
    return max(runtime.find(CheckpointSaverHook), key=lambda saver: saver.is_main)
