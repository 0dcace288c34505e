"""Many runs, each in a process of its own. Only the trials' side imports TensorFlow."""

from monitrain.sweeps.results import Sweep, Trial
from monitrain.sweeps.sweeping import sweep

__all__ = ["Sweep", "Trial", "sweep"]
