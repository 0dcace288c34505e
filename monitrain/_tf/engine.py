"""Private parts of sessions: runs that are prepared once and called many times."""

import contextlib
from collections.abc import Sequence
from typing import Any, NoReturn

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.python.client import pywrap_tf_session as c_api

_run_callable = c_api.TF_SessionRunCallable


def session_config(session: tf.compat.v1.Session) -> tf.compat.v1.ConfigProto:
    return session._config


class PreparedRun:
    """A run that the session has pruned, placed and optimised. It checks and casts nothing."""

    _handle = None

    def __init__(
        self,
        session: tf.compat.v1.Session,
        feeds: Sequence[tf.Tensor],
        tensors: Sequence[tf.Tensor],
        targets: Sequence[tf.Operation] = (),
        *,
        inline: bool,
    ) -> None:
        self._session = session
        self._check_open()
        options = CallableOptions(
            feed=[tensor.name for tensor in feeds],
            fetch=[tensor.name for tensor in tensors],
            target=[op.name for op in targets],
        )
        if inline:
            options.run_options.inter_op_thread_pool = -1
        buffer = c_api.TF_NewBufferFromString(options.SerializeToString())
        try:
            session._do_call(session._extend_graph)
            self._handle = session._do_call(c_api.TF_SessionMakeCallable, session._session, buffer)
        finally:
            c_api.TF_DeleteBuffer(buffer)

    def run(self, values: Sequence[Any]) -> list[Any]:
        """The values of `tensors`, given those of `feeds`. It fails as `Session.run` would."""
        session = self._session
        if session._closed:
            self._check_open()
        try:
            return _run_callable(session._session, self._handle, values, None)
        except tf.errors.OpError as error:
            return session._do_call(_raise, error)  # Adds the op and where it was defined.

    def _check_open(self) -> None:
        if self._session._closed:
            raise RuntimeError("Attempted to use a closed Session.")

    def __del__(self) -> None:
        session = self._session
        if self._handle is not None and session._session is not None and not session._closed:
            with contextlib.suppress(tf.errors.OpError):  # A lost server has released it already.
                c_api.TF_SessionReleaseCallable(session._session, self._handle)


def _raise(error: Exception) -> NoReturn:
    raise error
