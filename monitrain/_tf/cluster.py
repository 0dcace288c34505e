"""Private parts of training on many devices: placing built ops, taking gradients, sync tokens."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import imperative_grad
from tensorflow.python.ops import gradients_util
from tensorflow.python.training.sync_replicas_optimizer import _SyncReplicasOptimizerHook

_patching = threading.RLock()


def set_device(op: tf.Operation, device: str) -> None:
    op._set_device(device)


@contextlib.contextmanager
def passing_gradients(through: Callable[[list[Any], list[Any], list[Any]], Any]) -> Iterator[None]:
    """Have `tf.gradients` and `GradientTape.gradient` return `through(ys, xs, gradients)`.

    The calls that a gradient function makes in turn, and those of other threads, are left alone.
    """
    depth, thread = 0, threading.current_thread()

    def watched(function: Callable[..., Any], first: int) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            if depth or threading.current_thread() is not thread:
                return function(*args, **kwargs)
            depth += 1
            try:
                gradients = function(*args, **kwargs)
            finally:
                depth -= 1
            ys, xs = map(tf.nest.flatten, args[first : first + 2])
            return through(ys, xs, list(gradients))

        return call

    with _patching:
        symbolic, taped = gradients_util._GradientsHelper, imperative_grad.imperative_grad
        gradients_util._GradientsHelper = watched(symbolic, 0)
        imperative_grad.imperative_grad = watched(taped, 1)
        try:
            yield
        finally:
            gradients_util._GradientsHelper, imperative_grad.imperative_grad = symbolic, taped


def withhold_spare_tokens(hook: Any) -> None:
    """By default a `SyncReplicasOptimizer` has tokens enough for one replica to pass for all."""
    if type(hook) is _SyncReplicasOptimizerHook and hook._num_tokens == -1:
        optimizer = hook._sync_optimizer
        hook._num_tokens = max(0, optimizer._replicas_to_aggregate - optimizer._total_num_replicas)


def aggregator_of(hook: Any) -> Any:
    """The queue runner that applies gradients, if `hook` is a chief's for sync replicas."""
    runs_it = isinstance(hook, _SyncReplicasOptimizerHook) and hook._is_chief
    return hook._sync_optimizer.get_chief_queue_runner() if runs_it else None
