"""`--plot`: metric curves as a picture."""

import collections
import os
import sys
from collections.abc import Mapping

from absl import flags

from monitrain.cli import loading, terminal
from monitrain.cli.invocation import Invocation
from monitrain.errors import UsageError, import_extra
from monitrain.report.plots import Points, draw_curves

_DEFAULT = "curves.png"
_FORMATS = (".png", ".svg", ".pdf")
_MAX_PANELS = 24


def define(invocation: Invocation) -> None:
    text = f"Draw the metric curves in a .png, .svg or .pdf file; --plot alone means {_DEFAULT}."
    flags.DEFINE_string("plot", None, text, invocation.flags)
    vars(invocation.flags["plot"])["when_bare"] = _DEFAULT


def chosen_file(invocation: Invocation) -> str | None:
    """Where to draw, checked before any work is done."""
    if not (path := invocation.flags.plot):
        return None
    if os.path.splitext(path)[1].lower() not in _FORMATS:
        raise UsageError(f"--plot={path!r} is not valid: it must end in {', '.join(_FORMATS)}.")
    import_extra("matplotlib", extra="plot", feature="--plot")
    return loading.expanded(path)


def draw(histories: Mapping[str, Mapping[str, Points]], path: str) -> None:
    """Draw a panel for each metric, with a curve for each run.

    A single run has its parts, such as "train" and "eval", together in one panel.
    """
    panels: dict[str, dict[str, Points]] = collections.defaultdict(dict)
    for run, history in histories.items():
        for name, points in history.items():
            part, _, metric = name.partition("/") if "/" in name else ("value", "", name)
            title, label = (metric, part) if len(histories) == 1 else (name, run)
            if points:
                panels[title][label] = points
    if not panels:
        raise UsageError("There is nothing to plot: no metric history was saved.")
    if len(panels) > _MAX_PANELS:
        terminal.say(f"Drawing the first {_MAX_PANELS} of {len(panels)} metrics.", sys.stderr)
    labels = dict.fromkeys(label for curves in panels.values() for label in curves)
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        draw_curves(dict(list(panels.items())[:_MAX_PANELS]), list(labels), path)
    except OSError as error:
        raise UsageError(f"Could not write {path}: {error.strerror}.") from None
    terminal.say(f"Drew the curves in {path}", sys.stderr)
