"""Follows which of a user's runs train, to judge their global step and the end of their input."""

import functools
import logging
from typing import Any

import tensorflow as tf

from monitrain.errors import UsageError
from monitrain.feeds import Prepared
from monitrain.graph import Signature, is_optimizer_update, reads_input
from monitrain.runtime.forensics import failed_op
from monitrain.runtime.shared import Runtime
from monitrain.runtime.stepper import Stepper

logger = logging.getLogger("monitrain")

_PATIENCE = 1000  # Updates without a step; a critic or accumulated gradients need far fewer.
_REMEMBERED = 256
_FIX = "Pass global_step to the optimiser's minimize() or apply_gradients()."


class StepAudit:
    """Refuses where a `StopAtStepHook` would make the run wrong or endless, and warns elsewhere."""

    def __init__(self, stepper: Stepper, runtime: Runtime) -> None:
        self._stepper, self._runtime = stepper, runtime
        self._training: dict[Signature, None] = {}
        self._idle = (runtime.state.step, 0)
        self._handles: set[Any] = set()  # Of the feedable iterators that training has read.
        self._handle_slots = functools.lru_cache(maxsize=_REMEMBERED)(self._study)

    def before(self, prepared: Prepared) -> None:
        for slot in self._handle_slots(prepared.signature):
            if len(self._handles) < _REMEMBERED:
                self._handles.add(prepared.values[slot].item())

    def ends_training(self, error: BaseException, prepared: Prepared) -> bool:
        """Whether the input that ran out may be training's, and not a hook's or an evaluation's.

        If no run that trains reads any, the loop fetches batches and feeds them, so it may be.
        """
        if (op := failed_op(error, prepared.signature.ops)) is None:
            return True
        readers = {reader for run in self._training for reader in filter(reads_input, run.ops)}
        handles = {prepared.values[slot].item() for slot in _iterator_handles(prepared.signature)}
        is_callers = 0 in prepared.owners_of(op)
        return is_callers and (not readers or (op in readers and handles <= self._handles))

    def stood_still(self, signature: Signature) -> None:
        if signature in self._training:
            now, (step, count) = self._runtime.state.step, self._idle
            self._idle = (now, count + 1 if step == now else 1)
            if self._idle[1] == _PATIENCE:
                logger.warning("%d updates left the global step at %d. %s", _PATIENCE, step, _FIX)

    def _study(self, signature: Signature) -> list[int]:
        """Audit a kind of run. If it trains, return where it is fed iterators' handles."""
        step, ops, runtime = self._stepper.global_step, signature.ops, self._runtime
        optimises = any(is_optimizer_update(op.type) for op in ops)
        if step.variable is None or not (optimises or step.moved_by(ops)):
            return []
        complaint = step.double_counting(step.increments(ops))
        # Other tasks of a cluster may move the step with ops that this graph lacks.
        if not step.movers and not runtime.session.sess_str:
            complaint = f"This run trains, but nothing in the graph advances the step. {_FIX}"
        refuses = self._stepper.checker.mode == "error"
        if complaint and refuses and runtime.find(tf.compat.v1.train.StopAtStepHook):
            raise UsageError(
                f"StopAtStepHook cannot stop at the right step. {complaint} To run it as it is, "
                "set check_feeds to warn."
            )
        if complaint and (step.movers or runtime.directory):
            logger.warning("%s", complaint)
        if len(self._training) < _REMEMBERED:
            self._training[signature] = None
        return _iterator_handles(signature)


def _iterator_handles(signature: Signature) -> list[int]:
    users = (op for op in signature.ops if op.type.startswith("IteratorFromStringHandle"))
    handles = {op.inputs[0] for op in users}
    return [slot for slot, feed in enumerate(signature.feeds) if feed in handles]
