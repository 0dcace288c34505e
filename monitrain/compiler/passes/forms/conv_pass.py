"""`ConvForm`: a faster form of 2-D convolutions, of which 1-D and transposed ones are made too.

A form may turn a convolution into a simpler one, which then gets its own best form.
"""

import abc
import dataclasses
import weakref
from collections.abc import MutableMapping, Sequence
from typing import Any

import tensorflow as tf

from monitrain.compiler.draft import Draft
from monitrain.compiler.passes.base import Pass
from monitrain.compiler.passes.forms.convolution import RESULTS, Convolution
from monitrain.compiler.passes.forms.shapes import batch_size, padded
from monitrain.compiler.step import Shapes

CONV_FORMS: list["ConvForm"] = []  # Filled by the package. The first that fits is used.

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
                # In the op's scope, so that an error still says which layer it is from.
                with draft.beside(op), draft.graph.name_scope(f"{op.name}/"):
                    result = self.replacement(op, conv)
                draft.replace(op, [result])

    def replacement(self, op: tf.Operation, described: Convolution) -> tf.Tensor:
        result = self.build(described.with_inputs_of(op))
        if op.get_attr("data_format") == b"NCHW" and described.result != "filter":
            return tf.transpose(result, [0, 3, 1, 2])
        return result


def best_form(conv: Convolution) -> ConvForm | None:
    return next((form for form in CONV_FORMS if form.fits(conv)), None)


def compute(conv: Convolution, **changes: Any) -> tf.Tensor:
    """The result of `conv` with these changes, in its best form."""
    conv = dataclasses.replace(conv, **changes)
    form = best_form(conv.known())
    return form.build(conv) if form else conv.build()


def padded_apart(conv: Convolution, form: ConvForm | None) -> tf.Tensor:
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
