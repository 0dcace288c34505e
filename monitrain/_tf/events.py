"""A summary writer with no thread. Stock's thread prints a traceback when the disk is full."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain import files

_FLUSH_SECS = 120  # As in stock.
_ADVICE = "Earlier checkpoints are whole. Check the free space and the permissions there."


class SummaryWriter(v1.summary.FileWriter):
    """A failed write raises `CheckpointError`. A write after `close` starts a new file."""

    def __init__(self, directory: str) -> None:
        self._closed = False
        super(v1.summary.FileWriter, self).__init__(_EventFile(directory))

    def close(self) -> None:
        self.event_writer.close()

    @classmethod
    def convert(cls, writer: v1.summary.FileWriter) -> None:
        """Turn a stock writer into one of these in place, since a stock hook holds on to it."""
        if type(writer) is v1.summary.FileWriter:
            directory = os.fsdecode(writer.get_logdir())
            with files.explained(f"write TensorBoard's events in {directory}", _ADVICE):
                writer.close()
            writer.__class__ = cls
            writer.event_writer, writer._closed = _EventFile(directory), False


class _EventFile:
    """As much of `EventFileWriter` as `FileWriter` uses."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._absolute = files.absolute(directory)  # The working directory may change.
        self._lock = threading.Lock()  # Threads may share a session.
        self._records: tf.io.TFRecordWriter | None = None
        self._flush_at = 0.0

    def get_logdir(self) -> str:
        return self._directory

    def add_event(self, event: Any) -> None:
        with self._writing():
            self._records = self._records or self._open()
            self._records.write(event.SerializeToString())
        if time.monotonic() > self._flush_at:
            self.flush()

    def flush(self) -> None:
        with self._writing():
            self._flush_at = time.monotonic() + _FLUSH_SECS
            if self._records:
                self._records.flush()

    def close(self) -> None:
        with self._writing():
            records, self._records, self._flush_at = self._records, None, 0.0
            if records:
                records.close()

    def reopen(self) -> None:
        """The next event does it."""

    def _open(self) -> tf.io.TFRecordWriter:
        # TensorBoard reads files in order of name. The nanoseconds order those of one second.
        now = time.time_ns()
        name = f"events.out.tfevents.{now // 10**9}.{socket.gethostname()}.{now}"
        files.make_directory(self._absolute)
        records = tf.io.TFRecordWriter(files.join(self._absolute, name))
        first = v1.Event(wall_time=time.time(), file_version="brain.Event:2")
        records.write(first.SerializeToString())
        return records

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        what = f"write TensorBoard's events in {self._directory}"
        with self._lock, files.explained(what, _ADVICE):
            try:
                yield
            except tf.errors.OpError:
                self._records = None  # Nothing after a partial record could be read.
                raise
