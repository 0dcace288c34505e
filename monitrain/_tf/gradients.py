"""TensorFlow's private registry of gradient functions."""

import contextlib
import weakref
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python.framework.ops import _gradient_registry


@contextlib.contextmanager
def owning_custom_gradients(graph: tf.Graph) -> Iterator[None]:
    """Let the `tf.custom_gradient`s made in `graph` die with it.

    The registry would keep each for ever, and with it any graph whose tensors it closes over.
    """
    registry = _gradient_registry._registry
    known = set(registry)
    try:
        yield
    finally:
        ops = (op for op in graph.get_operations() if op.type == "IdentityN")
        used = {op.node_def.attr["_gradient_op_type"].s.decode() for op in ops}
        graph._monitrain_gradients = owned = []
        for name in used - known:
            if name.startswith("CustomGradient-") and name in registry:
                owned.append(registry[name]["type"])
                registry[name]["type"] = weakref.proxy(owned[-1])
                weakref.finalize(graph, registry.pop, name)
