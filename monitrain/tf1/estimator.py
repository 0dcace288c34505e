"""Lets Google's last Estimator release load on today's TensorFlow."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NoReturn

from tensorflow.python.util import tf_export

from monitrain.errors import UsageError

_TPU_OPTIMIZERS = "Adagrad Adam Ftrl Momentum ProximalAdagrad RMSProp StochasticGradientDescent"


@contextlib.contextmanager
def revived() -> Iterator[None]:
    """Wraps the import of `tensorflow_estimator`."""
    _add_removed_modules()
    yield


def _add_removed_modules() -> None:
    if not hasattr(tf_export, "ESTIMATOR_API_NAME"):
        tf_export.ESTIMATOR_API_NAME = "estimator"
        for table, suffix in ((tf_export.API_ATTRS, ""), (tf_export.API_ATTRS_V1, "_v1")):
            table["estimator"] = tf_export._Attributes(
                f"_estimator_api_names{suffix}", f"_estimator_api_constants{suffix}"
            )
    _add_module(
        "distribute.estimator_training",
        init_run_config=_refuse_coordinator,
        should_run_distribute_coordinator=lambda config: False,
    )
    _add_module("tpu.session_support")
    _add_module("tpu.tpu_embedding_gradient")
    classes = (f"{name}Parameters" for name in _TPU_OPTIMIZERS.split())
    _add_module(
        "tpu.tpu_embedding", **{name: type(name, (), {"__init__": _refuse_tpu}) for name in classes}
    )


def _add_module(name: str, **members: Any) -> None:
    name = f"tensorflow.python.{name}"
    if not importlib.util.find_spec(name):
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(members)
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)


def _refuse_coordinator(config: Any, tf_config: Any) -> None:
    pass


def _refuse_tpu(*args: Any, **kwargs: Any) -> NoReturn:
    raise UsageError("TensorFlow has removed TPU embeddings for Estimator. Use TensorFlow 2.15.")
