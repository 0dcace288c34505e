"""What training returns. It loads no TensorFlow, so a sweep's parent can hold one."""

import dataclasses

History = dict[str, list[tuple[int, float]]]


@dataclasses.dataclass(frozen=True)
class Result:
    """How training ended.

    Attributes:
        step: The global step.
        stop_reason: "last_step", "epochs", "end_of_data", "early_stopping", or a hook's request.
        metrics: The final evaluation's values; with no evaluation, the last batch's.
        history: `(step, value)` pairs by name, such as "train/loss" and "eval/accuracy".
        path: The fastest way in which this call ran steps: "xla" (compiled), "loop" (many in a
            row on TensorFlow's kernels) or "step" (one at a time, or none at all).
    """

    step: int
    stop_reason: str
    metrics: dict[str, float]
    history: History = dataclasses.field(repr=False)
    path: str = dataclasses.field(default="step", compare=False)
