"""What a run has decided about compiling. That changes the rounding, so a resume keeps to it."""

import hashlib
from collections.abc import Mapping
from typing import Any

from monitrain.compiler.step import Shapes, Step


class SavedPlan:
    """Saved with each checkpoint, as a hook's state is.

    Attributes:
        verified: Whether a compiled step has been compared with the plain one, and agreed.
        fallback: Why compiling was given up, if it was.
    """

    state_key = "Precedents"

    def __init__(self, batch_size: int) -> None:
        self.verified = False
        self.fallback: str | None = None
        self._batch_size = batch_size
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._watchers: dict[str, bool] = {}
        self._origin: int | None = None
        self._began: int | None = None
        self._compile_from: int | None = None
        self._digest: str | None = None

    def usual_shapes(self, shapes: Shapes) -> Shapes:
        """The shapes of the run's first step. A resume may start at an uneven last batch."""
        return {feed: self._shapes.setdefault(feed.name, shape) for feed, shape in shapes.items()}

    def first_step(self, step: int) -> int:
        """The step at which the run began, which is `step` unless this is a resume."""
        self._began = step if self._began is None else self._began
        return self._began

    def compiles_with(self, watchers: str, verdict: bool) -> bool:
        """Whether steps are compiled although these hooks see every one."""
        return self._watchers.setdefault(watchers, verdict)

    def compile_from(self, step: int, delay: int) -> int:
        """The step after which steps are compiled: `delay` steps into the run, now at `step`."""
        if self._compile_from is None:
            self._compile_from = (step if self._origin is None else self._origin) + delay
        return self._compile_from

    def apply_to(self, step: Step) -> None:
        """Forget how compiling went, if that was another graph's step."""
        kinds = sorted(op.type for run in step.runs for op in run.ops)
        digest = hashlib.sha256(repr([kinds, sorted(step.shapes.values())]).encode()).hexdigest()
        if digest != self._digest:
            self._digest, self.verified, self.fallback = digest, False, None

    def state_dict(self) -> dict[str, Any]:
        return {
            "batch_size": self._batch_size,
            "shapes": {name: list(shape) for name, shape in self._shapes.items()},
            "watchers": self._watchers,
            "origin": self._origin,
            "began": self._began,
            "compile_from": self._compile_from,
            "digest": self._digest,
            "verified": self.verified,
            "fallback": self.fallback,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._watchers = dict(state["watchers"])
        if state["batch_size"] == self._batch_size:
            self._shapes = {name: tuple(shape) for name, shape in state["shapes"].items()}
        # The first release stored none of the rest, and counted the delay from step 0.
        self._origin, self._compile_from = state.get("origin", 0), state.get("compile_from")
        self._digest, self.fallback = state.get("digest"), state.get("fallback")
        self.verified, self._began = state.get("verified", False), state.get("began")
