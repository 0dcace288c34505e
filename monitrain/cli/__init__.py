"""The command line. Importing it loads no TensorFlow."""

from monitrain.cli.app import main, run

__all__ = ["main", "run"]
