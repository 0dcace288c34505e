"""The versions and devices that a run would use."""

import os
import platform
from typing import Any

import numpy as np
import tensorflow as tf

import monitrain
from monitrain._tf.runtime import onednn_enabled


def runtime_info() -> dict[str, Any]:
    """Versions, devices and kernels, as JSON values. It has no path, host or user name.

    `cuda` and `cudnn` are what TensorFlow was built for, or None; `devices` is what it can use.
    """
    built = tf.sysconfig.get_build_info()
    unstated = "built in, version not stated" if tf.test.is_built_with_cuda() else None
    usable = getattr(os, "sched_getaffinity", None)
    return {
        "monitrain": monitrain.__version__,
        "platform": platform.platform(),
        "python": platform.python_version(),
        "tensorflow": tf.__version__,
        **_keras(),
        "numpy": np.__version__,
        "cuda": built.get("cuda_version", unstated),
        "cudnn": built.get("cudnn_version", unstated),
        "cpus": len(usable(0)) if usable else os.cpu_count(),
        "devices": [_device(device) for device in tf.config.list_physical_devices()],
        "onednn": onednn_enabled(),
    }


def _keras() -> dict[str, str | None]:
    """The Keras that `tf.keras` is."""
    try:
        package = __import__(tf.keras.Model.__module__.partition(".")[0])
    except ImportError as error:
        return {"keras": None, "keras_mode": f"not available: {error}"}
    if package.__name__ == "tf_keras":
        mode = "legacy (tf-keras)"
    else:
        mode = f"Keras {package.__version__[0]} on {package.backend.backend()}"
    return {"keras": package.__version__, "keras_mode": mode}


def _device(device: tf.config.PhysicalDevice) -> str:
    name = device.name.removeprefix("/physical_device:")
    model = tf.config.experimental.get_device_details(device).get("device_name")
    return f"{name} ({model})" if model else name
