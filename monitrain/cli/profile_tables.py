"""A profile as three tables."""

from typing import TYPE_CHECKING, TextIO

from monitrain.cli import terminal

if TYPE_CHECKING:
    from monitrain.profiling import Summary

_ROWS = 10
_SMALL = 0.001  # A detail with less of the step than this is not listed.
_ACTIVITIES = {
    "data": "Waiting for data",
    "feeding": "Checking and converting feeds",
    "ops": "Running the step's ops",
    "hooks": "Hooks",
    "other runs": "Other runs, such as evaluation",
    "python": "Other Python, such as a script's own batching",
}


def show(summary: "Summary", stream: TextIO) -> None:
    step = sum(sum(parts.values()) for parts in summary.activities.values())
    terminal.say(
        f"\nA step takes {_ms(step)} ms, on average over {summary.steps:,} steps.\n", stream
    )
    rows = []
    for activity, title in _ACTIVITIES.items():
        if parts := summary.activities.get(activity):
            rows.append((title, *_cells(sum(parts.values()), step)))
            details = [(name, t) for name, t in _largest(parts) if name and t >= _SMALL * step]
            rows += [(f"  {name}", *_cells(seconds, step)) for name, seconds in details[:_ROWS]]
    _table(["Where", "ms", "Share"], rows, stream)
    if not (total := sum(summary.by_type.values())):
        return
    terminal.say(
        f"\nOps took {_ms(total)} ms a step, added up over threads, in {summary.traced_steps} "
        "traced steps. Tracing slows small ops.\n",
        stream,
    )
    rows = [(name, *_cells(seconds, total)) for name, seconds in _top(summary.by_type)]
    _table(["Op type", "ms", "Share"], rows, stream)
    terminal.say("", stream)
    lines = _top({line: sum(parts) for line, parts in summary.by_line.items()})
    gradients = {line: _ms(parts[1]) for line, parts in summary.by_line.items() if parts[1]}
    with_gradients = [(line, *_cells(t, total), gradients.get(line, "")) for line, t in lines]
    _table(["Your line", "ms", "Share", "Of it, gradients"], with_gradients, stream)


def _table(headings: list[str], rows: list, stream: TextIO) -> None:
    terminal.say_table(headings, rows, right=headings[1:], stream=stream)


def _largest(times: dict[str, float]) -> list[tuple[str, float]]:
    return sorted(times.items(), key=lambda pair: -pair[1])


def _top(times: dict[str, float]) -> list[tuple[str, float]]:
    ranked = _largest(times)
    if len(ranked) <= _ROWS + 1:
        return ranked
    rest = ranked[_ROWS:]
    return [*ranked[:_ROWS], (f"{len(rest)} others", sum(seconds for _, seconds in rest))]


def _cells(seconds: float, whole: float) -> tuple[str, str]:
    return _ms(seconds), f"{seconds / whole:.0%}"


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.3f}"
