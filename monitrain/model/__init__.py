"""The description of a user's graph that the Trainer works from."""

from monitrain.model.layers import call_layer
from monitrain.model.model import InOrder, Model

__all__ = ["InOrder", "Model", "call_layer"]
