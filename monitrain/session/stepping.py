"""Notices a user's loop in which the global step stands still or counts double."""

import functools
import logging
from typing import Any

import tensorflow as tf

from monitrain.data import input_ops
from monitrain.errors import UsageError
from monitrain.feeds import Prepared
from monitrain.graph import Signature, is_write
from monitrain.runtime.step import GlobalStep
from monitrain.runtime.view import RunView

logger = logging.getLogger("monitrain")

_PATIENCE = 1000  # Updates without a step; a critic or accumulated gradients need far fewer.
_REMEMBERED = 256
_FIX = "Pass global_step to the optimiser's minimize() or apply_gradients()."


class StepAudit:
    """Refuses where a `StopAtStepHook` would make the run wrong or endless, and warns elsewhere."""

    def __init__(self, step: GlobalStep, run: RunView) -> None:
        self._step, self._run = step, run
        self._stops_by_step = bool(run.find(tf.compat.v1.train.StopAtStepHook))
        self._training: dict[Signature, None] = {}
        self._idle = (run.step, 0)
        self._handles: set[Any] = set()  # Of the feedable iterators that training has read.
        self._handle_slots = functools.lru_cache(maxsize=_REMEMBERED)(self._study)

    def before(self, prepared: Prepared) -> None:
        for slot in self._handle_slots(prepared.signature):
            if len(self._handles) < _REMEMBERED:
                self._handles.add(prepared.values[slot].item())

    def may_feed_training(self, op: tf.Operation, prepared: Prepared) -> bool:
        """Whether what `op` read in this run may be the training's input.

        If no run that trains reads any, the loop fetches batches and feeds them, so it may be.
        """
        readers = {reader for each in self._training for reader in input_ops(each.ops)}
        handles = {prepared.values[slot].item() for slot in _iterator_handles(prepared.signature)}
        return not readers or (op in readers and handles <= self._handles)

    def stood_still(self, signature: Signature) -> None:
        if signature in self._training:
            step, count = self._idle
            self._idle = (self._run.step, count + 1 if step == self._run.step else 1)
            if self._idle[1] == _PATIENCE:
                logger.warning("%d updates left the global step at %d. %s", _PATIENCE, step, _FIX)

    def _study(self, signature: Signature) -> list[int]:
        """Audit a kind of run. If it trains, return where it is fed iterators' handles."""
        step, ops = self._step, signature.ops
        optimises = any("Apply" in op.type and is_write(op.type) for op in ops)
        if step.variable is None or not (optimises or step.moved_by(ops)):
            return []
        complaint = step.double_counting(step.increments(ops))
        # Other tasks of a cluster may move the step with ops that this graph lacks.
        if not step.movers and not self._run.session.sess_str:
            complaint = f"This run trains, but nothing in the graph advances the step. {_FIX}"
        if complaint and self._stops_by_step:
            raise UsageError(f"StopAtStepHook cannot stop at the right step. {complaint}")
        if complaint and (step.movers or self._run.directory):
            logger.warning("%s", complaint)
        if len(self._training) < _REMEMBERED:
            self._training[signature] = None
        return _iterator_handles(signature)


def _iterator_handles(signature: Signature) -> list[int]:
    users = (op for op in signature.ops if op.type.startswith("IteratorFromStringHandle"))
    handles = {op.inputs[0] for op in users}
    return [slot for slot, feed in enumerate(signature.feeds) if feed in handles]
