"""Private parts of running fast: prepared runs, a session's own ops, function bodies, XLA."""

import contextlib
import ctypes
import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.python.client import _pywrap_tf_session as c_library
from tensorflow.python.client import pywrap_tf_session as c_api
from tensorflow.python.framework import tensor_util
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

from monitrain._tf.graph import function_def

_run_callable = c_api.TF_SessionRunCallable

# TensorFlow's own threads flush subnormal numbers to zero. A thread that runs ops inline must do
# so too, or results differ and Adam's decaying moments slow some processors many times over.
_library = ctypes.PyDLL(c_library.__file__)
_start_flushing = getattr(_library, "_ZN3tsl4port19ScopedFlushDenormalC1Ev", None)
_stop_flushing = getattr(_library, "_ZN3tsl4port31ScopedRestoreFlushDenormalStateD1Ev", None)
_SavedMode = ctypes.c_char * 16

_PRIVATE_SCOPE = re.compile(r"monitrain_private_\d+/|(/iteration_\d+|/shard_\d+)+(?=}})")
_scope_numbers = itertools.count()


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


def evaluate_constants(
    op_type: str, attrs: Mapping[str, Any], inputs: Sequence[np.ndarray]
) -> list[np.ndarray] | None:
    """The outputs of one op, from its own kernel, with no session. None if it fails."""
    with tf.Graph().as_default() as graph:
        op = graph.create_op(op_type, list(map(tf.constant, inputs)), attrs=dict(attrs))
    results = list(map(tensor_util.try_evaluate_constant, op.outputs))
    return None if any(result is None for result in results) else list(map(np.asarray, results))


def private_scope() -> str:
    """A new prefix for the names of ops given to `extend_session`. Errors leave it out."""
    return f"monitrain_private_{next(_scope_numbers)}/"


def extend_session(
    session: tf.compat.v1.Session, nodes: Sequence[Any], functions: Sequence[Any]
) -> None:
    """Give `session` these `NodeDef`s and `FunctionDef`s, without adding them to its `graph`.

    Python has no binding for this, but the C API has `TF_ExtendGraph`. It is declared for the
    older kind of session, and uses only the first member, which is the same in both kinds.
    """
    _check_open(session)
    session._do_call(session._extend_graph)
    versions, library = session.graph.graph_def_versions, {"function": functions}
    data = tf.compat.v1.GraphDef(node=nodes, versions=versions, library=library).SerializeToString()
    status = c_api.TF_NewStatus()
    try:
        size = ctypes.c_size_t(len(data))
        _library.TF_ExtendGraph(_pointer(session._session), data, size, _pointer(status))
        if code := int(c_api.TF_GetCode(status)):
            error_type = tf.compat.v1.errors.exception_type_from_error_code(code)
            raise error_type(None, None, c_api.TF_Message(status))
    finally:
        c_api.TF_DeleteStatus(status)


def _pointer(wrapper: Any) -> ctypes.c_void_p:
    """The C object in a pybind11 wrapper, which keeps its address right after Python's header."""
    return ctypes.c_void_p.from_address(id(wrapper) + object.__basicsize__)


@dataclasses.dataclass(frozen=True)
class Endpoints:
    """A run, by the names that the session has for its parts.

    Attributes:
        fetches: Tensors, whose values the run returns, and ops.
        connections: Maps a tensor to the one that its readers get instead, in this run alone.
    """

    feeds: tuple[str, ...]
    fetches: tuple[str, ...]
    connections: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, feeds: Sequence[Any], fetches: Sequence[Any]) -> "Endpoints":
        return cls(tuple(feed.name for feed in feeds), tuple(fetch.name for fetch in fetches))


class PreparedRun:
    """A run that the session has pruned, placed and optimised. It checks and casts nothing.

    Args:
        inline: Whether to run the ops on the calling thread.
        options: Serialised `RunOptions`.
    """

    _handle = None

    def __init__(
        self,
        session: tf.compat.v1.Session,
        endpoints: Endpoints,
        *,
        inline: bool,
        options: bytes = b"",
    ) -> None:
        self._session = session
        _check_open(session)
        request = CallableOptions(
            feed=endpoints.feeds,
            fetch=[name for name in endpoints.fetches if ":" in name],
            target=[name for name in endpoints.fetches if ":" not in name],
            run_options=tf.compat.v1.RunOptions.FromString(options),
        )
        for old, new in endpoints.connections.items():
            request.tensor_connection.add(from_tensor=new, to_tensor=old)
        self._flush = None
        if inline and _start_flushing and _stop_flushing:
            self._flush = _start_flushing, _stop_flushing
            request.run_options.inter_op_thread_pool = -1
        buffer = c_api.TF_NewBufferFromString(request.SerializeToString())
        try:
            session._do_call(session._extend_graph)
            self._handle = session._do_call(c_api.TF_SessionMakeCallable, session._session, buffer)
        finally:
            c_api.TF_DeleteBuffer(buffer)

    def run(
        self, values: Sequence[Any], metadata: tf.compat.v1.RunMetadata | None = None
    ) -> list[Any]:
        """The values of the fetched tensors, given the feeds'. It fails as `Session.run` would."""
        session = self._session
        if session._closed:
            _check_open(session)
        flush, mode = self._flush, _SavedMode()
        buffer = None if metadata is None else c_api.TF_NewBuffer()
        try:
            if flush:
                flush[0](mode)
            results = _run_callable(session._session, self._handle, values, buffer)
            if metadata is not None:
                metadata.ParseFromString(c_api.TF_GetBuffer(buffer))
            return results
        except tf.errors.OpError as error:
            error._message = _PRIVATE_SCOPE.sub("", error.message)
            return session._do_call(_raise, error)  # Adds the op and where it was defined.
        finally:
            if flush:
                flush[1](mode)
            if buffer is not None:
                c_api.TF_DeleteBuffer(buffer)

    def __del__(self) -> None:
        session = self._session
        # A lost server has released it already, and so has a session whose weak proxy is dead.
        with contextlib.suppress(tf.errors.OpError, ReferenceError):
            if self._handle is not None and session._session is not None and not session._closed:
                c_api.TF_SessionReleaseCallable(session._session, self._handle)


def _check_open(session: tf.compat.v1.Session) -> None:
    if session._closed:
        raise RuntimeError("Attempted to use a closed Session.")


def _raise(error: Exception) -> NoReturn:
    raise error
