"""The models and data that the command line offers. Importing them loads no TensorFlow."""

from monitrain.builtin.datasets import DIGITS_EPOCHS, load_data
from monitrain.builtin.models import MODELS, cnn, mlp

__all__ = ["DIGITS_EPOCHS", "MODELS", "cnn", "load_data", "mlp"]
