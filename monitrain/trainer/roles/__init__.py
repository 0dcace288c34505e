"""The roles in a cluster. Nothing here is loaded unless `TF_CONFIG` names one."""

from monitrain.trainer.roles.casting import play

__all__ = ["play"]
