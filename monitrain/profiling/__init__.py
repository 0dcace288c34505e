"""Where a step's time goes. It wraps methods only while it runs, so it costs nothing otherwise."""

from monitrain.profiling.profiler import Profiler
from monitrain.profiling.summary import Summary

__all__ = ["Profiler", "Summary"]
