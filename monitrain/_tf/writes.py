"""Tells of the files that TensorFlow's native code is about to change, which Python cannot see."""

import functools
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.client import _pywrap_events_writer
from tensorflow.python.lib.io import _pywrap_file_io
from tensorflow.python.ops import gen_summary_ops, io_ops

_PATH = (str, bytes, os.PathLike)
# The owner, the function, the position and the name of its path, and what happens there.
_WRITERS = [
    (_pywrap_file_io, "CreateDir", 0, "", "entry"),
    (_pywrap_file_io, "RecursivelyCreateDir", 0, "", "entry"),
    (_pywrap_file_io, "DeleteFile", 0, "", "entry"),
    (_pywrap_file_io, "RenameFile", 0, "", "entry"),
    (_pywrap_file_io, "RenameFile", 1, "", "entry"),
    (_pywrap_file_io, "CopyFile", 1, "", "file"),
    (_pywrap_file_io, "WritableFile", 0, "", "file"),
    (_pywrap_file_io, "DeleteRecursively", 0, "", "tree"),
    (tf.io.TFRecordWriter, "__init__", 1, "path", "file"),
    (_pywrap_events_writer, "EventsWriter", 0, "", "events"),
    (gen_summary_ops, "create_summary_file_writer", 1, "logdir", "events in"),
    (io_ops, "save_v2", 0, "prefix", "checkpoints"),
    (tf.compat.v1.train.Saver, "save", 2, "save_path", "checkpoints"),
]


def before_writes(notify: Callable[[str, str], None]) -> None:
    """From now on, call `notify(path, kind)` first, wherever Python knows the path.

    The kind is "entry" (made, renamed or deleted), "file" (written), "tree" (deleted whole), or
    "events" or "checkpoints", for which the path is the start of the files' names.
    """

    def watch(owner: Any, name: str, position: int, keyword: str, kind: str) -> None:
        stock = getattr(owner, name)

        @functools.wraps(stock, updated=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            path = args[position] if position < len(args) else kwargs.get(keyword)
            if name == "save_v2" and not tf.executing_eagerly():
                path = None  # A saver's graph holds a name that each save replaces.
            if isinstance(path := tf.get_static_value(path) if tf.is_tensor(path) else path, _PATH):
                if kind == "events in":
                    notify(os.path.join(os.fsdecode(path), "events"), "events")
                else:
                    notify(os.fsdecode(path), kind)
            return stock(*args, **kwargs)

        setattr(owner, name, watched)

    for writer in _WRITERS:
        watch(*writer)
