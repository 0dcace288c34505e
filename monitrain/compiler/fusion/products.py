"""Makes one large product of the small ones that a recurrent cell does at each time step.

Only the product with the previous state has to wait for its step. That with the input, its
gradient and the weights' gradient can each be done for all steps at once.
"""

import collections
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeVar

import tensorflow as tf

from monitrain.compiler.draft import Draft
from monitrain.graph import downstream

LEAST_STEPS = 4
MOST_ROWS = 256  # A product with more rows than this is efficient as it is.
LEAST_WEIGHTS = 4096
# Steps are joined in spans of about this many rows. Then a span's products, and the next layer,
# can use the other cores while the steps of the next span run one by one.
_SPAN_ROWS = 256
_SUMS = ("AddN", "AddV2", "Add")

Step = TypeVar("Step")


def join_products(draft: Draft, find_ops: Callable[[], Collection[tf.Operation]]) -> None:
    """Rewrite the products among `find_ops()`, which gives the ops to work on as they now stand."""
    stacks = _Stacks()
    for total, terms in _sums(find_ops()).items():
        _join_terms(draft, total, terms, stacks)
    groups = collections.defaultdict(list)
    for op in _in_step_order(op for op in find_ops() if _is_small_product(op, transpose_a=False)):
        groups[op.inputs[1], op.get_attr("transpose_b"), _dims(op.inputs[0])[0]].append(op)
    for (_, is_gradient, _), group in groups.items():
        if len(group) >= LEAST_STEPS:
            with tf.name_scope(f"{group[0].name}/joined"):
                if is_gradient:
                    draft.replace_tensors(_join_input_gradients(group, find_ops(), stacks))
                else:
                    draft.replace_tensors(_join_inputs(group, stacks))


class _Stacks:
    """Puts matrices one below the other, each list of them once."""

    def __init__(self) -> None:
        self._made: dict[tuple[tf.Tensor, ...], tf.Tensor] = {}

    def of(self, matrices: Iterable[tf.Tensor]) -> tf.Tensor:
        key = tuple(matrices)
        if key not in self._made:
            self._made[key] = tf.concat(key, 0)
        return self._made[key]


def _is_small_product(op: tf.Operation, *, transpose_a: bool) -> bool:
    if op.type != "MatMul" or op.get_attr("transpose_a") != transpose_a or op.control_inputs:
        return False
    if not all(t.shape.is_fully_defined() and t.dtype == tf.float32 for t in op.inputs):
        return False
    weights = op.outputs[0] if transpose_a else op.inputs[1]
    return (
        _dims(op.inputs[0])[0] <= MOST_ROWS
        and weights.shape.num_elements() >= LEAST_WEIGHTS
        and not (transpose_a and op.get_attr("transpose_b"))
    )


def _in_step_order(ops: Iterable[tf.Operation]) -> list[tf.Operation]:
    """An order that is the same in every process. Steps are numbered in their ops' names."""
    return sorted(ops, key=lambda op: (len(op.name), op.name))


def _sums(ops: Collection[tf.Operation]) -> dict[tf.Operation, list[tf.Tensor]]:
    """Each sum, however it is nested, with its terms."""
    uses = collections.Counter(tensor for op in ops for tensor in op.inputs)
    sums = {
        op
        for op in ops
        if op.type in _SUMS and not op.control_inputs and op.outputs[0].shape.is_fully_defined()
        if all(tensor.shape == op.outputs[0].shape for tensor in op.inputs)
    }
    inner = {t.op for op in sums for t in op.inputs if t.op in sums and uses[t] == 1}
    found: dict[tf.Operation, list[tf.Tensor]] = {}
    for total in _in_step_order(sums - inner):
        parts = list(total.inputs)
        for tensor in parts:
            if tensor.op in inner:
                parts += tensor.op.inputs
        terms = [tensor for tensor in parts if tensor.op not in inner]
        if len(terms) >= LEAST_STEPS and all(uses[t] == 1 for t in terms if _is_step_term(t.op)):
            found[total] = terms
    return found


def _is_step_term(op: tf.Operation) -> bool:
    """Whether `op` is one step's share in the gradient of a weight or a bias."""
    if op.type != "BiasAddGrad":
        return _is_small_product(op, transpose_a=True)
    (gradient,) = op.inputs
    is_matrix = gradient.shape.is_fully_defined() and gradient.shape.rank == 2
    return is_matrix and _dims(gradient)[0] <= MOST_ROWS and not op.control_inputs


def _join_terms(draft: Draft, total: tf.Operation, terms: list[tf.Tensor], stacks: _Stacks) -> None:
    steps = _in_step_order(term.op for term in terms if _is_step_term(term.op))
    if len(steps) < LEAST_STEPS:
        return
    with tf.name_scope(f"{total.name}/joined"):
        joined = [_sum_of(span, stacks) for span in _spans(steps, steps[0].inputs[-1])]
        others = [term for term in terms if not (term.op in steps or _is_zeros(term))]
        draft.replace_tensors({total.outputs[0]: tf.add_n([*joined, *others])})


def _sum_of(steps: Sequence[tf.Operation], stacks: _Stacks) -> tf.Tensor:
    gradients = stacks.of(op.inputs[-1] for op in steps)
    if steps[0].type == "BiasAddGrad":
        return tf.raw_ops.BiasAddGrad(out_backprop=gradients)
    parts = map(stacks.of, _side_by_side([op.inputs[0] for op in steps]))
    return tf.concat([tf.matmul(part, gradients, transpose_a=True) for part in parts], 0)


def _is_zeros(tensor: tf.Tensor) -> bool:
    is_plain = tensor.op.type == "Const" and not tensor.op.control_inputs
    return is_plain and not tf.get_static_value(tensor).any()


def _side_by_side(matrices: list[tf.Tensor]) -> list[Sequence[tf.Tensor]]:
    """For matrices that are each joined from like parts, such as input and state, each part's."""
    parts = [
        matrix.op.inputs[:-1] if _joins_columns(matrix.op) else [matrix] for matrix in matrices
    ]
    widths = {tuple(_dims(part)[1] for part in some) for some in parts}
    return list(zip(*parts, strict=True)) if len(widths) == 1 else [matrices]


def _joins_columns(op: tf.Operation) -> bool:
    return (
        op.type == "ConcatV2"
        and tf.get_static_value(op.inputs[-1]) in (1, -1)
        and not (op.control_inputs or op.inputs[-1].op.control_inputs)
        and all(tensor.shape.is_fully_defined() for tensor in op.inputs)
    )


def _join_inputs(group: list[tf.Operation], stacks: _Stacks) -> dict[tf.Tensor, tf.Tensor]:
    """Multiply the first columns for all steps at once, if no step's product leads to them."""
    first, *rest = _side_by_side([op.inputs[0] for op in group])
    later = downstream(group)
    if any(part.op in later for part in first):
        return {}
    weights, width = group[0].inputs[1], _dims(first[0])[1]
    if width * _dims(weights)[1] < LEAST_WEIGHTS:
        return {}
    results = _multiply_each(first, weights[:width], stacks)
    if rest:
        remainder = weights[width:]
        for step, parts in enumerate(zip(*rest, strict=True)):
            state = tf.concat(parts, 1) if len(parts) > 1 else parts[0]
            product = tf.matmul(state, remainder, name=f"state_{step}")
            results[step] = tf.add(results[step], product, name=f"sum_{step}")
    return {op.outputs[0]: result for op, result in zip(group, results, strict=True)}


def _join_input_gradients(
    group: list[tf.Operation], ops: Collection[tf.Operation], stacks: _Stacks
) -> dict[tf.Tensor, tf.Tensor]:
    """Compute each range of columns that is read on its own, and at once if no step needs it."""
    weights = group[0].inputs[1]
    readers = collections.defaultdict(list)
    for op in group:
        users = [user for user in op.outputs[0].consumers() if user in ops]
        ranges = list(filter(None, map(_columns_taken, users)))
        if len(ranges) < max(1, len(users)):
            readers[0, _dims(weights)[0]].append((op.outputs[0], op.inputs[0]))
        else:
            for user, columns in zip(users, ranges, strict=True):
                readers[columns].append((user.outputs[0], op.inputs[0]))
    moved: dict[tf.Tensor, tf.Tensor] = {}
    joined = False  # A second joined range might wait for the first, and the first for it.
    for (start, stop), pairs in sorted(readers.items()):
        # Sliced last, or the session would undo the transposition, and repeat it at each step.
        columns = tf.transpose(weights)[:, start:stop]
        gradients = list(dict.fromkeys(pair[1] for pair in pairs))
        later = downstream([old.op for old, _ in pairs])
        if not joined and not any(gradient.op in later for gradient in gradients):
            products, joined = _multiply_each(gradients, columns, stacks), True
            results = dict(zip(gradients, products, strict=True))
        elif stop - start < _dims(weights)[0]:
            results = {gradient: tf.matmul(gradient, columns) for gradient in gradients}
        else:
            continue
        moved |= {old: results[gradient] for old, gradient in pairs}
    return moved


def _columns_taken(op: tf.Operation) -> tuple[int, int] | None:
    """Where the columns start and stop, if `op` takes some from all rows of a matrix."""
    if op.type != "Slice" or op.control_inputs or not op.outputs[0].shape.is_fully_defined():
        return None
    begin, (rows, width) = tf.get_static_value(op.inputs[1]), _dims(op.outputs[0])
    if begin is None or rows != _dims(op.inputs[0])[0]:
        return None
    return int(begin[1]), int(begin[1]) + width


def _multiply_each(
    matrices: Sequence[tf.Tensor], weights: tf.Tensor, stacks: _Stacks
) -> list[tf.Tensor]:
    results = []
    for span in _spans(matrices, matrices[0]):
        product = stacks.of(span) @ weights
        results += tf.unstack(tf.reshape(product, [len(span), -1, _dims(product)[1]]))
    return results


def _spans(steps: Sequence[Step], matrix: tf.Tensor) -> list[Sequence[Step]]:
    """`steps`, which each have a matrix like this one, in spans of about equal length."""
    count = max(1, min(len(steps) * _dims(matrix)[0] // _SPAN_ROWS, len(steps) // LEAST_STEPS))
    return [steps[len(steps) * i // count : len(steps) * (i + 1) // count] for i in range(count)]


def _dims(tensor: tf.Tensor) -> list[int]:
    return tensor.shape.as_list()  # Indexing a shape gives no integer under v1 behaviour.
