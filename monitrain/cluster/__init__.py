"""Many machines or devices on TensorFlow's own runtime. Importing this loads no TensorFlow."""

from monitrain.cluster.layout import Layout, Task, read_layout

__all__ = ["Layout", "Task", "read_layout"]
