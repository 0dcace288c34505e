"""What a failed run means: whether variables changed, and whether the training input ended."""

import collections
from collections.abc import Collection

import tensorflow as tf

from monitrain import graphs
from monitrain.errors import FeedError


def may_have_torn(error: BaseException, ops: Collection[tf.Operation]) -> bool:
    """Whether some of the run's updates could have been applied, and others not."""
    failed = getattr(error, "op", None)
    updates = set(filter(graphs.changes_state, ops))
    if failed is None or failed not in ops:
        return bool(updates) and not isinstance(error, FeedError)
    waiting = collections.defaultdict(list)
    for op in ops:
        for needed in (*(tensor.op for tensor in op.inputs), *op.control_inputs):
            waiting[needed].append(op)
    never_ran = graphs.walk(waiting[failed], waiting.__getitem__)
    # Running totals of metrics and the like are not the model.
    local = {variable.op for variable in failed.graph.get_collection("local_variables")}
    return any(op.inputs[0].op not in local for op in updates - never_ran.keys())
