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
    """Wraps the import of `tensorflow_estimator`, to add what TensorFlow removed after 2.15."""
    if not hasattr(tf_export, "ESTIMATOR_API_NAME"):
        tf_export.ESTIMATOR_API_NAME = "estimator"
        for table, suffix in ((tf_export.API_ATTRS, ""), (tf_export.API_ATTRS_V1, "_v1")):
            table["estimator"] = tf_export._Attributes(
                f"_estimator_api_names{suffix}", f"_estimator_api_constants{suffix}"
            )
    _add_module(
        "distribute.estimator_training",
        init_run_config=_init_run_config,
        should_run_distribute_coordinator=lambda config: False,
    )
    _add_module("tpu.session_support")
    _add_module("tpu.tpu_embedding_gradient")
    classes = (f"{name}Parameters" for name in _TPU_OPTIMIZERS.split())
    _add_module(
        "tpu.tpu_embedding", **{name: type(name, (), {"__init__": _refuse_tpu}) for name in classes}
    )
    yield


def _add_module(name: str, **members: Any) -> None:
    name = f"tensorflow.python.{name}"
    if name not in sys.modules and not importlib.util.find_spec(name):
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(members)
        parent, _, child = name.rpartition(".")
        setattr(sys.modules[parent], child, module)


def _init_run_config(config: Any, tf_config: dict[str, Any]) -> None:
    """Finishes a `RunConfig` that has a distribution strategy, which must be on one machine."""
    cluster = tf_config.get("cluster")
    if config._experimental_distribute or (
        cluster and "master" not in cluster and config._train_distribute
    ):
        raise UsageError(
            "This TensorFlow cannot run an Estimator with a distribution strategy on a cluster, "
            "or with experimental_distribute. Leave the strategy out, or use TensorFlow 2.15."
        )
    config._distribute_coordinator_mode = None
    config._init_distributed_setting_from_environment_var(tf_config)
    config._maybe_overwrite_session_config_for_distributed_training()


def _refuse_tpu(*args: Any, **kwargs: Any) -> NoReturn:
    raise UsageError("TensorFlow has removed TPU embeddings for Estimator. Use TensorFlow 2.15.")
