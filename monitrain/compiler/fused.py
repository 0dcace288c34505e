"""The former name of `Block`."""

from typing import Any

from monitrain.compiler.block import Block
from monitrain.compiler.step import Step


class CannotFuse(Exception):
    """The loop could not be compiled."""


class FusedLoop(Block):
    def __init__(
        self, session: Any, runs: Any, shapes: Any, *, loss: Any, xla: bool, constants: Any
    ) -> None:
        step = Step(tuple(runs), shapes, constants, loss)
        super().__init__(session, step, compiled=xla, verify=True)
        if self.fallback:
            raise CannotFuse(self.fallback)
