"""`Config` as absl flags. Nothing here loads TensorFlow."""

from monitrain.flags.config import ConfigFlags, define

__all__ = ["ConfigFlags", "define"]
