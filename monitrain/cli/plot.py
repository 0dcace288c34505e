"""`--plot`: metric curves as a picture."""

import collections
import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from monitrain.cli import loading, terminal
from monitrain.cli.call import Call
from monitrain.errors import UsageError, import_extra

_DEFAULT = "curves.png"
_FORMATS = (".png", ".svg", ".pdf")
_MAX_PANELS = 24


def define(call: Call) -> None:
    text = f"Draw the metric curves in a .png, .svg or .pdf file; --plot alone means {_DEFAULT}."
    flags.DEFINE_string("plot", None, text, call.flags)
    call.bare["plot"] = _DEFAULT


def chosen_file(call: Call) -> str | None:
    """Where to draw, checked before any work is done."""
    if not (path := call.flags.plot):
        return None
    if os.path.splitext(path)[1].lower() not in _FORMATS:
        raise UsageError(f"--plot={path!r} is not valid: it must end in {', '.join(_FORMATS)}.")
    import_extra("matplotlib", extra="plot", feature="--plot")
    return loading.expanded(path)


def draw(histories: Mapping[str, Mapping[str, Sequence[Any]]], path: str) -> None:
    """Draw a panel for each metric, with a curve for each run (by label) and each of its parts."""
    from matplotlib.figure import Figure

    panels = collections.defaultdict(list)
    for run, history in histories.items():
        for name, points in history.items():
            part, _, metric = name.partition("/") if "/" in name else ("", "", name)
            if points:
                panels[metric].append((f"{run} {part}".strip() or metric, points))
    if not panels:
        raise UsageError("There is nothing to plot: no metric history was saved.")
    if len(panels) > _MAX_PANELS:
        terminal.say(f"Drawing the first {_MAX_PANELS} of {len(panels)} metrics.", sys.stderr)
    shown = list(panels.items())[:_MAX_PANELS]
    columns = min(len(shown), 3)
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(5 * columns, 3.6 * rows), dpi=120, layout="constrained")
    colours: dict[str, str] = {}
    for place, (metric, curves) in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, place, title=_literal(metric), xlabel="step")
        axes.grid(alpha=0.3)
        axes.locator_params("x", integer=True)
        for label, points in curves:
            colour = colours.setdefault(label, f"C{len(colours)}")
            axes.plot(*zip(*points, strict=True), marker="." * (len(points) <= 50), color=colour)
        axes.legend(axes.lines, [_literal(label) for label, _ in curves], fontsize="small")
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        figure.savefig(path)
    except OSError as error:
        raise UsageError(f"Could not write {path}: {error.strerror}.") from None
    terminal.say(f"Drew the curves in {path}", sys.stderr)


def _literal(text: str) -> str:
    """matplotlib reads text between dollar signs as a formula."""
    return terminal.plain(text).replace("$", r"\$")
