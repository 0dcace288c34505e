"""`Convolution`: a 2-D convolution or one of its two gradients, described in the same terms."""

import dataclasses
import math
from typing import Any, Literal, TypeAlias

import tensorflow as tf

from monitrain.compiler.passes.forms.shapes import (
    Size,
    at_least_zero,
    ceil_div,
    completed,
    known_sizes,
    static,
)

Part: TypeAlias = Literal["image", "filter", "output"]

RESULTS: dict[str, Part] = {
    "Conv2D": "output",
    "Conv2DBackpropInput": "image",
    "Conv2DBackpropFilter": "filter",
}


@dataclasses.dataclass(frozen=True)
class Convolution:
    """A convolution links an image, a filter and an output. Each op finds one from the other two.

    Attributes:
        result: The part to find. For "image" and "filter" it is that part's gradient.
        image: Batch, height, width and channels.
        filter: Height, width, channels in and channels out.
        padding: "SAME", "VALID", or the zeros before and after, for the height and the width.
        given: The two parts other than `result`. Empty in one that is only a description.
    """

    result: Part
    image: tuple[Size, ...]
    filter: tuple[int, ...]
    strides: tuple[int, ...] = (1, 1)
    dilations: tuple[int, ...] = (1, 1)
    padding: Any = "VALID"
    given: dict[Part, tf.Tensor] = dataclasses.field(default_factory=dict)

    @classmethod
    def describe(cls, op: tf.Operation) -> "Convolution | None":
        """What the graph knows of `op`, with None for unknown sizes. Builds nothing.

        None if it is not float32, is in groups, or too little is known of its shapes.
        """
        result, parts = RESULTS[op.type], _parts(op)
        image, kernel = known_sizes(parts["image"], 4), known_sizes(parts["filter"], 4)
        if op.outputs[0].dtype != tf.float32 or not all(kernel):
            return None
        batch, *space, channels = _axes(op)
        if image[channels] != kernel[2] or (
            result == "image" and known_sizes(op.inputs[0], 1) != [4]
        ):
            return None
        padding = op.get_attr("padding").decode()
        if padding == "EXPLICIT":
            zeros = op.get_attr("explicit_paddings")
            padding = tuple(tuple(zeros[2 * axis : 2 * axis + 2]) for axis in space)
        strides, dilations = (
            tuple(op.get_attr(name)[axis] for axis in space) for name in ("strides", "dilations")
        )
        sizes = tuple(image[axis] for axis in (batch, *space, channels))
        return cls(result, sizes, tuple(kernel), strides, dilations, padding)

    def with_inputs_of(self, op: tf.Operation) -> "Convolution":
        """This description of `op`, ready to build from, with channels last."""
        axes = _axes(op)
        given = {part: tensor for part, tensor in _parts(op).items() if part != self.result}
        if axes[-1] == 1:
            given |= {p: tf.transpose(t, axes) for p, t in given.items() if p != "filter"}
        if self.result == "image":
            image = completed(self.image, tf.gather(op.inputs[0], axes))
        else:
            image = completed(self.image, tf.shape(given["image"]))
        return dataclasses.replace(self, image=tuple(image), given=given)

    def known(self) -> "Convolution":
        """The description alone."""
        return dataclasses.replace(self, image=tuple(map(static, self.image)), given={})

    def typical(self) -> "Convolution":
        """This description, with a usual size for each that is unknown."""
        usual = (64, self.span(0) + 255, self.span(1) + 255, None)
        sizes = zip(self.image, usual, strict=True)
        return dataclasses.replace(self, image=tuple(b if a is None else a for a, b in sizes))

    def span(self, axis: int) -> int:
        """How much of the image's height (0) or width (1) the filter covers."""
        return (self.filter[axis] - 1) * self.dilations[axis] + 1

    def zeros(self, axis: int) -> tuple[Size, Size]:
        """The padding before and after the height (0) or width (1)."""
        if self.padding != "SAME":
            return (0, 0) if self.padding == "VALID" else self.padding[axis]
        size, stride = self.image[axis + 1], self.strides[axis]
        beyond_last_start = 1 if stride == 1 else (size - 1) % stride + 1
        total = at_least_zero(self.span(axis) - beyond_last_start)
        return total // 2, total - total // 2

    def shape(self, part: Part) -> tuple[Size, ...]:
        if part != "output":
            return self.image if part == "image" else self.filter
        starts = [self.image[a + 1] + sum(self.zeros(a)) - self.span(a) + 1 for a in (0, 1)]
        return (self.image[0], *map(ceil_div, starts, self.strides), self.filter[3])

    def products(self) -> int:
        """The number of multiply-adds. All sizes must be known."""
        return math.prod(self.shape("output")[:3]) * math.prod(self.filter)

    def build(self) -> tf.Tensor:
        """The result, from TensorFlow's op for it."""
        attrs = {
            "strides": [1, *self.strides, 1],
            "dilations": [1, *self.dilations, 1],
            "padding": self.padding
            if isinstance(self.padding, str)
            else [(0, 0), *self.padding, (0, 0)],
        }
        nn, given = tf.compat.v1.nn, self.given
        if self.result == "output":
            return nn.conv2d(given["image"], given["filter"], **attrs)
        if self.result == "image":
            return nn.conv2d_backprop_input(self.image, given["filter"], given["output"], **attrs)
        return nn.conv2d_backprop_filter(given["image"], self.filter, given["output"], **attrs)


def _parts(op: tf.Operation) -> dict[Part, tf.Tensor]:
    """The three parts. A gradient op takes the shape of its result where that part would be."""
    parts: dict[Part, tf.Tensor] = dict(zip(("image", "filter", "output"), op.inputs, strict=False))
    return parts | {RESULTS[op.type]: op.outputs[0]}


def _axes(op: tf.Operation) -> list[int]:
    """Where the batch, height, width and channels are."""
    return [op.get_attr("data_format").index(letter) for letter in b"NHWC"]
