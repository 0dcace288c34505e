import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import monitrain as mt
from monitrain._tf.runtime import onednn_enabled
from monitrain.compiler.passes import forms
from monitrain.compiler.passes.forms.convolution import Convolution
from tests.compiler.passes.comparing import compare
from tests.compiler.test_passes import control_flow, repeated

pytestmark = pytest.mark.skipif(not onednn_enabled(), reason="stock needs oneDNN for some of these")


def conv(strides=1, padding="SAME", **more):
    return lambda x, w: tf.nn.conv2d(x, w, strides, padding, **more)


def transposed(x, w):
    return tf.nn.conv2d_transpose(x, w, [tf.shape(x)[0], 14, 14, 3], 2)


def penalty(x, w):
    return tf.gradients(tf.tanh(conv([1, 4])(x, w * 0.1)), x)[0]


EXPLICIT = [(0, 0), (2, 0), (1, 3), (0, 0)]
NCHW = conv([1, 2], data_format="NCHW")
CASES = {
    "text": (conv(1, "VALID"), (4, 20, 32, 1), (3, 32, 1, 16), [0, 1], [forms.Folded]),
    "tall": (conv([2, 1]), (4, 99, 1, 8), (17, 1, 8, 8), [1], [forms.Folded]),
    "audio": (conv([1, 4]), (2, 1, 999, 1), (1, 25, 1, 9), [0, 2], [forms.Phases, forms.Blocks]),
    "wide": (conv(), (2, 1, 99, 8), (1, 31, 8, 8), [2], [forms.Pieces]),
    "penalty": (penalty, (20, 1, 999, 2), (1, 25, 2, 9), [0], [forms.Phases, forms.Blocks]),
    "speech": (conv(2), (1, 12, 40, 1), (5, 31, 1, 8), [1], [forms.Phases, forms.FewChannels]),
    "channels first": (NCHW, (40, 1, 1, 600), (1, 21, 1, 9), [0], [forms.Phases, forms.Blocks]),
    "decoder": (transposed, (90, 7, 7, 16), (4, 4, 3, 16), [0], [forms.FewChannels]),
    "small image": (conv(2), (2, 5, 4, 256), (3, 3, 256, 900), [0], [forms.Patches]),
    "explicit": (conv(1, EXPLICIT), (2, 9, 9, 8), (3, 3, 8, 8), [1, 2], [forms.PaddedApart]),
    "dilated": (conv(dilations=[1, 40]), (2, 1, 300, 8), (1, 3, 8, 8), [2], [forms.PaddedApart]),
    "small": (conv(2), (4, 9, 9, 3), (3, 3, 3, 8), [0], [forms.Small]),
    "1x1": (conv(), (2, 9, 9, 8), (1, 1, 8, 4), [0, 1], [forms.Pointwise]),
    "dense": (conv(1, "VALID"), (16, 2, 2, 400), (2, 2, 400, 800), [], [forms.Folded]),
    "strides": (conv(3), (2, 20, 20, 8), (2, 5, 8, 8), [1], [forms.LongStrides]),
    "ordinary": (conv(), (8, 16, 16, 16), (3, 3, 16, 16), [0], []),
    "groups": (conv(), (2, 1, 200, 16), (1, 15, 8, 16), [], []),
}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_convolution_gets_its_form(case):
    function, image, kernel, unknown, expected = CASES[case]
    names, _ = compare(function, image, kernel, unknown=unknown)
    assert names == {form.name for form in expected}


def test_a_few_channel_gradient_stays_off_onednn():
    _, ran = compare(transposed, (90, 7, 7, 16), (4, 4, 3, 16))
    assert "_MklNativeConv2D" in ran
    assert "Conv2DBackpropInput" in ran
    assert "_MklNativeConv2DBackpropInput" not in ran


@pytest.mark.parametrize("place", ["loop", "taken branch", "other branch"])
def test_forms_work_in_v1_control_flow(place):
    def function(x, w):
        def layer(h):
            return tf.tanh(tf.nn.conv2d(tf.nn.conv2d(h, w / 9, 1, "SAME")[..., :1], w, 1, "SAME"))

        def same_shape(h):
            return tf.ensure_shape(layer(h)[..., :1], x.shape)

        if place == "loop":
            return repeated(same_shape, x)
        is_taken = tf.equal(tf.reduce_max(x) > 0, place == "taken branch")
        return tf.cond(is_taken, lambda: same_shape(x), lambda: x * tf.reduce_sum(w))

    with control_flow(v2=False):
        names, _ = compare(function, (24, 3, 100, 1), (2, 15, 1, 9), unknown=[0])
    assert {forms.Pieces.name, forms.FewChannels.name} <= names


@pytest.mark.parametrize("source", ["frames", "tiles", "iterator"])
def test_a_batch_that_only_looks_small_stays_on_onednn(source):
    def function(x, w):
        if source == "frames":
            images = tf.reshape(x, [-1, 16, 16, 8])
        elif source == "tiles":
            images = tf.tile(x[:, 0], [32, 1, 1, 1])
        else:
            data = tf.data.Dataset.from_tensors(tf.ones([16, 16, 8])).repeat().batch(64)
            images = tf.data.make_one_shot_iterator(data).get_next() * tf.reduce_mean(x)
        return conv()(images, w)

    names, _ = compare(function, (2, 32, 16, 16, 8), (3, 3, 8, 16), unknown=[0])
    assert names == set()


@pytest.mark.parametrize("kernel", [(3, 3, 1, 32), (1, 15, 1, 32), (3, 3, 512, 512)])
def test_an_error_still_names_the_layer(graph, kernel):
    x = tf.placeholder(tf.float32, [None, 1, 4, kernel[3]])
    fixed_batch = [900 if kernel[1] == 15 else 2, 1, 8, kernel[2]]
    result = tf.nn.conv2d_transpose(x, tf.ones(kernel), fixed_batch, [1, 2], name="decoder")
    with mt.Session() as session, pytest.raises(tf.errors.InvalidArgumentError, match="decoder/"):
        session.run(result, {x: np.ones([3, 1, 4, kernel[3]], np.float32)})


@st.composite
def convolutions(draw):
    """A form, and a convolution that it can compute, whether or not it is the faster there."""
    form = draw(st.sampled_from(forms.CONV_FORMS))

    def pair(least, most):
        return [draw(st.integers(least, most)) for _ in range(2)]

    size, strides, dilations, spare = pair(1, 4), pair(1, 3), pair(1, 2), pair(0, 7)
    padding = draw(st.sampled_from(["SAME", "VALID", [(0, 0), pair(0, 2), pair(0, 2), (0, 0)]]))
    if isinstance(form, forms.Pieces | forms.Phases):
        size[1] += draw(st.sampled_from([14, 27]))
    if isinstance(
        form, forms.Blocks | forms.FewChannels | forms.Folded | forms.Phases
    ) or strides != [1, 1]:
        dilations = [1, 1]
    if isinstance(form, forms.Small | forms.LongStrides) or not isinstance(padding, str):
        dilations = [1, 1]  # Eigen's gradients have no others.
    if isinstance(form, forms.Blocks):
        size[0], spare[0], padding = 1, 0, draw(st.sampled_from(["SAME", "VALID"]))
    if isinstance(form, forms.Folded):
        spare[1], padding = 0, "VALID"
    if isinstance(form, forms.Pointwise):
        size, strides, padding = [1, 1], [1, 1], "SAME"
    image = [(k - 1) * d + 1 + more for k, d, more in zip(size, dilations, spare, strict=True)]
    channels = pair(1, 3)
    unknown = [0] if isinstance(form, forms.Patches | forms.Folded) else [0, 2]
    function = conv(strides, padding, dilations=dilations)
    shapes = (2, *image, channels[0]), (*size, *channels)
    return form, function, shapes, draw(st.sampled_from([[], unknown]))


@settings(max_examples=60)
@given(convolutions())
def test_each_form_is_right_for_any_geometry(case):
    form, function, shapes, unknown = case
    only = {
        forms.Phases: "filter",
        forms.Pieces: "filter",
        forms.Blocks: "image",
        forms.FewChannels: "image",
    }

    class Forced(type(form)):
        def wants(self, op, shapes):
            result = Convolution.describe(op).result
            return only.get(type(form), result) == result

    names, _ = compare(function, *shapes, unknown=unknown, only=[Forced()])
    assert names == {form.name}
