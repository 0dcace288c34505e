"""Names the line of a Keras model that needs eager mode, in place of TensorFlow's error."""

import contextlib
import linecache
import os
import re
import traceback
from collections.abc import Iterator

from monitrain.errors import UsageError

_LIBRARIES = ("keras", "tensorflow", "monitrain", "numpy", "contextlib", "optree")
_FIXES = {
    "capture an EagerTensor|must be from the same graph|resource: Attempting": (
        "uses a tensor, variable or layer that was made outside the model's graph. Make it in the "
        "function that makes the model, or use a NumPy array for a constant"
    ),
    r"no attribute 'numpy'|numpy\(\) is only available|Cannot convert a symbolic|"
    r"symbolic `?tf.Tensor`? (as a Python `bool` )?is not allowed|only supported in eager": (
        "needs a tensor's value, and a graph has none while it is built. Compute values such as "
        "weights or a vocabulary outside the function that makes the model, and pass them in as "
        "NumPy arrays; branch and loop with keras.ops.cond and keras.ops.while_loop"
    ),
}


@contextlib.contextmanager
def eager_errors_explained() -> Iterator[None]:
    """Turn the errors of Keras code that cannot run in a graph into a `UsageError`."""
    try:
        yield
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        fix = next((fix for sign, fix in _FIXES.items() if re.search(sign, str(error))), None)
        if fix is None or isinstance(error, UsageError):
            raise
        raise UsageError(f"{_culprit(error)} {fix}.") from error


def _culprit(error: BaseException) -> str:
    """The innermost line of the user's own code."""
    culprit = "The Keras model"
    for frame, number in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            name, path = frame.f_code.co_qualname, frame.f_code.co_filename
            text = linecache.getline(path, number).strip()
            culprit = f"{name} ({os.path.basename(path)}:{number}{text and ': '}{text})"
    return culprit
