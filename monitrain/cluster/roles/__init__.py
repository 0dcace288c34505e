"""What a process does in a job. A cluster's roles are loaded only if `TF_CONFIG` names one."""

from monitrain.cluster.roles.role import Action, Role

__all__ = ["Action", "Role"]
