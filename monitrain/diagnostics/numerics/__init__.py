"""Saying where NaN and infinity came from."""

from monitrain.diagnostics.numerics.report import diverged_error
from monitrain.diagnostics.numerics.watch import NumericsWatch

__all__ = ["NumericsWatch", "diverged_error"]
