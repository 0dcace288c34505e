"""Puts TensorFlow itself back as 1.15 had it: v1 behaviour, and private names that have moved.

These changes are to the real modules, because tf-slim and Estimator need them too.
"""

import importlib
import logging
import warnings

from tensorflow.python.compat import v2_compat
from tensorflow.python.util import deprecation, module_wrapper

VERSION = "1.15.5"

# For each module under tensorflow.python: where its former members are now.
_MOVED = {
    "framework.ops": {
        "framework.tensor": "Tensor",
        "framework.indexed_slices": "IndexedSlices IndexedSlicesValue",
    },
    "ops.array_ops": {"ops.array_ops_stack": "stack unstack"},
    "ops.control_flow_ops": {
        "ops.cond": "cond",
        "ops.control_flow_assert": "Assert",
        "ops.control_flow_case": "case",
        "ops.control_flow_switch_case": "switch_case",
        "ops.while_loop": "while_loop",
    },
    "ops.variable_scope": {"ops.variable_v1": "variable=VariableV1"},
}


def restore() -> None:
    _hide_deprecations()
    v2_compat.disable_v2_behavior()
    for name, homes in _MOVED.items():
        module = importlib.import_module(f"tensorflow.python.{name}")
        for home, members in homes.items():
            source = importlib.import_module(f"tensorflow.python.{home}")
            for old, _, new in (member.partition("=") for member in members.split()):
                vars(module).setdefault(old, getattr(source, new or old))


def _hide_deprecations() -> None:
    deprecation._PRINT_DEPRECATION_WARNINGS = False
    module_wrapper._PER_MODULE_WARNING_LIMIT = 0
    logging.getLogger("tensorflow").addFilter(lambda record: " deprecated" not in str(record.msg))
    warnings.filterwarnings(
        "ignore", r"(?s).*`.*(is deprecated|will be removed in a future version)", UserWarning
    )
