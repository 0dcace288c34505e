"""The monitored session: stock's arguments, with checked feeds, fast steps and safe stops."""

from monitrain.session.training import MonitoredTrainingSession

__all__ = ["MonitoredTrainingSession"]
