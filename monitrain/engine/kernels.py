"""Choosing TensorFlow's CPU kernels, which has to happen before it loads."""

import logging
import os
import platform
import sys

_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"


def use_fast_kernels() -> None:
    """Have TensorFlow use oneDNN's CPU kernels. Call this before importing TensorFlow.

    They make convolutions about twice as fast, and TensorFlow leaves them off on many x86
    processors that support them. Results change by rounding only. If `TF_ENABLE_ONEDNN_OPTS` is
    set already, it stays as it is.
    """
    if _ONEDNN in os.environ or platform.machine().lower() not in ("x86_64", "amd64"):
        return
    if "tensorflow" in sys.modules:
        logging.getLogger("monitrain").warning(
            "use_fast_kernels() has no effect, because TensorFlow is loaded already. Call it "
            "before `import tensorflow`, or set %s=1 in the environment.",
            _ONEDNN,
        )
    else:
        os.environ[_ONEDNN] = "1"
