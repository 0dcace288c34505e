"""Forms that keep a convolution from the shapes at which oneDNN is slow."""

import math

import numpy as np
import tensorflow as tf

from monitrain._tf.runtime import onednn_enabled
from monitrain.compiler.passes.forms.conv_pass import ConvForm, compute, padded_apart
from monitrain.compiler.passes.forms.convolution import Convolution
from monitrain.compiler.passes.forms.eigen import WIDEST_FILTER, on_eigen
from monitrain.compiler.passes.forms.shapes import at_least_zero, ceil_div, padded

_WIDEST_PADDING = 24  # With more, oneDNN's filter gradient may be its reference loop.


class OnEigen(ConvForm):
    """The op as it is, on TensorFlow's own kernel, which has only channels last."""

    def build(self, conv: Convolution) -> tf.Tensor:
        return on_eigen(conv.build().op)[0]

    def replacement(self, op: tf.Operation, described: Convolution) -> tf.Tensor:
        if op.get_attr("data_format") == b"NHWC":
            return on_eigen(op)[0]
        return super().replacement(op, described)


class Small(OnEigen):
    """oneDNN takes some 70 microseconds to start, in which Eigen has finished."""

    name = "small convolutions kept from oneDNN"
    is_minor = True

    def fits(self, conv: Convolution) -> bool:
        if not onednn_enabled() or None in conv.image or conv.dilations != (1, 1):
            return False
        products = conv.products()
        if _is_too_wide(conv) and products > 500_000:  # That is not minor, and has its own forms.
            return False
        patches, weights = products // conv.filter[3], math.prod(conv.filter)
        return products <= 8_000_000 and max(patches, weights) <= 200_000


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
            return padded_apart(conv, self)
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


class FewChannels(OnEigen):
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


class LongStrides(OnEigen):
    name = "image gradients with long strides kept from oneDNN"

    def fits(self, conv: Convolution) -> bool:
        return (
            onednn_enabled()
            and conv.result == "image"
            and conv.dilations == (1, 1)
            and math.prod(conv.strides) >= 9
            and math.prod(conv.filter) <= 50_000  # With more, Eigen may be ten times slower.
        )


class PaddedApart(ConvForm):
    """oneDNN's gradients take no explicit padding, and are slow with very much of any kind."""

    name = "padding apart from convolutions"

    def fits(self, conv: Convolution) -> bool:
        if not onednn_enabled() or conv.result == "output" or conv.padding == "VALID":
            return False
        zeros = max(conv.typical().zeros(1))
        return conv.padding != "SAME" or (conv.result == "filter" and zeros > _WIDEST_PADDING)

    def build(self, conv: Convolution) -> tf.Tensor:
        return padded_apart(conv, None)


def _is_too_wide(conv: Convolution) -> bool:
    return onednn_enabled() and conv.result == "filter" and conv.filter[1] > WIDEST_FILTER
