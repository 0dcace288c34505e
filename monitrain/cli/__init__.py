"""The command line. Importing it loads no TensorFlow."""

from monitrain.cli.app import main

__all__ = ["main"]
