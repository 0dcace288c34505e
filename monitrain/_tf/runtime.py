"""What TensorFlow decided as it loaded."""

from tensorflow.python.util import _pywrap_util_port


def onednn_enabled() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())
