"""Names and numbers as text that a terminal shows as it is."""

import math
from collections.abc import Mapping
from typing import Any
from unicodedata import category


def plain(text: object) -> str:
    """`text` on one line, with control characters spelt out."""
    return "".join(
        c if c.isprintable() or category(c) == "Zs" else repr(c)[1:-1] for c in str(text)
    )


def number(value: Any) -> str:
    """A metric for reading: four significant digits, or all of a whole number's."""
    if getattr(value, "ndim", 0):
        return " ".join(str(value.tolist()).split())
    whole = math.isfinite(value) and 1e4 <= abs(value) < 1e15
    return f"{value:,.0f}" if whole else f"{value:.4g}"


def listed(metrics: Mapping[str, Any]) -> str:
    """As in "loss 0.25  accuracy 0.9"."""
    return "  ".join(f"{plain(name)} {number(value)}" for name, value in metrics.items())
