"""Puts our hooks in the place of the stock ones whose faults we mend."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain._tf.cluster import aggregator_of, withhold_spare_tokens
from monitrain._tf.hooks import saver_hook_arguments, stop_hook_arguments
from monitrain.hooks import CheckpointSaverHook, Hook, StopAtStepHook
from monitrain.hooks.base import BuiltinHook
from monitrain.hooks.validator import flatten


class _StopIfFinished(BuiltinHook):
    """Stops a finished job whose own subclass of the stock hook would take one more step."""

    state_key = "_StopIfFinished"

    def __init__(self, hook: v1.train.StopAtStepHook) -> None:
        self._hook = hook

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
        self.runtime.defer(self._stop_if_there)

    def _stop_if_there(self) -> None:
        if self.run.step >= stop_hook_arguments(self._hook).get("last_step", self.run.step + 1):
            self.run.request_stop("last_step")


class _StopAggregating(BuiltinHook):
    """Ends a `SyncReplicasOptimizer`'s wait for gradients, which stock sits out for two minutes."""

    state_key = "_StopAggregating"

    def __init__(self, runner: v1.train.QueueRunner) -> None:
        self._runner, self._coord = runner, None

    def after_create_session(self, session: v1.Session, coord: Any) -> None:
        self._coord = coord

    def end(self, session: v1.Session) -> None:
        self.runtime.resources.callback(self._release, session, self._coord)

    def _release(self, session: v1.Session, coord: Any) -> None:
        coord.request_stop()
        with contextlib.suppress(tf.errors.OpError):
            session.run(self._runner.cancel_op)  # Lets the other replicas go.
            session.close()


def upgraded(hooks: Iterable[Any]) -> Iterator[Any]:
    """A user's subclass of a stock hook stays as it is, since it may do anything."""
    for hook in flatten(hooks):
        if type(hook) is v1.train.StopAtStepHook:
            yield StopAtStepHook(**stop_hook_arguments(hook))
        elif type(hook) is v1.train.CheckpointSaverHook:
            yield CheckpointSaverHook(**saver_hook_arguments(hook))
        else:
            withhold_spare_tokens(hook)
            yield hook
            if runner := aggregator_of(hook):
                yield _StopAggregating(runner)
            if isinstance(hook, v1.train.StopAtStepHook) and not isinstance(hook, Hook):
                yield _StopIfFinished(hook)
