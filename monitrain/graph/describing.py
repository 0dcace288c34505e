"""How messages name ops and tensors."""

import os
import sysconfig
from typing import Any

import tensorflow as tf

_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("purelib", "stdlib")),
    os.path.dirname(tf.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<frozen",
)


def source_line(op: tf.Operation) -> str | None:
    """Where the user's own code made `op`, as `model.py:14`."""
    for frame in reversed(op.traceback or ()):
        if not frame.filename.startswith(_LIBRARIES):
            return f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return None


def name_and_line(op: tf.Operation) -> str:
    """An op as `dense/MatMul (model.py:14)`, or by its name alone if no line is known."""
    line = source_line(op)
    return f"{op.name} ({line})" if line else op.name


def describe(dtype: tf.DType, shape: Any) -> str:
    """A dtype and shape as `float32[?, 784]`."""
    shape = tf.TensorShape(shape)
    sizes = ["..."] if shape.rank is None else ["?" if n is None else n for n in shape.as_list()]
    return f"{dtype.base_dtype.name}[{', '.join(map(str, sizes))}]"
