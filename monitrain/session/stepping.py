"""Notices a user's loop in which the global step stands still or counts double."""

import functools
import logging

import tensorflow as tf

from monitrain import graphs
from monitrain.errors import UsageError
from monitrain.hooks.core.step import GlobalStep
from monitrain.hooks.core.view import RunView

logger = logging.getLogger("monitrain")

_PATIENCE = 1000  # Updates without a step; a critic or accumulated gradients need far fewer.
_FIX = "Pass global_step to the optimiser's minimize() or apply_gradients()."


class StepAudit:
    """Refuses where a `StopAtStepHook` would make the run wrong or endless, and warns elsewhere."""

    def __init__(self, step: GlobalStep, run: RunView) -> None:
        self._step, self._run = step, run
        self._stops_by_step = bool(run.find(tf.compat.v1.train.StopAtStepHook))
        self._training: dict[graphs.Signature, None] = {}
        self._idle = (run.step, 0)
        self.before = functools.lru_cache(maxsize=256)(self._study)

    def feeds_training(self, op: tf.Operation) -> bool:
        """Whether some run that trains needs `op`. True in a session that does not train."""
        return not self._training or any(op in each.ops for each in self._training)

    def stood_still(self, signature: graphs.Signature) -> None:
        if signature in self._training:
            step, count = self._idle
            self._idle = (self._run.step, count + 1 if step == self._run.step else 1)
            if self._idle[1] == _PATIENCE:
                logger.warning("%d updates left the global step at %d. %s", _PATIENCE, step, _FIX)

    def _study(self, signature: graphs.Signature) -> None:
        step, ops = self._step, signature.ops
        optimises = any("Apply" in op.type and graphs.is_write(op.type) for op in ops)
        if step.variable is None or not (optimises or step.moved_by(ops)):
            return
        complaint = step.double_counting(step.increments(ops))
        # Other tasks of a cluster may move the step with ops that this graph lacks.
        if not step.movers and not self._run.session.sess_str:
            complaint = f"This run trains, but nothing in the graph advances the step. {_FIX}"
        if complaint and self._stops_by_step:
            raise UsageError(f"StopAtStepHook cannot stop at the right step. {complaint}")
        if complaint and (step.movers or self._run.directory):
            logger.warning("%s", complaint)
        if len(self._training) < 256:
            self._training[signature] = None
