"""From timed and traced steps to what an average step costs, and to a trace for a viewer."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from monitrain.graph import is_input
from monitrain.profiling.clock import DATA, NOT_COUNTED, OPS, Clock
from monitrain.profiling.ops import OpTime

_IN_GRAPH = "input ops in the graph"
_UNKNOWN_LINE = "(unknown)"


@dataclasses.dataclass
class StepKind:
    """Steps that run the same ops. A GAN may have two kinds, and a step with summaries is another.

    Attributes:
        count: How many ran, but for the first, which prepares the ops.
        timed: How many of those ran untraced, in `seconds`.
    """

    count: int = 0
    timed: int = 0
    seconds: float = 0.0
    traces: list[list[OpTime]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Summary:
    """Times are seconds for an average step.

    Attributes:
        activities: The training thread's time, by activity and detail. It adds up to a step.
        by_type: Op time, which adds up over threads, and so may exceed the step's.
        by_line: The same by the user's source line, as (the ops themselves, their gradients).
        trace: In Chrome's trace format.
    """

    steps: int
    traced_steps: int
    activities: dict[str, dict[str, float]]
    by_type: dict[str, float]
    by_line: dict[str, list[float]]
    trace: dict[str, Any] = dataclasses.field(repr=False)


def summarise(clock: Clock, kinds: Iterable[StepKind]) -> Summary | None:
    """None if too few steps have run."""
    kinds = [kind for kind in kinds if kind.timed]
    if not (steps := sum(kind.count for kind in kinds)):
        return None
    activities: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for (activity, detail), seconds in dict(clock.seconds).items():
        if activity not in (OPS, NOT_COUNTED):
            activities[activity][detail] = seconds / steps
    by_type: dict[str, float] = collections.defaultdict(float)
    by_line: dict[str, list[float]] = collections.defaultdict(lambda: [0.0, 0.0])
    in_runs = waiting = 0.0
    for kind in kinds:
        share, mean = kind.count / steps, kind.seconds / kind.timed
        in_runs += share * mean
        for trace in kind.traces:
            weight = share / len(kind.traces)
            waiting += weight * min(mean, _covered([op for op in trace if is_input(op.type)]) / 1e6)
            for op in (op for op in trace if not is_input(op.type)):
                by_type[op.type] += weight * op.duration / 1e6
                by_line[op.line or _UNKNOWN_LINE][op.is_gradient] += weight * op.duration / 1e6
    activities[OPS][""] = in_runs - waiting
    if waiting:
        activities[DATA][_IN_GRAPH] = waiting
    traces = [trace for kind in kinds for trace in kind.traces]
    events = {"traceEvents": list(_events(clock, traces)), "displayTimeUnit": "ms"}
    return Summary(steps, len(traces), dict(activities), dict(by_type), dict(by_line), events)


def _covered(ops: Sequence[OpTime]) -> int:
    """For how many microseconds at least one of `ops` was running."""
    total = reached = 0
    for op in sorted(ops, key=lambda op: op.start):
        end = op.start + op.duration
        total, reached = total + max(0, end - max(reached, op.start)), max(reached, end)
    return total


def _events(clock: Clock, traces: Sequence[list[OpTime]]) -> Iterator[dict[str, Any]]:
    devices = dict.fromkeys(["Python", *(op.device for trace in traces for op in trace)])
    rows = {name: number for number, name in enumerate(devices)}
    for name, row in rows.items():
        yield {"ph": "M", "name": "process_name", "pid": row, "args": {"name": name}}
    for name, start, duration in list(clock.spans):
        yield {"ph": "X", "name": name, "pid": 0, "tid": 0, "ts": start, "dur": duration}
    for trace in traces:
        free_from: list[int] = []  # A viewer needs ops that overlap to be in different lanes.
        for op in sorted(trace, key=lambda op: op.start):
            lane = next((i for i, end in enumerate(free_from) if end <= op.start), len(free_from))
            free_from[lane : lane + 1] = [op.start + op.duration]
            place = {"pid": rows[op.device], "tid": lane, "ts": op.start, "dur": op.duration}
            yield {"ph": "X", "name": op.type, **place, "args": {"op": op.name, "line": op.line}}
