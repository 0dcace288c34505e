"""Makes a raw session whose variables are restored, initialised, or made ready by the chief."""

import dataclasses
import functools
import logging
import types
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain import checkpoints
from monitrain._tf.graph import editing
from monitrain.hooks.saver import CheckpointSaverHook, main_saver
from monitrain.runtime.shared import Runtime
from monitrain.session.live import LiveState
from monitrain.session.recovery import NoCheckpoint
from monitrain.session.savers import Restore

logger = logging.getLogger("monitrain")

_POLL_SECS = 0.25


@dataclasses.dataclass(eq=False)
class Connector:
    """Call its methods with the run's graph as the default.

    Attributes:
        find_restore: Given the finalized graph, returns a function that loads a checkpoint into a
            session, or None if there is no checkpoint.
        kept: Whether the chief found the variables alive on a cluster, and so restored nothing.
    """

    runtime: Runtime
    scaffold: v1.train.Scaffold
    find_restore: Callable[[tf.Graph], Restore | None]
    config: Any = None
    master: str = ""
    kept: bool = False
    _finalized: bool = False
    _graph: tf.Graph = dataclasses.field(default_factory=v1.get_default_graph)

    def finalize(self) -> None:
        """Have the scaffold add its ops and close the graph."""
        if not self._finalized:
            self.scaffold.finalize()
            self._finalized = True

    def as_chief(self) -> v1.Session:
        """Restore the run's checkpoint, or initialise if it has none."""
        runtime = self.runtime
        self.finalize()
        restore = self.find_restore(self._graph)
        if restore is None and runtime.state.step != runtime.first_step:
            raise NoCheckpoint
        if self.master and runtime.find(CheckpointSaverHook):
            self.kept, restore = False, restore and functools.partial(self._keep_or, restore)
            runtime.defer(self._claim)
        return self.restored_by(restore)

    def as_worker(self, max_wait_secs: float = 7200) -> v1.Session:
        """Wait until the chief has made the variables ready."""
        return self._manager().wait_for_session(self.master, self.config, max_wait_secs)

    def restored_by(self, restore: Restore | None) -> v1.Session:
        """A session that `restore` has filled or, with None, that is initialised."""
        manager, scaffold = self._manager(), self.scaffold
        saver = restore and types.SimpleNamespace(restore=lambda session, path: restore(session))
        return manager.prepare_session(
            self.master,
            saver=saver,
            checkpoint_filename_with_path=restore and "chosen by the restorer",
            config=self.config,
            init_op=scaffold.init_op,
            init_feed_dict=scaffold.init_feed_dict,
            init_fn=scaffold.init_fn,
        )

    @functools.cached_property
    def live(self) -> LiveState:
        with editing(self._graph):
            return LiveState()

    def _manager(self) -> v1.train.SessionManager:
        self.finalize()
        scaffold = self.scaffold
        return v1.train.SessionManager(
            local_init_op=scaffold.local_init_op,
            local_init_feed_dict=scaffold.local_init_feed_dict,
            ready_op=scaffold.ready_op,
            ready_for_local_init_op=scaffold.ready_for_local_init_op,
            recovery_wait_secs=_POLL_SECS,
        )

    def _keep_or(self, restore: Restore, session: v1.Session) -> Any:
        """Workers go on while a chief restarts, and restoring would undo their steps."""
        checkpointer = main_saver(self.runtime).open(session.graph)
        alive = self.live.owner(session) == checkpointer.directory
        saved = checkpoints.list_checkpoints(checkpointer.directory)
        self.kept = alive and bool(saved) and not checkpointer.diverged(session)
        if not self.kept:
            restore(session)
        elif self.runtime.session is None:
            self.runtime.load_state_dict(saved[-1].state())
            logger.warning("The servers still hold this run's variables, so it goes on from them.")

    def _claim(self) -> None:
        session = self.runtime.session
        self.live.claim(session, main_saver(self.runtime).open(session.graph).directory)
