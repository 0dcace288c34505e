import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from monitrain.compiler.runner import Runner
from monitrain.graph import Signature
from tests.compiler.passes.comparing import TRACE, tensorflow_1_shapes


@pytest.mark.parametrize(
    ("rows", "use_resource", "watched", "rewritten"),
    [
        (10_000, False, False, True),
        (100, False, False, False),
        (10_000, True, False, False),
        (10_000, False, True, False),
    ],
)
@tensorflow_1_shapes()
def test_the_table_and_its_moments_are_stocks(rows, use_resource, watched, rewritten, caplog):
    random = np.random.default_rng(0)
    with tf.Graph().as_default(), tf.Session() as ours, tf.Session() as stock:
        table = tf.Variable(
            random.standard_normal([rows, 64], np.float32), use_resource=use_resource
        )
        ids = tf.placeholder(tf.int64, [None, 3])
        loss = tf.reduce_sum(tf.sin(tf.gather(table, ids)))
        train = tf.train.AdamOptimizer(0.1).minimize(loss, tf.train.create_global_step())
        roots = [op.outputs[0] for op in ours.graph.get_operations() if op.type == "Sqrt"]
        signature = Signature((ids,), (train, *map(tf.norm, roots if watched else [])))
        runner, metadata = Runner(ours), tf.RunMetadata()
        for session in (ours, stock):
            session.run(tf.global_variables_initializer())
        for batch in random.integers(0, 40, [5, 8, 3]):  # Some rows come twice, and some never.
            runner.run(signature, [batch], TRACE, metadata)
            stock.run(train, {ids: batch})
        found, expected = (session.run(tf.global_variables()) for session in (ours, stock))
    for value, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(value, wanted, rtol=1e-4, atol=1e-5)
    ran = " ".join(node.timeline_label for node in metadata.step_stats.dev_stats[0].node_stats)
    assert ("= ApplyAdam(" in ran) == rewritten
    assert ("ScatterAdd(" in ran) != rewritten
    assert "Running the ops as written" not in caplog.text
