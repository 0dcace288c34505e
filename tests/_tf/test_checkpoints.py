import tensorflow as tf

from monitrain._tf.checkpoints import pads_step, partition, reshapes

v1 = tf.compat.v1


def test_saver_options(graph):
    v1.get_variable("w", [2])
    savers = v1.train.Saver(reshape=True), v1.train.Saver(pad_step_number=True)
    assert [(reshapes(s), pads_step(s)) for s in savers] == [(True, False), (False, True)]


def test_partition(graph):
    assert partition(v1.get_variable("whole", [2])) is None
    _, second = v1.get_variable("w", [5, 2], partitioner=v1.fixed_size_partitioner(2))
    part = partition(second)
    assert (part.full_name, part.full_shape) == ("w", [5, 2])
    assert (part.var_offset, part.var_shape) == ([3, 0], [2, 2])
