"""The stacks and `TensorArray`s of an unrolled loop, as Python lists of its tensors."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.compiler.backends.xla.ops import names
from monitrain.compiler.fusion.known import Known, shape_of

ARRAY_OPS = names(
    """
    StackV2 StackPushV2 StackPopV2 TensorArrayV3 TensorArrayGradV3 TensorArraySizeV3
    TensorArrayReadV3 TensorArrayWriteV3 TensorArrayGatherV3 TensorArrayScatterV3
    """
)
_FLOW = Known(np.zeros((), np.float32))  # It only orders an array's ops, which is done by now.


class NotFixedError(Exception):
    """What a loop does depends on the data, or is an error that its own ops should report."""


@dataclasses.dataclass(eq=False)
class Array:
    """A `TensorArray`. That of a gradient adds up what is written, and starts as zeros."""

    size: int
    forward: "Array | None" = None
    items: dict[int, Any] = dataclasses.field(default_factory=dict)
    gradients: dict[bytes, "Array"] = dataclasses.field(default_factory=dict)

    def read(self, index: int, dtype: tf.DType) -> Any:
        if index in self.items:
            return self.items[index]
        if self.forward is None:
            raise NotFixedError
        shape = shape_of(self.forward.read(index, dtype))
        if not shape.is_fully_defined():
            raise NotFixedError
        return tf.zeros(shape, dtype)

    def write(self, index: int, value: tf.Tensor) -> None:
        if not 0 <= index < self.size or (index in self.items and self.forward is None):
            raise NotFixedError
        self.items[index] = self.items[index] + value if index in self.items else value


def apply(op: tf.Operation, inputs: list[Any], as_tensor: Callable[[Any], tf.Tensor]) -> list[Any]:
    """Do what one of `ARRAY_OPS` does, and return its outputs."""
    match op.type, inputs:
        case "StackV2", _:
            return [[]]
        case "StackPushV2", [list(stack), value]:
            stack.append(value)
            return [value]
        case "StackPopV2", [list(stack)] if stack:
            return [stack.pop()]
        case "TensorArrayV3", [Known(size)]:
            return [Array(int(size)), _FLOW]
        case "TensorArrayGradV3", [Array() as array, _]:
            gradient = array.gradients.setdefault(op.get_attr("source"), Array(array.size, array))
            return [gradient, _FLOW]
        case "TensorArraySizeV3", [Array(size), _]:
            return [Known(np.array(size, np.int32))]
        case "TensorArrayReadV3", [Array() as array, Known(index), _]:
            return [array.read(int(index), op.outputs[0].dtype)]
        case "TensorArrayGatherV3", [Array() as array, Known(indices), _] if indices.size:
            items = [array.read(index, op.outputs[0].dtype) for index in indices.tolist()]
            return [tf.stack(items, name=op.name)]
        case "TensorArrayWriteV3", [Array() as array, Known(index), value, _]:
            array.write(int(index), as_tensor(value))
            return [_FLOW]
        case "TensorArrayScatterV3", [Array() as array, Known(indices), value, _]:
            items = tf.unstack(as_tensor(value), len(indices), name=op.name)
            for index, item in zip(indices.tolist(), items, strict=True):
                array.write(index, item)
            return [_FLOW]
    raise NotFixedError
