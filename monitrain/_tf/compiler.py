"""Private parts of running fast: prepared runs, threads' flush mode, function bodies, XLA."""

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any, NoReturn

import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.python.client import _pywrap_tf_session as c_library
from tensorflow.python.client import pywrap_tf_session as c_api
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

from monitrain._tf.graph import function_def

_run_callable = c_api.TF_SessionRunCallable

# TensorFlow's own threads flush subnormal numbers to zero. A thread that runs ops inline must do
# so too, or results differ and Adam's decaying moments slow some processors many times over.
_library = ctypes.PyDLL(c_library.__file__)
_start_flushing = getattr(_library, "_ZN3tsl4port19ScopedFlushDenormalC1Ev", None)
_stop_flushing = getattr(_library, "_ZN3tsl4port31ScopedRestoreFlushDenormalStateD1Ev", None)
_SavedMode = ctypes.c_char * 16


def session_config(session: tf.compat.v1.Session) -> tf.compat.v1.ConfigProto:
    return session._config


def function_body(op: tf.Operation, attr: str) -> Any:
    """The function in `op`'s attribute, as a graph with `inputs` and `outputs`."""
    graph, name = op.graph, op.get_attr(attr).name
    while (definition := function_def(graph, name)) is None:
        graph = graph.outer_graph
    with graph.as_default():
        return function_def_to_graph(definition)


def xla_barrier(*tensors: tf.Tensor) -> list[tf.Tensor]:
    """Have XLA compute `tensors` once and in this shape, not fold them into their users."""
    types = tf.compat.v1.AttrValue.ListValue(type=[t.dtype.as_datatype_enum for t in tensors])
    attrs = {"T": tf.compat.v1.AttrValue(list=types)}
    graph = tf.compat.v1.get_default_graph()
    return graph.create_op("XlaOptimizationBarrier", list(tensors), attrs=attrs).outputs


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
        self._flush = None
        if inline and _start_flushing and _stop_flushing:
            self._flush = _start_flushing, _stop_flushing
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
        flush, mode = self._flush, _SavedMode()
        try:
            if flush:
                flush[0](mode)
            return _run_callable(session._session, self._handle, values, None)
        except tf.errors.OpError as error:
            return session._do_call(_raise, error)  # Adds the op and where it was defined.
        finally:
            if flush:
                flush[1](mode)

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
