"""The places a random op can be in. Each takes `draw()` and gives rows of its values."""

import contextlib

import tensorflow as tf

v1 = tf.compat.v1


@contextlib.contextmanager
def control_flow(version):
    was_v2 = v1.control_flow_v2_enabled()
    switch = {True: v1.enable_control_flow_v2, False: v1.disable_control_flow_v2}
    switch[version == 2]()
    try:
        yield
    finally:
        switch[was_v2]()


def true():
    return v1.placeholder_with_default(True, [])


def plain(draw):
    return tf.stack([draw(), draw()])


def cond(draw):
    return tf.stack([tf.cond(true(), draw, draw), tf.cond(~true(), draw, draw)])


def case(draw):
    return tf.stack([tf.switch_case(tf.cast(true(), tf.int32), [draw, draw]) for _ in range(2)])


def loop(draw):
    return tf.map_fn(lambda _: tf.cast(draw(), tf.float64), tf.zeros(3, tf.float64))


def nested_loops(draw):
    return loop(lambda: loop(draw))


def loop_after_loop(draw):
    rows = loop(draw)
    return tf.concat([rows, tf.map_fn(lambda _: tf.cast(draw(), tf.float64), rows)], 0)


def cond_in_loop(draw):
    return loop(lambda: cond(draw))


def loop_in_cond(draw):
    return cond(lambda: loop(draw))


def function(draw):
    return plain(tf.function(draw, autograph=False))


def function_in_loop(draw):
    return loop(lambda: function(draw))


def loop_in_function(draw):
    return function(lambda: loop(draw))


def compiled_function(draw):
    return plain(tf.function(draw, autograph=False, jit_compile=True))


PLACES = [
    plain,
    cond,
    case,
    loop,
    nested_loops,
    loop_after_loop,
    cond_in_loop,
    loop_in_cond,
    function,
    function_in_loop,
    loop_in_function,
]
