"""A task's TensorFlow server, and the two notes that it holds for the others to read and write."""

import contextlib
import functools
import logging
import socket
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain.checkpoints.state import decode, encode
from monitrain.cluster.layout import Layout, Task
from monitrain.errors import UsageError

logger = logging.getLogger("monitrain")

STATUS = "status"  # What the task says of itself.
VERDICT = "verdict"  # What the task has been told: that the job is done, or has failed.
UNREACHABLE = (OSError, tf.errors.OpError)
_CALL_SECS = 4


@functools.cache  # A server cannot be stopped, so it serves every job of its process.
def start_server(layout: Layout) -> tf.distribute.Server:
    jobs: dict[str, list[str]] = {}
    for task in layout.tasks:
        jobs.setdefault(task.job, []).append(task.address)
    me, config = layout.me, v1.ConfigProto()
    if not layout.servers:
        config.experimental.collective_group_leader = layout.chief.device
    port = me.address.rpartition(":")[2]
    try:
        server = tf.distribute.Server(jobs, me.job, me.number, config=config)
    except tf.errors.OpError as error:
        raise UsageError(f"Cannot serve as {me}: is port {port} in use? {error.message}") from None
    logger.warning(
        "This is %s. As TF_CONFIG asks, a TensorFlow server listens on port %s of every interface. "
        "It has no authentication: whoever can reach that port can run code as you.",
        *(me, port),
    )
    return server


def abandon(session: v1.Session) -> None:
    """Close a session whose server may be gone."""
    with contextlib.suppress(tf.errors.OpError):
        session.close()


def knock(task: Task) -> None:
    """Raise `OSError` if nobody listens there. TensorFlow is slow and noisy to find that out."""
    host, _, port = task.address.rpartition(":")
    socket.create_connection((host.strip("[]"), int(port)), _CALL_SECS).close()


def pack(note: Mapping[str, Any]) -> bytes:
    return b"\n".join(encode(note))


def unpack(packed: bytes) -> dict[str, Any]:
    return decode(*packed.split(b"\n", 1))


class Notes:
    """One task's notes. A call to another task ends within seconds, or raises `UNREACHABLE`.

    Args:
        target: That of the server, if it is this process's own.
    """

    def __init__(self, task: Task, target: str | None = None) -> None:
        self._task, self._target = task, target
        self._session: v1.Session | None = None
        self._reads, self._writes = {}, {}
        with tf.Graph().as_default() as self._graph, tf.device(f"{task.device}/device:CPU:0"):
            self._text = v1.placeholder(tf.string, ())
            for name in (STATUS, VERDICT):
                note = v1.Variable(self._text, name=f"monitrain_{name}", use_resource=True)
                self._reads[name], self._writes[name] = note.value(), note.initializer

    def read(self, name: str) -> dict[str, Any]:
        return unpack(self._run(self._reads[name], {}))

    def write(self, name: str, note: Mapping[str, Any]) -> None:
        self._run(self._writes[name], {self._text: pack(note)})

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            abandon(session)

    def _run(self, fetch: Any, feeds: Mapping[Any, Any]) -> Any:
        try:
            if self._target is None:
                knock(self._task)
            self._session = self._session or self._connect()
            return self._session.run(fetch, feeds)
        except UNREACHABLE:
            self.close()
            raise

    def _connect(self) -> v1.Session:
        config = v1.ConfigProto(device_filters=[self._task.device])
        config.operation_timeout_in_ms = 0 if self._target else 1000 * _CALL_SECS
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        return v1.Session(self._target or f"grpc://{self._task.address}", self._graph, config)
