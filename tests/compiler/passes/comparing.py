"""Running a function and its gradients with the passes and without."""

import contextlib
import logging
from unittest import mock

import numpy as np
import tensorflow.compat.v1 as tf

from monitrain.compiler import passes
from monitrain.compiler.passes import forms
from monitrain.compiler.runner import Runner
from monitrain.graph import Signature

TRACE = tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE)


@contextlib.contextmanager
def tensorflow_1_shapes():
    """Sizes are then `Dimension`s, which look like integers but are not."""
    tf.disable_v2_tensorshape()
    try:
        yield
    finally:
        tf.enable_v2_tensorshape()


@tensorflow_1_shapes()
def compare(function, *shapes, unknown=(), only=None):
    """Assert that values and gradients are stock's. Returns the passes' names and the ops that ran.

    `unknown` lists the axes of the first argument that the graph is not to know.
    """
    random = np.random.default_rng(0)
    with tf.Graph().as_default() as graph, tf.Session() as session:
        first = [None if axis in unknown else size for axis, size in enumerate(shapes[0])]
        feeds = [tf.placeholder(tf.float32, shape) for shape in (first, *shapes[1:])]
        values = [random.standard_normal(shape, np.float32) for shape in shapes]
        result = function(*feeds)
        weights = tf.random.stateless_normal(tf.shape(result), [1, 2])
        weights.set_shape(result.shape)
        fetches = [result, *tf.gradients(result, feeds, weights)]
        signature, metadata = Signature(tuple(feeds), tuple(fetches)), tf.RunMetadata()
        graph.finalize()
        with (
            mock.patch.object(passes, "PASSES", only or forms.FORMS),
            mock.patch.object(logging.getLogger("monitrain"), "warning") as warning,
        ):
            ours = Runner(session).run(signature, values, TRACE, metadata)
            fed = dict(zip(feeds, shapes, strict=True))
            names = passes.names([signature], fed, tf.ConfigProto())
        assert not warning.call_args_list
        expected = session.run(fetches, dict(zip(feeds, values, strict=True)))
    for value, wanted in zip(ours, expected, strict=True):
        assert value.shape == wanted.shape
        np.testing.assert_allclose(
            value, wanted, rtol=0, atol=2e-5 * np.abs(wanted).max(initial=0.01)
        )
    nodes = metadata.step_stats.dev_stats[0].node_stats
    assert any("monitrain_private" in node.node_name for node in nodes) == bool(names)
    return set(names), [node.timeline_label.split(" = ")[-1].split("(")[0] for node in nodes]
