"""TensorFlow's ops as 1.15 built them, where today's know less or refuse more."""

import functools
from collections.abc import Callable
from typing import Any

from tensorflow.python.framework import tensor_util
from tensorflow.python.ops import gen_nn_ops


def restore() -> None:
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
