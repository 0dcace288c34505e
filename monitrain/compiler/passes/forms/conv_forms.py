"""Faster forms of 2-D convolutions, which is also what 1-D and transposed ones are made of.

A form may turn a convolution into a simpler one, which then gets its own best form.
"""

import abc
import dataclasses
import math
import weakref
from collections.abc import MutableMapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.runtime import onednn_enabled
from monitrain.compiler.draft import Draft
from monitrain.compiler.passes.base import Pass
from monitrain.compiler.passes.forms.convolution import RESULTS, Convolution
from monitrain.compiler.passes.forms.eigen import WIDEST_FILTER, on_eigen
from monitrain.compiler.passes.forms.shapes import at_least_zero, batch_size, ceil_div, padded
from monitrain.compiler.step import Shapes

_LANES = 16  # oneDNN works on this many channels at once, however few there are.
_WIDEST_PADDING = 24  # With more, oneDNN's filter gradient may be its reference loop.
_MOST_IN_PATCHES = 16_000_000  # Elements.

# Every form asks about every op. A description holds nothing of its graph.
_described: MutableMapping[tf.Operation, Convolution | None] = weakref.WeakKeyDictionary()


class ConvForm(Pass):
    op_types = tuple(RESULTS)

    @abc.abstractmethod
    def fits(self, conv: Convolution) -> bool:
        """Whether this form is faster than the plain op. Sizes of the image may be None.

        A form that fits some batch must fit a batch of one.
        """

    @abc.abstractmethod
    def build(self, conv: Convolution) -> tf.Tensor:
        """The result of `conv`."""

    def wants(self, op: tf.Operation, shapes: Shapes) -> bool:
        if op not in _described:
            _described[op] = Convolution.describe(op)
        if (conv := _described[op]) is None or not self.fits(_in_batches_of(1, conv)):
            return False
        batch = batch_size(_image_of(op), shapes)
        return best_form(_in_batches_of(batch, conv)) is self

    def rewrite(self, draft: Draft, ops: Sequence[tf.Operation]) -> None:
        for op in ops:
            if conv := Convolution.describe(op):
                with draft.beside(op):
                    result = self.build(conv.with_inputs_of(op))
                    if op.get_attr("data_format") == b"NCHW" and conv.result != "filter":
                        result = tf.transpose(result, [0, 3, 1, 2])
                draft.replace(op, [result])


def _image_of(op: tf.Operation) -> tf.Tensor:
    """A tensor that has the batch of `op`, from the forward pass if there is one."""
    if op.type != "Conv2DBackpropInput":
        return op.inputs[0]
    sizes = op.inputs[0]
    if sizes.op.type in ("Shape", "ShapeN"):
        return sizes.op.inputs[sizes.value_index]
    return op.inputs[2]


def _in_batches_of(size: int | None, conv: Convolution) -> Convolution:
    return dataclasses.replace(conv, image=(size, *conv.image[1:]))


def _typical(conv: Convolution) -> Convolution:
    """`conv`, with a usual size for each that is unknown."""
    usual = (64, conv.span(0) + 255, conv.span(1) + 255, None)
    image = tuple(
        other if size is None else size for size, other in zip(conv.image, usual, strict=True)
    )
    return dataclasses.replace(conv, image=image)


class Small(ConvForm):
    """oneDNN takes some 70 microseconds to start, in which Eigen has finished."""

    name = "small convolutions kept from oneDNN"

    def fits(self, conv: Convolution) -> bool:
        if not onednn_enabled() or None in conv.image or conv.dilations != (1, 1):
            return False
        products = conv.products()
        return products <= 8_000_000 and products // conv.filter[3] <= 200_000

    def build(self, conv: Convolution) -> tf.Tensor:
        return on_eigen(conv.build().op)[0]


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


class Patches(ConvForm):
    """oneDNN lays the filter out anew in each run, which for a large one is most of the time."""

    name = "large filters on small images as products"

    def fits(self, conv: Convolution) -> bool:
        weights, (*_, channels, outputs) = math.prod(conv.filter), conv.filter
        if None in conv.image[1:] or channels < 32 or weights < 100_000:
            return False
        rows = math.prod(_typical(conv).shape("output")[:3])
        if rows * weights // outputs > _MOST_IN_PATCHES:
            return False
        if conv.result == "filter":
            return rows <= 40 * outputs
        is_dense = conv.image[1:3] == conv.filter[:2] == (1, 1)
        least = 500_000 if conv.result == "output" else 2_000_000
        return is_dense or (weights >= least and rows <= 2 * outputs)

    def build(self, conv: Convolution) -> tf.Tensor:
        batch, height, width, channels = conv.image
        pixels, depth, outputs = batch * height * width, math.prod(conv.filter[:3]), conv.filter[3]
        within = self._pixels_read(conv)
        first = tf.range(batch)[:, None] * (height * width)
        read = tf.reshape(tf.where(within < 0, pixels, first + within), [-1])
        given = dict(conv.given)
        if "image" in given:  # The padding is one more pixel, after all the others.
            image = tf.pad(tf.reshape(given["image"], [pixels, channels]), [(0, 1), (0, 0)])
            patches = tf.reshape(tf.gather(image, read), [-1, depth])
        if "filter" in given:
            kernel = tf.reshape(given["filter"], [depth, outputs])
        if "output" in given:
            output = tf.reshape(given["output"], [-1, outputs])
        if conv.result == "output":
            result = tf.matmul(patches, kernel)
        elif conv.result == "filter":
            result = tf.matmul(patches, output, transpose_a=True)
        else:
            spread = tf.reshape(tf.matmul(output, kernel, transpose_b=True), [-1, channels])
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
            return _padded_apart(conv, self)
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


class Phases(ConvForm):
    """A wide filter with a stride is a narrow one on an image whose strides join the channels."""

    name = "wide filter gradients without strides"

    def fits(self, conv: Convolution) -> bool:
        return _is_too_wide(conv) and conv.strides[1] > 1 and conv.dilations[1] == 1

    def build(self, conv: Convolution) -> tf.Tensor:
        batch, height, width, channels = conv.image
        rows, taps, _, outputs = conv.filter
        stride, (left, _) = conv.strides[1], conv.zeros(1)
        new_taps = ceil_div(taps, stride)
        new_width = conv.shape("output")[2] + new_taps - 1
        missing = new_width * stride - left - width
        zeros = [(0, 0), conv.zeros(0), (left, at_least_zero(missing)), (0, 0)]
        shape = (batch, height + sum(zeros[1]), new_width, stride * channels)
        image = padded(conv.given["image"], zeros)
        image = tf.slice(image, [0] * 4, [-1, -1, new_width * stride, -1])
        narrow = (rows, new_taps, stride * channels, outputs)
        inner = Convolution("filter", shape, narrow, (conv.strides[0], 1), conv.dilations)
        kernel = compute(inner, given=conv.given | {"image": tf.reshape(image, shape)})
        return tf.slice(tf.reshape(kernel, [rows, -1, channels, outputs]), [0] * 4, conv.filter)


class Pieces(ConvForm):
    """The gradient of a filter that is too wide for oneDNN, a few of its columns at a time."""

    name = "wide filter gradients in pieces"

    def fits(self, conv: Convolution) -> bool:
        return _is_too_wide(conv)

    def build(self, conv: Convolution) -> tf.Tensor:
        if conv.padding != "VALID":
            return _padded_apart(conv, self)
        batch, height, width, channels = conv.image
        rows, taps, _, outputs = conv.filter
        dilation, pieces = conv.dilations[1], []
        for columns in np.array_split(range(taps), ceil_div(taps, WIDEST_FILTER)):
            shape = (batch, height, width - (taps - len(columns)) * dilation, channels)
            image = tf.slice(conv.given["image"], [0, 0, columns[0] * dilation, 0], shape)
            given = conv.given | {"image": image}
            narrow = (rows, len(columns), channels, outputs)
            pieces.append(compute(conv, image=shape, filter=narrow, given=given))
        return tf.concat(pieces, 1)


class FewChannels(ConvForm):
    """An image gradient, or a transposed convolution, that would leave most of the lanes empty."""

    name = "few-channel image gradients kept from oneDNN"

    def fits(self, conv: Convolution) -> bool:
        return (
            onednn_enabled()
            and conv.result == "image"
            and conv.dilations == (1, 1)  # Eigen has no others.
            and conv.filter[2] <= 4
            and conv.filter[3] > 4 * conv.filter[2]
            and (conv.strides != (1, 1) or conv.filter[3] > 8 * conv.filter[2])
        )

    def build(self, conv: Convolution) -> tf.Tensor:
        return on_eigen(conv.build().op)[0]


class PaddedApart(ConvForm):
    """oneDNN's gradients take no explicit padding, and are slow with very much of any kind."""

    name = "padding apart from convolutions"

    def fits(self, conv: Convolution) -> bool:
        if not onednn_enabled() or conv.result == "output" or conv.padding == "VALID":
            return False
        zeros = max(_typical(conv).zeros(1))
        return conv.padding != "SAME" or (conv.result == "filter" and zeros > _WIDEST_PADDING)

    def build(self, conv: Convolution) -> tf.Tensor:
        return _padded_apart(conv, None)


def _is_too_wide(conv: Convolution) -> bool:
    return onednn_enabled() and conv.result == "filter" and conv.filter[1] > WIDEST_FILTER


def _padded_apart(conv: Convolution, form: ConvForm | None) -> tf.Tensor:
    """The result of `conv` by way of a padded image, in `form` or else in the best one."""
    zeros = [(0, 0), conv.zeros(0), conv.zeros(1), (0, 0)]
    image = tuple(size + sum(pair) for size, pair in zip(conv.image, zeros, strict=True))
    given = dict(conv.given)
    if "image" in given:
        given["image"] = padded(given["image"], zeros)
    valid = dataclasses.replace(conv, image=image, padding="VALID", given=given)
    result = form.build(valid) if form else compute(valid)
    if conv.result != "image":
        return result
    return tf.slice(result, [before for before, _ in zeros], conv.image)


# The first that fits is used.
CONV_FORMS: tuple[ConvForm, ...] = (
    Small(),
    Folded(),
    Patches(),
    Blocks(),
    Phases(),
    Pieces(),
    FewChannels(),
    PaddedApart(),
)


def best_form(conv: Convolution) -> ConvForm | None:
    return next((form for form in CONV_FORMS if form.fits(conv)), None)


def compute(conv: Convolution, **changes: Any) -> tf.Tensor:
    """The result of `conv` with these changes, in its best form."""
    conv = dataclasses.replace(conv, **changes)
    form = best_form(conv.known())
    return form.build(conv) if form else conv.build()
