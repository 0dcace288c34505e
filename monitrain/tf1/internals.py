"""Puts TensorFlow itself back as 1.15 had it: v1 behaviour, and private names that have moved.

These changes are to the real modules, because tf-slim and Estimator need them too.
"""

import importlib
import logging
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from absl import flags
from tensorflow.python.compat import v2_compat
from tensorflow.python.framework import tensor_shape
from tensorflow.python.training import monitored_session, supervisor, training
from tensorflow.python.util import deprecation, module_wrapper

VERSION = "1.15.5"

try:
    training_ops = importlib.import_module("tensorflow.python.ops.gen_training_ops")
except ModuleNotFoundError:  # TensorFlow 2.15 has it in the old place.
    training_ops = importlib.import_module("tensorflow.python.training.gen_training_ops")

# For each module under tensorflow.python: where its former members are now.
_MOVED = {
    "framework.graph_util": {"framework.convert_to_constants": "convert_variables_to_constants"},
    "framework.ops": {
        "framework.indexed_slices": "IndexedSlices IndexedSlicesValue "
        "convert_to_tensor_or_indexed_slices convert_n_to_tensor_or_indexed_slices "
        "internal_convert_to_tensor_or_indexed_slices "
        "internal_convert_n_to_tensor_or_indexed_slices",
        "framework.stack": "default_session",
        "framework.tensor": "Tensor enable_tensor_equality disable_tensor_equality",
        "framework.tensor_conversion": "convert_to_tensor_v2",
        "framework.tensor_conversion_registry": "register_tensor_conversion_function",
    },
    "framework.tensor_util": {"ops.shape_util": "shape_tensor maybe_set_static_shape"},
    "ops.array_ops": {"ops.array_ops_stack": "stack unstack"},
    "ops.control_flow_ops": {
        "ops.cond": "cond",
        "ops.control_flow_assert": "Assert",
        "ops.control_flow_case": "case",
        "ops.control_flow_switch_case": "switch_case",
        "ops.while_loop": "while_loop",
    },
    "ops.nn": {
        "ops.rnn": "bidirectional_dynamic_rnn dynamic_rnn raw_rnn static_rnn "
        "static_state_saving_rnn"
    },
    "ops.random_ops": {"ops.random_crop_ops": "random_crop"},
    "ops.resource_variable_ops": {"ops.ref_variable": "_from_proto_fn _to_proto_fn"},
    "ops.standard_ops": {"ops.array_ops_stack": "stack unstack"},
    "ops.variable_scope": {"ops.variable_v1": "variable=VariableV1"},
    "ops.variables": {
        "ops.ref_variable": "RefVariable",
        "ops.variable_v1": "VariableV1 is_variable_initialized",
    },
    "pywrap_tensorflow": {
        "client._pywrap_events_writer": "EventsWriter",
        "training.py_checkpoint_reader": "CheckpointReader NewCheckpointReader",
    },
    "util.nest": {"util.nest": "is_sequence=is_nested"},
}

# Libraries have since taken these flag names, which were the program's to define.
_YIELDED_FLAGS = (
    "log_dir delta_threshold hbm_oom_exit runtime_oom_exit tt_check_filter tt_single_core_summaries"
)


def restore() -> None:
    _hide_deprecations()
    v2_compat.disable_v2_behavior()
    _restore_moved_names()
    _restore_shapes()
    for name in {*_YIELDED_FLAGS.split()} & {*flags.FLAGS}:
        flags.FLAGS[name].allow_override = True
    # Supervisor, tf-slim and Estimator find their sessions through these.
    supervisor.session_manager_mod = SimpleNamespace(SessionManager=_ours("SessionManager"))
    for module in (monitored_session, training):
        module.MonitoredTrainingSession = _ours("MonitoredTrainingSession")


def _ours(name: str) -> Callable[..., Any]:
    """Makes one of the classes in `sessions`, which loads only once a program needs it."""
    return lambda *args, **kwargs: getattr(importlib.import_module("monitrain.tf1.sessions"), name)(
        *args, **kwargs
    )


def _restore_moved_names() -> None:
    for name, homes in _MOVED.items():
        module = importlib.import_module(f"tensorflow.python.{name}")
        for home, members in homes.items():
            source = importlib.import_module(f"tensorflow.python.{home}")
            for old, _, new in (member.partition("=") for member in members.split()):
                vars(module).setdefault(old, getattr(source, new or old))


def _restore_shapes() -> None:
    tensor_shape.scalar = lambda: tensor_shape.TensorShape([])
    tensor_shape.vector = lambda length: tensor_shape.TensorShape([length])
    tensor_shape.matrix = lambda rows, cols: tensor_shape.TensorShape([rows, cols])
    strict = tensor_shape.Dimension.__init__

    def lenient(self: Any, value: Any) -> None:
        """A whole float was a valid size, and `width / 2` is one."""
        strict(self, int(value) if isinstance(value, float) and value.is_integer() else value)

    tensor_shape.Dimension.__init__ = lenient


def _hide_deprecations() -> None:
    deprecation._PRINT_DEPRECATION_WARNINGS = False
    module_wrapper._PER_MODULE_WARNING_LIMIT = 0
    logging.getLogger("tensorflow").addFilter(
        lambda record: record.levelno != logging.WARNING or " is deprecated" not in str(record.msg)
    )
    notices = "is deprecated|will be removed in a future version|is considered legacy"
    for kind in (UserWarning, DeprecationWarning):
        warnings.filterwarnings("ignore", f"(?s).*`.*({notices})", kind)
    warnings.filterwarnings("ignore", "To make it possible to preserve tf.data options")
    warnings.filterwarnings("ignore", "Conversion of an array with ndim > 0", DeprecationWarning)
