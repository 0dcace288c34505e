"""Runs a small, dense step wholly on the calling thread.

Its kernels would each wake the thread pool, which takes longer than their arithmetic. The order of
a sum may depend on the threads, so a step is run this way at all times or at none.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.compiler import Endpoints, PreparedRun, session_config
from monitrain._tf.threads import NO_LIMIT, limit_threads
from monitrain.compiler import costs, passes, reading
from monitrain.compiler.backends.session_call import supports
from monitrain.compiler.backends.xla import ops
from monitrain.compiler.runner import Runner
from monitrain.compiler.step import Step
from monitrain.graph import Signature, op_types

_MAX_WORK = 4_000_000
_MAX_OPS = 2000
_size = operator.attrgetter("size")
# The time of these follows from the size of their results.
_DENSE = ops.ALLOWED - {"Einsum"} | ops.DRAWN | {"DenseToDenseSetOperation", "InTopKV2"}


def runner_for(
    session: tf.compat.v1.Session, step: Step, runner: Runner
) -> "Runner | SerialRunner":
    """What is to make the runs that hold `step`."""
    step = with_input_fed(session, step)
    return SerialRunner(session, step, runner) if suits(step, session_config(session)) else runner


def with_input_fed(session: tf.compat.v1.Session, step: Step) -> Step:
    """`step`, fed its iterators' batches if that lets it run on one thread."""
    fed = reading.fed(step)
    is_sure = fed.readers and not any(reading.irregular(fed))
    return fed if is_sure and suits(fed, session_config(session)) else step


def suits(step: Step, config: tf.compat.v1.ConfigProto) -> bool:
    """Whether `step` is sure to be small enough, in a session that leaves its threads open."""
    every_op = [op for run in step.runs for op in run.ops]
    types = op_types(every_op)
    devices = map(tf.DeviceSpec.from_string, {op.device for op in every_op})
    chose_threads = config.inter_op_parallelism_threads or config.session_inter_op_thread_pool
    return (
        limit_threads is not None
        and len(step.runs) == 1
        and len(types) <= _MAX_OPS
        and _DENSE.issuperset(types)
        and not (chose_threads or config.operation_timeout_in_ms or costs.has_accelerator(config))
        and not config.graph_options.ByteSize()
        and not any(device.device_index or device.job for device in devices)
        and all(len(shape) < 2 or _row_size(feed) for feed, shape in step.shapes.items())
        and not any(map(_hides_work, every_op))
        and costs.work(step.runs, step.shapes) <= _MAX_WORK
        and not passes.names(step.runs, step.shapes, config)
    )


def _hides_work(op: tf.Operation) -> bool:
    """The estimate takes an unknown size for the batch's, and does not look into functions."""
    if op.type == "Tile":
        multiples = tf.get_static_value(op.inputs[1])
        return multiples is not None and multiples[:1].sum() > 1 and not _is_known(op.outputs[0])
    if op.type == "Reshape" and not _is_known(op.outputs[0]):
        before, after = _row_size(op.inputs[0]), _row_size(op.outputs[0])
        return after < before if before and after else (op.inputs[0].shape.rank or 0) > 2
    return any("MatMul" in kind for kind in op_types([op])[1:])


def _is_known(tensor: tf.Tensor) -> bool:
    return bool(tensor.shape.is_fully_defined())


def _row_size(tensor: tf.Tensor) -> int | None:
    return tensor.shape[1:].num_elements() if tensor.shape.rank else None


class SerialRunner:
    """Stands for a `Runner` in the runs that hold `step`, whatever else they fetch.

    A run that is fed more than the step usually is goes to the `Runner` after all.
    """

    def __init__(self, session: tf.compat.v1.Session, step: Step, runner: Runner) -> None:
        self._session, self._step, self._runner = session, step, runner
        self._call = functools.lru_cache(maxsize=64)(self._prepare)

    def run(
        self, signature: Signature, values: Sequence[Any], options: Any = None, metadata: Any = None
    ) -> list[Any]:
        call = self._call(signature, b"" if options is None else options.SerializeToString())
        if metadata is not None:
            metadata.Clear()
        if call and (found := call(values, None if options is None else metadata)) is not None:
            return found
        return self._runner.run(signature, values, options, metadata)

    def _prepare(self, run: Signature, options: bytes) -> Callable[..., list[Any] | None] | None:
        session, shapes = self._session, self._step.shapes
        if session.sess_str or not supports(run, session.graph):
            return None
        fetches = list(map(session.graph.as_graph_element, run.fetches))
        computed = [fetch for fetch in dict.fromkeys(fetches) if fetch not in set(run.feeds)]
        tensors = [fetch for fetch in computed if not isinstance(fetch, tf.Operation)]
        place = {tensor: i for i, tensor in enumerate([*tensors, *run.feeds])}
        places = [place.get(fetch, -1) for fetch in fetches]
        limits = [math.prod(shapes[feed]) if feed in shapes else math.inf for feed in run.feeds]
        endpoints = Endpoints.of(run.feeds, computed)
        prepared = PreparedRun(session, endpoints, inline=True, options=options).run

        def call(values: Sequence[Any], metadata: Any) -> list[Any] | None:
            assert limit_threads
            try:
                if any(map(operator.gt, map(_size, values), limits)):
                    return None
            except AttributeError:  # It is no array, but something that only `Session.run` takes.
                return None
            limit_threads(1)
            try:
                results = prepared(values, metadata)
            finally:
                limit_threads(NO_LIMIT)
            # An array from a prepared run may be the very memory of a variable, constant or feed.
            found = [v.copy() if type(v) is np.ndarray else v for v in results]
            found += (*values, None)
            return [found[i] for i in places]

        return call
