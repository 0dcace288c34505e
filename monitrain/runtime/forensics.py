"""What a failed run means: which op failed, and whether variables changed."""

import re
from collections.abc import Collection

import tensorflow as tf

from monitrain.errors import FeedError
from monitrain.graph import (
    changes_state,
    downstream,
    inner_nodes,
    state_written,
    successors,
    variable_ops,
)

_NODE_NAMES = re.compile(r"\[\[(?:\{\{node )?([^]}]+)")


def failed_op(error: BaseException, ops: Collection[tf.Operation]) -> tf.Operation | None:
    """Which of `ops` raised `error`. An op inside a branch or a function counts as its caller."""
    if not isinstance(error, tf.errors.OpError):
        return None
    if error.op is not None and error.op in ops:
        return error.op
    for name in _NODE_NAMES.findall(error.message):
        # Inlining a function prefixes its nodes' names; running it as a function does not.
        found = [op for op in ops if f"{name}/".startswith(f"{op.name}/")] or [
            op for op in ops if any(node.name == name for node in inner_nodes(op))
        ]
        if len(found) == 1:
            return found[0]
    return None


def may_have_updated_partly(error: BaseException, ops: Collection[tf.Operation]) -> bool:
    """Whether some of the run's updates could have been applied, and others not."""
    failed = failed_op(error, ops)
    updates = set(filter(changes_state, ops))
    if failed is None:
        return bool(updates) and not isinstance(error, FeedError)
    never_ran = downstream(successors(failed), ops)
    # Running totals of metrics and the like are not the model, and neither is a random generator.
    local = failed.graph.get_collection(tf.compat.v1.GraphKeys.LOCAL_VARIABLES)
    local_ops = {op for variable in local for op in variable_ops(variable)}
    applied = (op for op in updates - never_ran.keys() if not op.type.startswith("Rng"))
    return not state_written(applied) <= local_ops
