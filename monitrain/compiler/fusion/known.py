"""Values that follow from shapes and constants alone, and the arithmetic on them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.compiler import evaluate_constants
from monitrain.compiler.backends.xla.ops import names

MOST_KNOWN = 1024  # Elements.

# These round as their kernels do, and NumPy does them a hundred times sooner.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "AddV2": np.add,
    "Sub": np.subtract,
    "Less": np.less,
    "GreaterEqual": np.greater_equal,
    "LogicalAnd": np.logical_and,
}
_MEASURES: dict[str, Callable[..., Any]] = {
    "Shape": list,
    "ShapeN": list,
    "Size": np.prod,
    "Rank": len,
}
_ON_SHAPES = names(
    """
    BroadcastArgs BroadcastGradientArgs Cast ConcatOffset ConcatV2 DynamicStitch Equal ExpandDims
    Fill FloorDiv FloorMod GatherV2 Greater InvertPermutation LessEqual ListDiff Max Maximum Min
    Minimum Mul Neg NotEqual Pack Prod Range Reshape Select SelectV2 Slice Squeeze StridedSlice Sum
    Unpack
    """
)


@dataclasses.dataclass(frozen=True, eq=False)
class Known:
    """A value that needs no op until one reads it.

    Attributes:
        waits: The ops that whatever reads it has to wait for.
        source: The user's constant that it is, if any.
    """

    value: np.ndarray
    waits: tuple[tf.Operation, ...] = ()
    source: tf.Operation | None = None


class Folder:
    """Works out the results of ops ahead of the run."""

    def __init__(self) -> None:
        self._results: dict[Any, list[np.ndarray] | None] = {}

    def results(self, op: tf.Operation, inputs: Sequence[Any]) -> list[np.ndarray] | None:
        """The outputs of `op`, given tensors and `Known`s as inputs. None if the run must tell."""
        kind, types = op.type, [tensor.dtype for tensor in op.outputs]
        if kind in _MEASURES:
            shapes = list(map(shape_of, inputs))
            if not all(shape.is_fully_defined() for shape in shapes):
                return None
            measure = _MEASURES[kind]
            return [np.array(measure(s.as_list()), types[0].as_numpy_dtype) for s in shapes]
        if not inputs or not all(isinstance(value, Known) for value in inputs):
            return None
        values = [known.value for known in inputs]
        if kind in _ARITHMETIC and not any(map(np.ndim, values)):
            return [np.asarray(_ARITHMETIC[kind](*values))]
        if kind not in _ON_SHAPES or not all(t.is_integer or t.is_bool for t in types):
            return None
        attrs = {name: value for name, value in op.node_def.attr.items() if name[0] != "_"}
        settings = sorted((name, value.SerializeToString()) for name, value in attrs.items())
        key = (kind, *settings, *((v.dtype, v.shape, v.tobytes()) for v in values))
        if key not in self._results:
            found = evaluate_constants(kind, attrs, values)
            self._results[key] = found if found and max(map(np.size, found)) <= MOST_KNOWN else None
        return self._results[key]


def shape_of(value: Any) -> tf.TensorShape:
    return tf.TensorShape(value.value.shape) if isinstance(value, Known) else value.shape


def changes_nothing(op: tf.Operation, inputs: Sequence[Any]) -> bool:
    """Whether `op` gives back its first input, as a gradient's sum over no axes does."""
    if op.type not in ("Sum", "Reshape", "BroadcastTo") or not isinstance(inputs[1], Known):
        return False
    if op.type == "Sum":
        return not inputs[1].value.size
    shape = shape_of(inputs[0])
    return shape.is_fully_defined() and shape.as_list() == inputs[1].value.tolist()
