"""Metric curves as a picture. It needs matplotlib, and leaves its backend and figures alone."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from monitrain.report.text import plain

Points = Sequence[Sequence[float]]
"""`(step, value)` pairs."""

_NAMED = 10  # As many as matplotlib has colours.
_MAX_LABEL = 75


def draw_curves(
    panels: Mapping[str, Mapping[str, Points]], labels: Sequence[str], path: str | os.PathLike[str]
) -> None:
    """Write a file, of the format that `path` ends in.

    Args:
        panels: For each panel's title, the points of each label that has a curve there.
        labels: The most important first. Ten get a colour and a legend entry; the rest are grey.
        path: Its directory must exist.
    """
    from matplotlib.figure import Figure

    columns = min(len(panels), 2 if len(panels) <= 4 else 3)
    rows = math.ceil(len(panels) / columns)
    legend_height = 0.22 * math.ceil(len(labels[:_NAMED]) / 2)
    size = (max(5.5 * columns, 8), 3.4 * rows + legend_height)
    figure = Figure(figsize=size, dpi=110, layout="constrained")
    lines: dict[str, Any] = {}
    for position, (title, curves) in enumerate(panels.items(), 1):
        lines |= _draw_panel(figure.add_subplot(rows, columns, position), title, curves, labels)
    named = [label for label in labels[:_NAMED] if label in lines]
    legend = figure.legend(
        [lines[label] for label in named],
        [plain(label)[:_MAX_LABEL] for label in named],
        loc="outside lower center",
        ncols=2,
        frameon=False,
        fontsize=9,
    )
    for entry in legend.get_texts():
        entry.set_parse_math(False)  # Or text between dollar signs would be a formula.
    with warnings.catch_warnings(action="ignore"):  # Such as for a letter that the font lacks.
        figure.savefig(path)


def _draw_panel(
    axes: Any, title: str, curves: Mapping[str, Points], labels: Sequence[str]
) -> dict[str, Any]:
    lines = {}
    for rank, label in enumerate(labels):
        if points := curves.get(label):
            (lines[label],) = axes.plot(
                *zip(*points, strict=True),
                color=f"C{rank}" if rank < _NAMED else "0.85",
                linewidth=1.8 if rank == 0 else 1.2,
                marker="." if len(points) <= 20 else "",
                zorder=2 + len(labels) - rank,
            )
    values = [value for points in curves.values() for _, value in points if math.isfinite(value)]
    if values and 0 < 100 * min(values) < max(values):
        axes.set_yscale("log")
    axes.set_title(plain(title), parse_math=False)
    axes.set_xlabel("step")
    axes.locator_params("x", integer=True)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return lines
