"""Reads from the graph how to give each metric the value that it has with all data in one batch.

A metric is arithmetic on reductions over the batch, such as `exp(sum(loss * mask) / sum(mask))`.
The reductions are fetched from each batch and combined, and the arithmetic is done once.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.graph import (
    copy_ops,
    downstream,
    name_and_line,
    reads_input,
    upstream,
)
from monitrain.runtime.evaluation import terms
from monitrain.runtime.evaluation.inlining import inlined
from monitrain.runtime.evaluation.terms import ARITHMETIC, REDUCTIONS, Term, operands_of

_KEEP_A_FACTOR = {*terms.UNCHANGED, *terms.RESHAPES, "Cast", "Neg", "Sum", "Mean"}


class Formulas:
    """Metrics of the default graph, to which it adds a few ops.

    Args:
        data: The tensors that each batch feeds.
        fed: The other tensors that are fed.

    Attributes:
        fetches: What `combine` needs from each batch.
        doubts: For each metric whose value may depend on the batch size, why.
    """

    def __init__(
        self,
        metrics: Mapping[str, tf.Tensor],
        data: Collection[tf.Tensor],
        fed: Collection[tf.Tensor],
    ) -> None:
        with tf.name_scope("whole_data"):
            reader = _Reader(list(metrics.values()), data, fed)
            self._roots = {name: reader.root(tensor) for name, tensor in metrics.items()}
        self._terms = terms.in_order(self._roots.values())
        leaves = [term for term in self._terms if not term.operands]
        wanted = (tensor for leaf in leaves for tensor in (leaf.tensor, leaf.weight))
        self._wanted = list(dict.fromkeys(tensor for tensor in wanted if tensor is not None))
        # The result of a cond can be fetched only through another op.
        self.fetches = [t if t.graph.is_fetchable(t) else tf.identity(t) for t in self._wanted]
        self.doubts = {
            name: term.doubt
            for name, root in self._roots.items()
            for term in terms.in_order([root])
            if term.doubt
        }

    def combine(self, rows: Sequence[Sequence[Any]], sizes: Sequence[int]) -> dict[str, float]:
        """The metrics, from each batch's values of `fetches` and its number of examples."""
        columns = dict(zip(self._wanted, zip(*rows, strict=True), strict=True))
        values: dict[Term, Any] = {}
        with np.errstate(all="ignore"):
            for term in self._terms:
                if term.operands:
                    arguments = [values[operand] for operand in term.operands]
                else:
                    weights = sizes if term.weight is None else columns[term.weight]
                    arguments = [columns[term.tensor], weights]
                values[term] = term.compute(*(np.asarray(each, np.float64) for each in arguments))
            return {name: float(np.mean(values[root])) for name, root in self._roots.items()}


@dataclasses.dataclass(frozen=True)
class _Rows:
    """A tensor with values for each example. It equals `bare` times `factor`.

    Attributes:
        factor: A scalar of the whole batch, as in `mask / reduce_mean(mask)`.
        doubt: Says where the examples were mixed in any other way.
        may_lack_examples: Whether the first axis was reduced, so that its size tells nothing.
    """

    bare: tf.Tensor
    factor: Term | None = None
    doubt: str | None = None
    may_lack_examples: bool = False


class _Reader:
    """Goes from the last ops that are not arithmetic to the metrics, and says what each one is."""

    def __init__(
        self, metrics: list[tf.Tensor], data: Collection[tf.Tensor], fed: Collection[tf.Tensor]
    ) -> None:
        self._data, self._fed = set(data), {*data, *fed}
        self._inlined: dict[tf.Tensor, tf.Tensor] = {}
        self._batch_sizes = {t.shape.as_list()[0] for t in data if t.shape.rank} - {None}
        arithmetic = self._find_arithmetic(metrics)
        ops = upstream([*metrics, *self._inlined.values()], self._fed)
        self._varying = downstream([*data, *filter(reads_input, ops)], ops, control=False)
        self._known: dict[tf.Tensor, Term | _Rows] = {}
        for op in arithmetic:
            if op in self._varying:
                self._known[op.outputs[0]] = self._read_arithmetic(op)

    def root(self, metric: tf.Tensor) -> Term:
        found = self._meaning(metric)
        if isinstance(found, Term):
            return terms.per_batch(found)
        mean = metric if metric.shape.rank == 0 else tf.reduce_mean(tf.cast(metric, tf.float64))
        if metric.shape.rank:
            return terms.per_batch(self._reduce("Mean", mean, found))
        doubt = found.doubt or (_mixes(metric.op) if found.factor else None)
        return terms.reduced("Mean", mean, doubt=doubt)

    def _find_arithmetic(self, metrics: list[tf.Tensor]) -> list[tf.Operation]:
        """The arithmetic that leads straight to `metrics`, each op after those that it reads."""
        pending, seen = list(metrics), set(self._fed)
        found: dict[tf.Operation, None] = {}
        for tensor in pending:
            if tensor in seen:
                continue
            seen.add(tensor)
            if tensor.op.type in ARITHMETIC:
                found[tensor.op] = None
                pending += operands_of(tensor.op)
            elif (plain := inlined(tensor)) is not None:
                self._inlined[tensor] = plain
                pending.append(plain)

        def edges(op: tf.Operation) -> list[tf.Operation]:
            return [o for t in operands_of(op) if (o := self._plain(t).op) in found]

        return terms.ordered(found, edges)

    def _plain(self, tensor: tf.Tensor) -> tf.Tensor:
        while tensor in self._inlined:
            tensor = self._inlined[tensor]
        return tensor

    def _meaning(self, tensor: tf.Tensor) -> Term | _Rows:
        tensor = self._plain(tensor)
        if tensor not in self._known:
            self._known[tensor] = self._read_other(tensor)
        return self._known[tensor]

    def _read_other(self, tensor: tf.Tensor) -> Term | _Rows:
        op = tensor.op
        if tensor in self._data or not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
            return _Rows(tensor)
        if tensor in self._fed or op not in self._varying:
            return terms.constant(tensor)
        if op.type in ("L2Loss", "Einsum") and tensor.shape.rank == 0:
            return terms.reduced("Sum", tensor, is_scaled_mean=all(map(_is_fixed, op.inputs)))
        if tensor.shape.rank != 0 or reads_input(op):
            return _Rows(tensor)
        if (counts := _counts_examples(tensor)) is not None:
            return terms.reduced("Sum", tensor) if counts else terms.constant(tensor)
        return _unknown(tensor)

    def _read_arithmetic(self, op: tf.Operation) -> Term | _Rows:
        tensor, operands = op.outputs[0], list(map(self._meaning, operands_of(op)))
        if tensor.dtype.is_complex:
            return _Rows(tensor)
        if op.type in terms.RESHAPES and tensor.shape.rank == 0 and self._is_dot(op.inputs[0].op):
            is_fixed = all(map(_is_fixed, op.inputs[0].op.inputs))
            return terms.reduced("Sum", tensor, is_scaled_mean=is_fixed)
        if op.type == "Mul" and tensor.shape.rank == 0 and _counts_examples(tensor):
            return terms.reduced("Sum", tensor)  # Sequences times their length, which may vary.
        if len(known := [each for each in operands if isinstance(each, Term)]) == len(operands):
            return terms.applied(op, known) or _unknown(tensor)
        if op.type in REDUCTIONS and isinstance(operands[0], _Rows) and self._reduces_batch(op):
            return self._reduce(op.type, tensor, operands[0], op)
        return self._rows(op, operands)

    def _is_dot(self, op: tf.Operation) -> bool:
        """Whether it is a product of two tensors of examples, as `tf.tensordot` makes."""
        return op.type == "MatMul" and all(isinstance(self._meaning(t), _Rows) for t in op.inputs)

    def _reduces_batch(self, op: tf.Operation) -> bool:
        before, after = op.inputs[0].shape, op.outputs[0].shape
        if not after.is_fully_defined() or before.rank == 0:
            return False
        axes = terms.axes_of(op)
        if after.rank == 0 or (after.num_elements() == 1 and 0 in (axes or (0,))):
            return True
        if 0 not in (axes or ()):
            return False
        sizes = self._batch_sizes
        return before.as_list()[0] in (None, *sizes) and sizes.isdisjoint(after.as_list())

    def _reduce(self, kind: str, tensor: tf.Tensor, rows: _Rows, op: Any = None) -> Term:
        """The term for `tensor`, which is a reduction of `rows` over the batch."""
        if rows.factor and kind not in ("Sum", "Mean"):
            return terms.reduced("Mean", tensor, doubt=_mixes(tensor.op))
        bare = tensor
        if rows.factor:
            bare = _again(op, [rows.bare]) if op else tf.reduce_mean(rows.bare)
        is_fixed = _is_fixed(rows.bare)
        by_size = kind == "Mean" and not (is_fixed or rows.may_lack_examples)
        weight = tf.size(rows.bare, out_type=tf.int64) if by_size else None
        leaf = terms.reduced(kind, bare, weight=weight, is_scaled_mean=is_fixed, doubt=rows.doubt)
        return terms.scaled("Mul", tensor, leaf, rows.factor) if rows.factor else leaf

    def _rows(self, op: tf.Operation, operands: list[Term | _Rows]) -> _Rows:
        tensor, rows = op.outputs[0], [each for each in operands if isinstance(each, _Rows)]
        doubt = next((each.doubt for each in rows if each.doubt), None)
        collapsed = op.type in REDUCTIONS and 0 in (terms.axes_of(op) or (0,))
        collapsed = collapsed or all(each.may_lack_examples for each in rows)
        factors = list(map(_factor, operands))
        if not any(factors):
            return _Rows(tensor, None, doubt, collapsed)
        of_batch = (each for each in operands if isinstance(each, Term) and _factor(each))
        scalars = all(term.tensor.shape.num_elements() == 1 for term in of_batch)
        factor = _result_factor(op, factors) if scalars and tensor.shape.rank != 0 else None
        if factor is None or not tensor.dtype.is_floating:
            return _Rows(tensor, None, doubt or _mixes(op), collapsed)
        return _Rows(_again(op, list(map(_bare, operands))), factor, doubt, collapsed)


def _factor(operand: Term | _Rows) -> Term | None:
    if isinstance(operand, _Rows):
        return operand.factor
    return None if operand.degree is None else operand


def _bare(operand: Term | _Rows) -> tf.Tensor:
    if isinstance(operand, _Rows):
        return operand.bare
    tensor = operand.tensor
    return tensor if operand.degree is None else tf.ones(tensor.shape, tensor.dtype)


def _result_factor(op: tf.Operation, factors: list[Term | None]) -> Term | None:
    """What scales the result of `op` when `factors` scale its operands, if anything does."""
    if op.type in _KEEP_A_FACTOR:
        return factors[0]
    if op.type in terms.SELECTS:
        condition, yes, no = factors
        zero = op.inputs[2 if yes else 1]
        is_zero = zero.op.type == "ZerosLike" or np.all(tf.get_static_value(zero) == 0)
        return (yes or no) if is_zero and not (condition or (yes and no)) else None
    if op.type in terms.PRODUCTS or op.type in terms.QUOTIENTS:
        x, y = (factor or terms.constant(tf.ones(())) for factor in factors)
        return terms.scaled(op.type, op.outputs[0], x, y)
    return None


def _again(op: tf.Operation, operands: Sequence[tf.Tensor]) -> tf.Tensor:
    """The result of `op` for other operands."""
    return copy_ops([op], zip(operands_of(op), operands, strict=True), control=False)[op.outputs[0]]


def _counts_examples(tensor: tf.Tensor) -> bool | None:
    """For a product of a tensor's sizes, whether the batch size is among them. Otherwise None."""
    op = tensor.op
    if op.type == "Const":
        return False if tensor.dtype.is_integer else None
    if op.type in ("Size", "Shape"):
        return not _is_fixed(op.inputs[0])
    if op.type in ("StridedSlice", "Unpack") and op.inputs[0].op.type == "Shape":
        shape = op.inputs[0].op.inputs[0].shape
        start = tensor.value_index if op.type == "Unpack" else tf.get_static_value(op.inputs[1])
        if start is None:
            return None
        index = int(np.ravel(start)[0])
        if not shape.rank:
            return index == 0
        sizes = shape.as_list()
        return None in sizes and index % shape.rank == sizes.index(None)
    if op.type in ("Mul", "Pack", "Prod", "Cast"):
        found = False
        for part in op.inputs[:1] if op.type == "Prod" else op.inputs:
            if (counts := _counts_examples(part)) is None:
                return None
            found |= counts
        return found
    return None


def _is_fixed(tensor: tf.Tensor) -> bool:
    return bool(tensor.shape.is_fully_defined())


def _unknown(tensor: tf.Tensor) -> Term:
    doubt = f"it is not known how {name_and_line(tensor.op)} combines the examples"
    return terms.reduced("Mean", tensor, doubt=doubt)


def _mixes(op: tf.Operation) -> str:
    return f"{name_and_line(op)} makes each example's value depend on the rest of its batch"
