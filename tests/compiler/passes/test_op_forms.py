import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from monitrain._tf.runtime import onednn_enabled
from monitrain.compiler.passes import forms
from tests.compiler.passes.comparing import compare


@pytest.mark.skipif(not onednn_enabled(), reason="there is nothing to avoid")
@pytest.mark.parametrize(
    ("function", "shapes", "kernel"),
    [
        (tf.matmul, [(300, 3, 4), (300, 4, 4)], "BatchMatMulV2"),
        (
            lambda x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "SAME"),
            [(2, 1, 50, 4), (1, 31, 4, 1)],
            "DepthwiseConv2dNativeBackpropFilter",
        ),
        (
            lambda x, w: tf.nn.conv3d(x, w, [1] * 5, "SAME"),
            [(1, 2, 2, 20, 2), (1, 2, 15, 2, 2)],
            "Conv3DBackpropFilterV2",
        ),
    ],
)
def test_ops_are_kept_from_onednn(function, shapes, kernel):
    names, ran = compare(function, *shapes, unknown=[0])
    assert names in ({forms.TinyProducts.name}, {forms.WideFilters.name})
    assert [kind for kind in ran if kind.startswith("_Mkl") and kernel in kind] == []


@pytest.mark.skipif(not onednn_enabled(), reason="there is nothing to avoid")
@pytest.mark.parametrize("training", [True, False])
def test_small_normalisation_and_pools_are_kept_from_onednn(training):
    def function(x, scale, offset):
        moments = () if training else (tf.fill([4], 0.1), tf.fill([4], 2.0))
        x = tf.nn.fused_batch_norm(x, scale, offset, *moments, is_training=training)[0]
        return tf.nn.avg_pool2d(tf.nn.max_pool2d(x, 2, 2, "SAME"), 2, 1, "SAME")

    _, ran = compare(function, (3, 9, 9, 4), (4,), (4,), unknown=[0])
    assert [kind for kind in ran if kind.startswith("_Mkl")] == ["_MklNativeAvgPoolGrad"]


@pytest.mark.parametrize("kind", ["FusedBatchNormV3", "FusedBatchNormGradV3"])
def test_batch_norm_and_its_gradient_may_have_different_kernels(kind):
    class OneOfThem(forms.SmallLayers):
        op_types = (kind,)

    def function(x, scale, offset):
        return tf.nn.relu(tf.nn.fused_batch_norm(3 * x, scale, offset)[0])

    names, _ = compare(function, (3, 2, 2, 4), (4,), (4,), only=[OneOfThem()])
    assert bool(names) == onednn_enabled()


@pytest.mark.parametrize(("radius", "beta"), [(4, 0.75), (2, 0.5), (30, 0.6)])
def test_lrn(radius, beta):
    _, ran = compare(lambda x: tf.nn.lrn(x, radius, 2, 0.1, beta), (4, 12, 12, 20), unknown=[0])
    assert not {"LRN", "LRNGrad"} & set(ran)


@pytest.mark.parametrize(("size", "padding"), [(2, "VALID"), (3, "SAME")])
def test_relu_and_bias_before_a_pool(size, padding):
    def function(x, bias):
        ties = x + tf.stop_gradient(tf.round(x) - x)
        return tf.nn.max_pool2d(tf.nn.relu(tf.nn.bias_add(ties, bias)), size, 2, padding)

    names, _ = compare(function, (32, 21, 21, 8), (8,), unknown=[0])
    assert names == {forms.PooledRelu.name}


def test_a_relu_with_other_users_is_left_alone():
    def function(x):
        activated = tf.nn.relu(x)
        return tf.nn.max_pool2d(activated, 2, 2, "VALID") + tf.reduce_mean(activated)

    assert compare(function, (32, 21, 21, 8))[0] == set()


@pytest.mark.parametrize("resize", [tf.image.resize_bilinear, tf.image.resize_bicubic])
@pytest.mark.parametrize(
    ("option", "channels"), [(None, 3), ("align_corners", 16), ("half_pixel_centers", 3)]
)
def test_resizing(resize, option, channels):
    options = {option: True} if option else {}
    _, ran = compare(lambda x: resize(x, [37, 12], **options), (40, 9, 20, channels), unknown=[0])
    assert not [kind for kind in ran if kind.startswith("Resize") and kind.endswith("Grad")]


@pytest.mark.parametrize(
    "index", [np.s_[:, 3:-2], np.s_[1:, ..., -30:99], np.s_[..., -999:90, 1:], np.s_[:-1]]
)
@pytest.mark.parametrize("unknown", [[], [0]])
def test_slices(index, unknown):
    _, ran = compare(lambda x: x[index], (20, 100, 32), unknown=unknown)
    assert "StridedSliceGrad" not in ran


def test_a_slice_whose_start_is_computed():
    def function(x):
        start = tf.argmax(x[0, :5, 0], output_type=tf.int32)
        return tf.ensure_shape(x[:, start : start + 90], [20, 90, 32])

    assert compare(function, (20, 100, 32))[0] == {forms.SlicePadding.name}


@pytest.mark.skipif(not onednn_enabled(), reason="Eigen does not copy the matrix")
def test_a_wide_dense_layer():
    names, _ = compare(tf.matmul, (20, 1300), (1300, 1000))
    assert names == {forms.TransposedWeights.name}


@pytest.mark.parametrize(
    ("function", "rewritten"),
    [
        (lambda x, bias: tf.tanh(x + bias), True),
        (lambda x, bias: tf.reduce_mean(x, [0, -2]) * bias, True),
        (lambda x, bias: tf.reduce_sum(x, [1, 0], keepdims=True) * bias, True),
        (lambda x, bias: tf.reduce_sum(x, 1) * bias, False),
    ],
)
def test_sums_of_columns(function, rewritten):
    names, _ = compare(function, (2, 4000, 256), (256,), unknown=[0])
    assert (forms.ColumnSums.name in names) == rewritten
