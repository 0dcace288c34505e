"""`Block`: many steps in one call, on batches laid out ahead."""

from typing import Any

import tensorflow as tf

from monitrain.compiler.fused import CannotFuse, FusedLoop
from monitrain.compiler.step import Step


class Block(FusedLoop):
    """Runs steps from `buffers`."""

    def __init__(
        self, session: tf.compat.v1.Session, step: Step, *, compiled: bool, verify: bool
    ) -> None:
        self.fallback: str | None = None
        self.compiled_steps = 0
        try:
            super().__init__(
                session,
                step.runs,
                step.shapes,
                loss=step.loss,
                xla=compiled,
                constants=step.constants,
            )
        except CannotFuse as reason:
            self.fallback, self._compiled = str(reason), None

    def _run_compiled(self, compiled: Any, stop: int) -> Any:
        before = self.completed
        loss = super()._run_compiled(compiled, stop)
        self.compiled_steps += self.completed - before
        return loss
