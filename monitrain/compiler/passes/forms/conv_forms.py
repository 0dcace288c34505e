"""Forms that give a convolution the shape of a simpler one, or of a matrix product."""

import math

import numpy as np
import tensorflow as tf

from monitrain.compiler.passes.forms.conv_pass import ConvForm, compute, padded_apart
from monitrain.compiler.passes.forms.convolution import Convolution, Part
from monitrain.compiler.passes.forms.products import swapped_product, swapping_pays
from monitrain.compiler.passes.forms.shapes import ceil_div

_LANES = 16  # oneDNN works on this many channels at once, however few there are.
_MOST_IN_PATCHES = 8_000_000  # Elements. `malloc` gets more than 32 MB from the system each time.


class Folded(ConvForm):
    """A filter as wide as its image moves only down it, so the width can join the channels."""

    name = "full-width filters as 1-D convolutions"

    def fits(self, conv: Convolution) -> bool:
        _, height, width, _ = conv.image
        return (
            width == conv.filter[1] == conv.span(1)
            and (height, width) != (1, 1)
            and conv.zeros(1) == (0, 0)
        )

    def build(self, conv: Convolution) -> tf.Tensor:
        batch, height, width, channels = conv.image
        flat = Convolution(
            conv.result,
            (batch, 1, height, width * channels),
            (1, conv.filter[0], width * channels, conv.filter[3]),
            (1, conv.strides[0]),
            (1, conv.dilations[0]),
            conv.padding if isinstance(conv.padding, str) else conv.padding[::-1],
        )
        given = {part: tf.reshape(tensor, flat.shape(part)) for part, tensor in conv.given.items()}
        return tf.reshape(compute(flat, given=given), conv.shape(conv.result))


class Pointwise(ConvForm):
    """oneDNN's product is about twice as fast as its gradient of a 1x1 filter."""

    name = "1x1 convolutions as products"

    def fits(self, conv: Convolution) -> bool:
        return (
            conv.filter[:2] == conv.strides == (1, 1)
            and isinstance(conv.padding, str)
            and (conv.result == "filter" or conv.image[1:3] == (1, 1))
        )

    def build(self, conv: Convolution) -> tf.Tensor:
        rows = {part: tf.reshape(t, [-1, conv.shape(part)[3]]) for part, t in conv.given.items()}
        return tf.reshape(_product(conv, rows), conv.shape(conv.result))


class Patches(ConvForm):
    """oneDNN lays the filter out anew in each run, which for a large one is most of the time."""

    name = "large filters on small images as products"

    def fits(self, conv: Convolution) -> bool:
        least = {"filter": 100_000, "output": 500_000, "image": 2_000_000}[conv.result]
        if None in conv.image[1:] or conv.filter[2] < 32 or math.prod(conv.filter) < least:
            return False
        rows = math.prod(conv.typical().shape("output")[:3])
        return rows <= 2 * conv.filter[3] and rows * math.prod(conv.filter[:3]) <= _MOST_IN_PATCHES

    def build(self, conv: Convolution) -> tf.Tensor:
        batch, height, width, channels = conv.image
        pixels, within = batch * height * width, self._pixels_read(conv)
        first = tf.range(batch)[:, None] * (height * width)
        read = tf.reshape(tf.where(within < 0, pixels, first + within), [-1])
        rows = {part: tf.reshape(t, [-1, conv.shape(part)[3]]) for part, t in conv.given.items()}
        if "image" in rows:  # The padding is one more pixel, after all the others.
            patches = tf.gather(tf.pad(rows["image"], [(0, 1), (0, 0)]), read)
            rows["image"] = tf.reshape(patches, [-1, math.prod(conv.filter[:3])])
        result = _product(conv, rows)
        if conv.result == "image":
            spread = tf.reshape(result, [-1, channels])
            result = tf.math.unsorted_segment_sum(spread, read, pixels + 1)[:pixels]
        return tf.reshape(result, conv.shape(conv.result))

    def _pixels_read(self, conv: Convolution) -> np.ndarray:
        """For each output and place in the filter, the pixel's index in one image, or -1."""
        height, width = conv.image[1:3]
        index = np.arange(height * width, dtype=np.int32).reshape(height, width)
        index = np.pad(index, [conv.zeros(0), conv.zeros(1)], constant_values=-1)
        windows = np.lib.stride_tricks.sliding_window_view(index, (conv.span(0), conv.span(1)))
        return windows[tuple(np.s_[::step] for step in conv.strides + conv.dilations)].ravel()


class Blocks(ConvForm):
    """With few channels, runs of neighbouring samples serve as the channels of a shorter signal.

    The filter becomes a banded one that gives a run of outputs at once.
    """

    name = "few-channel signals in blocks"

    def fits(self, conv: Convolution) -> bool:
        height, taps, channels, _ = conv.filter
        return (
            conv.result == "image"
            and channels * conv.strides[1] <= _LANES
            and channels <= 2
            and conv.image[1] == height == conv.dilations[1] == 1
            and conv.zeros(0) == (0, 0)
            and taps >= 8
        )

    def build(self, conv: Convolution) -> tf.Tensor:
        if conv.padding != "VALID":
            return padded_apart(conv, self)
        batch, height, _, channels = conv.image
        rows, taps, _, outputs = conv.filter
        stride = conv.strides[1]
        run = ceil_div(_LANES, channels * stride)
        block = run * stride
        new_taps = ceil_div(block - stride + taps, block)
        made = conv.shape("output")[2]
        # Room for one more output, so that the last samples, which none reads, fit as well.
        blocks = ceil_div(made + 1, run)
        new_width = (blocks + new_taps - 1) * block
        inner = Convolution(
            "image",
            (batch, height, new_width // block, block * channels),
            (rows, new_taps, block * channels, run * outputs),
        )
        spare = new_taps * block - taps
        shifted = [
            tf.pad(conv.given["filter"], [(0, 0), (start, spare - start), (0, 0), (0, 0)])
            for start in range(0, block, stride)
        ]
        output = tf.pad(conv.given["output"], [(0, 0), (0, 0), (0, blocks * run - made), (0, 0)])
        given = {
            "filter": tf.reshape(tf.concat(shifted, 3), inner.filter),
            "output": tf.reshape(output, inner.shape("output")),
        }
        image = tf.reshape(compute(inner, given=given), [batch, height, new_width, channels])
        return tf.slice(image, [0] * 4, conv.image)


def _product(conv: Convolution, rows: dict[Part, tf.Tensor]) -> tf.Tensor:
    """The result of `conv` as a matrix, from the other two parts as matrices."""
    if conv.result == "output":
        return rows["image"] @ rows["filter"]
    if conv.result == "filter":
        return tf.matmul(rows["image"], rows["output"], transpose_a=True)
    count = math.prod(conv.known().typical().shape("output")[:3])
    if swapping_pays(count, math.prod(conv.filter)):
        return swapped_product(rows["output"], rows["filter"])
    return tf.matmul(rows["output"], rows["filter"], transpose_b=True)
