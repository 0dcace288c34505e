"""Updates of an embedding's rows, in shapes that do not depend on the data.

An optimiser adds up the gradients of each distinct row, and how many there are varies. Here the
list of rows keeps its length: a row's later mentions become -1, which a scatter skips.
"""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import tensorflow as tf

from monitrain.compiler.backends.xla import ops
from monitrain.compiler.backends.xla.nodes import Finding, Node, Value

_Users = Mapping[Value, Sequence[Node | None]]  # None stands for a fetch.


def pad_distinct_rows(nodes: Sequence[Node], fetched: Iterable[Value]) -> Iterator[Finding]:
    """Give each `Unique` its table as a second input. Yields the uses that padding would spoil."""
    users: dict[Value, list[Node | None]] = collections.defaultdict(list)
    for value in fetched:
        users[value].append(None)
    for node in nodes:
        for value in node.inputs:
            users[value].append(node)
    for node in nodes:
        if node.kind == "Unique":
            node.outputs[0].is_padded = True
            if table := _table_updated(node, users):
                node.inputs.append(table)
            else:
                yield node.op, "is a Unique op, whose size depends on the data. Do without it."
        elif node.kind in ROW_UPDATES and not rows_of(node).is_padded:
            yield node.op, "may update a row twice. Apply it through an optimiser's `minimize`."


def rows_of(update: Node) -> Value:
    """Which rows a scatter or an optimiser's sparse update changes."""
    return next(value for value in update.inputs[1:] if value.tensor.dtype.is_integer)


def distinct(rows: tf.Tensor, table: tf.Tensor, index_type: tf.DType) -> list[tf.Tensor]:
    """As `tf.unique`, but each distinct row stays at the place of its first mention."""
    places = tf.range(tf.size(rows), dtype=index_type)
    size = tf.raw_ops.VariableShape(input=table)[0]
    first = tf.gather(tf.math.unsorted_segment_min(places, rows, size), rows)
    return [tf.where(tf.equal(first, places), rows, -1), first]


def update_rows(node: Node, inputs: list[tf.Tensor]) -> None:
    """Apply an optimiser's sparse update."""
    count = sum(value.is_variable for value in node.inputs)
    rows = inputs[node.inputs.index(rows_of(node))]
    handles, numbers = inputs[:count], [t for t in inputs[count:] if t is not rows]
    gather = tf.raw_ops.ResourceGather
    old = [gather(resource=h, indices=rows, dtype=numbers[0].dtype) for h in handles]
    for handle, new in zip(handles, ROW_UPDATES[node.kind](node.op, *old, *numbers), strict=True):
        tf.raw_ops.ResourceScatterUpdate(resource=handle, indices=rows, updates=new)


def _table_updated(unique: Node, users: _Users) -> Value | None:
    """The variable whose rows `unique` lists, if its results go only into updating those."""
    rows, places = unique.outputs

    def of_kind(value: Value, *kinds: str) -> list[Node]:
        return [user for user in users[value] if user and user.kind in kinds]

    updates = [user for user in of_kind(rows, *ops.SPARSE_WRITES) if rows_of(user) is rows]
    adders = [user for user in of_kind(places, "UnsortedSegmentSum") if user.inputs[1] is places]
    shapes = of_kind(rows, "Shape")
    counts = [user for shape in shapes for user in of_kind(shape.outputs[0], "StridedSlice")]
    per_row, products = [adder.outputs[0] for adder in adders], []
    for value in per_row:
        products += of_kind(value, "Mul")
        per_row += {user.outputs[0] for user in of_kind(value, "Mul")} - set(per_row)
    known = {*updates, *adders, *shapes, *counts, *products}
    padded = [rows, places, *per_row, *(node.outputs[0] for node in shapes + counts)]
    factors = [value for node in products for value in node.inputs]
    factors += [node.inputs[-1] for node in updates if node.kind not in ROW_UPDATES]
    fits = all(known.issuperset(users[value]) for value in padded) and all(
        value in per_row or value.tensor.shape.rank == 0 for value in factors
    )
    return updates[0].inputs[0] if updates and fits else None


# Each is given the op, the rows of its variables and its other inputs, and returns the new rows.
def _adagrad(op: tf.Operation, *inputs: tf.Tensor) -> Sequence[tf.Tensor]:
    w, squares, rate, *epsilon, g = inputs
    squares += g * g if op.get_attr("update_slots") else 0
    return w - rate * g / sum(epsilon, tf.sqrt(squares)), squares


def _momentum(op: tf.Operation, *inputs: tf.Tensor) -> Sequence[tf.Tensor]:
    w, velocity, rate, g, momentum = inputs
    velocity = velocity * momentum + g
    direction = g + velocity * momentum if op.get_attr("use_nesterov") else velocity
    return w - rate * direction, velocity


def _rmsprop(op: tf.Operation, *inputs: tf.Tensor) -> Sequence[tf.Tensor]:
    w, squares, velocity, rate, decay, momentum, epsilon, g = inputs
    squares = squares * decay + g * g * (1 - decay)
    velocity = velocity * momentum + tf.math.rsqrt(squares + epsilon) * rate * g
    return w - velocity, squares, velocity


ROW_UPDATES: dict[str, Callable[..., Sequence[tf.Tensor]]] = {
    "ResourceSparseApplyAdagrad": _adagrad,
    "ResourceSparseApplyAdagradV2": _adagrad,
    "ResourceSparseApplyMomentum": _momentum,
    "ResourceSparseApplyRMSProp": _rmsprop,
}
