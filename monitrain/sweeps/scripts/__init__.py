"""Sweeps over an unedited script. Nothing here imports TensorFlow."""
