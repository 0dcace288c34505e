"""`StepRequest`: one run as the caller and the hooks have shaped it."""

from typing import Any

from tensorflow.compat import v1

from monitrain.feeds import Request
from monitrain.runtime.entry import HookEntry


class StepRequest:
    """The caller's request, then those of the hooks that are due.

    Attributes:
        step: What the global step is expected to be after the run.
        context: The `SessionRunContext` that hooks are given.
        asked: The hooks whose `before_run` was called, each with the index of its request, or 0.
    """

    __slots__ = ("asked", "context", "metadata", "options", "requests", "step")

    def __init__(
        self, context: Any, caller: Request, step: int, options: Any = None, metadata: Any = None
    ) -> None:
        self.step = step
        self.context = context
        self.requests = [caller]
        self.asked: dict[HookEntry, int] = {}
        self.options = options
        self.metadata = metadata

    def add_options(self, options: Any) -> None:
        """Merge as stock does, but into a copy, so that the caller's options stay unchanged."""
        merged, earlier = v1.RunOptions(), self.options or v1.RunOptions()
        merged.MergeFrom(earlier)
        merged.MergeFrom(options)
        for name in ("trace_level", "timeout_in_ms", "inter_op_thread_pool"):
            setattr(merged, name, max(getattr(earlier, name), getattr(options, name)))
        self.options = merged
        if self.metadata is None:
            self.metadata = v1.RunMetadata()
