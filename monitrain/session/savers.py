"""Which of a run's saver hooks is the main one, and what the run resumes from."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain import checkpoints, files
from monitrain._tf.graph import editing
from monitrain._tf.hooks import saver_hook_arguments
from monitrain.checkpoints.catalog import require_unused
from monitrain.checkpoints.contents import items_of
from monitrain.errors import UsageError
from monitrain.graph import variable_ops
from monitrain.hooks import CheckpointSaverHook

Restore = Callable[[v1.Session], Any]


def saves_everything(saver: Any) -> bool:
    """Whether a run in the default graph could resume from what `saver` writes."""
    if getattr(saver, "saver_def", None) is None:  # The default, or one yet to be built.
        return True
    saved = {item.source for item in items_of(saver, v1.get_default_graph())}
    return all(not saved.isdisjoint(variable_ops(variable)) for variable in v1.global_variables())


def saver_for(directory: str, hooks: Iterable[Any]) -> Any:
    """The hook that saves the run in `directory`, or None."""
    for hook in _savers(hooks):
        if _is_in(hook, directory):
            if not _is_whole(hook):
                raise UsageError(
                    f"{type(hook).__name__} saves only some variables in {directory}, where the "
                    "run's own checkpoints go, so the run could not resume. Give it another "
                    "directory."
                )
            return hook
    return None


def restorer(
    directory: str | None, hooks: Iterable[Any], scaffold: v1.train.Scaffold
) -> Callable[[tf.Graph], Restore | None]:
    """Resume from `directory`, or with none from the first hook that saves every variable."""
    savers = _savers(hooks)
    directory = directory or next((_directory_of(h) for h in savers if _is_whole(h)), None)
    main = next((h for h in savers if directory and _is_in(h, directory)), None)

    def read_only(session: v1.Session) -> None:
        with editing(session.graph):
            checkpoints.load(session, str(directory), saver=scaffold.saver)

    def choose(graph: tf.Graph) -> Restore | None:
        restore: Restore = read_only
        if isinstance(main, CheckpointSaverHook):
            main.open(graph)  # Lock first, so that what is found stays true.
            main.is_main, restore = True, main.restore
        if directory and checkpoints.list_checkpoints(directory):
            return restore
        if directory:
            require_unused(files.absolute(directory))
        return None

    return choose


def _savers(hooks: Iterable[Any]) -> list[Any]:
    return [hook for hook in hooks if isinstance(hook, v1.train.CheckpointSaverHook)]


def _directory_of(hook: Any) -> str:
    ours = isinstance(hook, CheckpointSaverHook)
    return hook.directory if ours else os.fspath(saver_hook_arguments(hook)["checkpoint_dir"])


def _is_whole(hook: Any) -> bool:
    ours = isinstance(hook, CheckpointSaverHook)
    return saves_everything(hook.saver if ours else saver_hook_arguments(hook)["saver"])


def _is_in(hook: Any, directory: str) -> bool:
    paths = (_directory_of(hook), directory)
    return (
        len({path.rstrip("/") if "://" in path else os.path.realpath(path) for path in paths}) == 1
    )
