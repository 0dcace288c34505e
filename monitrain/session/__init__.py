"""Sessions with stock's arguments, and with checked feeds, fast steps and safe stops."""

from monitrain.session.plain import InteractiveSession, Session
from monitrain.session.training import MonitoredSession, MonitoredTrainingSession

__all__ = ["InteractiveSession", "MonitoredSession", "MonitoredTrainingSession", "Session"]
