import pytest
import tensorflow.compat.v1 as tf

import monitrain as mt


def test_none_may_be_fed_only_where_the_run_does_not_read_it():
    with tf.Graph().as_default(), mt.Session() as session:
        x, labels = tf.placeholder(tf.float32), tf.placeholder(tf.float32)
        loss = x - labels
        assert session.run(x + 1, {x: 1, labels: None}) == 2
        for fetch in (loss, labels):
            with pytest.raises(mt.FeedValueError, match="not a number"):
                session.run(fetch, {x: 1, labels: None})
