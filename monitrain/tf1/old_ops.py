"""TensorFlow's ops and tensors as 1.15 built them, where a program can tell the difference."""

import functools
from collections.abc import Callable
from typing import Any

from tensorflow.python.framework import dtypes, ops, tensor, tensor_util
from tensorflow.python.ops import gen_nn_ops


class _AnyTensor(type(ops.SymbolicTensor)):  # type: ignore[misc]
    """Makes an eager tensor an instance of `Tensor` too, as it was."""

    def __instancecheck__(cls, value: Any) -> bool:
        return issubclass(type(value), cls)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, tensor.Tensor) if cls is Tensor else super().__subclasscheck__(kind)


class Tensor(ops.SymbolicTensor, metaclass=_AnyTensor):
    """`tf.Tensor`, and the exact type of a graph's tensors, for `type(x) is tf.Tensor`."""


def _new_tensor(cls: type, op: Any, value_index: int, dtype: Any, unique_id: Any = None) -> Tensor:
    unique_id = ops.uid() if unique_id is None else unique_id
    new = super(ops.SymbolicTensor, Tensor).__new__
    return new(Tensor, op, value_index, dtypes.as_dtype(dtype), unique_id)


def restore() -> None:
    ops.SymbolicTensor.__new__ = staticmethod(_new_tensor)
    ops.SymbolicTensor.exact_type = Tensor
    gen_nn_ops.conv2d_backprop_input = _with_batch_size(gen_nn_ops.conv2d_backprop_input)


def _with_batch_size(transposed_convolution: Callable[..., Any]) -> Callable[..., Any]:
    """Its static batch size came from `output_shape`. Today it comes from the input alone."""

    @functools.wraps(transposed_convolution)
    def build(*args: Any, **kwargs: Any) -> Any:
        result = transposed_convolution(*args, **kwargs)
        if result.shape.as_list()[0] is None:
            requested = tensor_util.constant_value_as_shape(result.op.inputs[0])
            if requested.rank == 4:
                result.set_shape(requested)
        return result

    return build
