"""Frees the graphs and sessions of earlier runs.

They are reference cycles whose memory lies outside Python, so the collector seldom gets to them.
"""

import gc
import time

_PATIENCE = 20  # A full collection takes about 0.2 s. This keeps it to a twentieth of the time.
_FIRST_WAIT_SECS = 2
_due: float | None = None


def collect_if_due() -> None:
    global _due
    began = time.monotonic()
    if _due is None:  # The first run has nothing to free.
        _due = began + _FIRST_WAIT_SECS
    elif began >= _due and gc.isenabled():
        gc.collect()
        _due = began + _PATIENCE * (time.monotonic() - began)
