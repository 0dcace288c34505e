"""The shadows that an `ExponentialMovingAverage` keeps of a graph's variables."""

from collections.abc import Sequence

import tensorflow as tf

from monitrain.errors import UsageError
from monitrain.graph.copying import copy_ops
from monitrain.graph.frames import affected_by
from monitrain.graph.state import all_variables, variable_ops, variable_parts
from monitrain.graph.walks import Fetch, upstream

_KEYS = tf.compat.v1.GraphKeys


def shadows(graph: tf.Graph) -> dict[tf.Operation, tf.Operation]:
    """Map each shadow variable's op to the op of the variable that it averages.

    Scopes change a shadow's name, so it is known by its initial value, which is the variable's.
    """
    listed = graph.get_collection(_KEYS.MOVING_AVERAGE_VARIABLES)
    averaged = {variable_ops(v)[0]: v for v in listed if isinstance(v, tf.Variable)}
    found: dict[tf.Operation, tf.Operation] = {}
    for shadow in all_variables(graph) if averaged else ():
        first = variable_parts(shadow)[0]
        if shadow.trainable or first.op in averaged:
            continue
        sources = upstream(getattr(first.initializer, "inputs", ())[1:])
        if named := [op for op in sources if op in averaged and f"{op.name}/" in first.op.name]:
            found.update(zip(variable_ops(shadow), variable_ops(averaged[named[0]]), strict=False))
    return found


def has_unused_averages(fetches: Sequence[Fetch]) -> bool:
    """Whether `fetches` read weights that have averages, and read none of the averages."""
    if not fetches or not (pairs := shadows(fetches[0].graph)):
        return False
    ops = upstream(fetches).keys()
    return ops.isdisjoint(pairs) and not ops.isdisjoint(pairs.values())


def averages_of(graph: tf.Graph) -> dict[tf.Operation, tf.Operation]:
    """Map each averaged variable's op to that of its one shadow, or say why there is none."""
    found: dict[tf.Operation, tf.Operation] = {}
    for shadow, variable in shadows(graph).items():
        if found.setdefault(variable, shadow) is not shadow:
            raise UsageError(
                f"{variable.name} has two moving averages, {found[variable].name} and "
                f"{shadow.name}, so averaged weights could mean either. Build the metrics and "
                "outputs on the one you want, with a custom_getter, and do not ask for averages."
            )
    if not found:
        raise UsageError(
            "Averaged weights were asked for, but the graph keeps none. Apply a "
            "tf.train.ExponentialMovingAverage to the variables, and run its op in train_op."
        )
    return found


def with_averages(fetches: Sequence[Fetch], feeds: Sequence[tf.Tensor]) -> list[Fetch]:
    """Copies of `fetches` that read each shadow in place of its variable."""
    needed = upstream(fetches, feeds)
    averages = averages_of(fetches[0].graph)
    swapped = {op.outputs[0]: shadow.outputs[0] for op, shadow in averages.items() if op in needed}
    with tf.name_scope("averaged"):
        given = {tensor: tensor for tensor in feeds} | swapped
        copies = copy_ops(affected_by(swapped, needed, feeds), given)
    return [copies[fetch] for fetch in fetches]
