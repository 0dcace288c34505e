"""Private parts of TensorFlow's own hooks and of its cache of summary writers."""

import weakref
from typing import Any

import tensorflow as tf


def saver_hook_arguments(hook: tf.compat.v1.train.CheckpointSaverHook) -> dict[str, Any]:
    """The arguments that a stock `CheckpointSaverHook` was made with."""
    directory = hook._checkpoint_dir
    return {
        "checkpoint_dir": directory,
        "save_secs": hook._timer._every_secs,
        "save_steps": hook._timer._every_steps,
        "saver": hook._saver,
        "checkpoint_basename": hook._save_path.removeprefix(str(directory)).lstrip("/"),
        "scaffold": hook._scaffold,
        "listeners": hook._listeners,
        "save_graph_def": hook._save_graph_def,
    }


def stop_hook_arguments(hook: tf.compat.v1.train.StopAtStepHook) -> dict[str, Any]:
    """The arguments that would make a stock `StopAtStepHook` as it is now."""
    if hook._last_step is None:
        return {"num_steps": hook._num_steps}
    return {"last_step": hook._last_step}


def cached_writers() -> dict[Any, tf.compat.v1.summary.FileWriter]:
    """`FileWriterCache`'s own dict, by directory; it has no way to drop a single writer."""
    return tf.compat.v1.summary.FileWriterCache._cache


def count_runs(session: tf.compat.v1.Session) -> list[int]:
    """A one-item list that counts the calls of `run`, `eval` and `load` on `session` from now."""
    if "_monitrain_runs" not in vars(session):
        count = session._monitrain_runs = [0]
        run, owner = type(session)._call_tf_sessionrun, weakref.proxy(session)

        def counted(*args: Any) -> Any:
            count[0] += 1
            return run(owner, *args)

        session._call_tf_sessionrun = counted
    return session._monitrain_runs


def stops_quietly_on_nan(hook: Any) -> bool:
    """Whether it is a `NanTensorHook(fail_on_nan_loss=False)`."""
    return isinstance(hook, tf.compat.v1.train.NanTensorHook) and not hook._fail_on_nan_loss
