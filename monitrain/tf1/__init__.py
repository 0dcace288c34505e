"""Runs TensorFlow 1 programs unedited. Importing this loads no TensorFlow."""

from monitrain.tf1.enabling import enable

__all__ = ["enable"]
