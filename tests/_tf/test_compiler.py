import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from monitrain._tf.compiler import (
    Endpoints,
    PreparedRun,
    function_body,
    session_config,
    xla_barrier,
)


@pytest.mark.parametrize("inline", [False, True])
def test_a_prepared_run_goes_inline_when_asked(graph, inline):
    thread = tf.py_func(lambda: np.uint64(threading.get_ident()), [], tf.uint64)
    with tf.Session() as session:
        (ident,) = PreparedRun(session, Endpoints.of([], [thread]), inline=inline).run([])
    assert (ident == threading.get_ident()) == inline


def test_an_inline_run_flushes_subnormals_as_the_pool_does_and_only_meanwhile(graph):
    x = tf.placeholder(tf.float32, [])
    tiny = np.array(1e-30, np.float32)
    product = x * 1e-10
    with tf.Session() as session:
        run = PreparedRun(session, Endpoints.of([x], [product]), inline=True)
        assert run.run([tiny]) == [session.run(product, {x: tiny})] == [0]
    assert tiny * np.float32(1e-10) > 0


def test_the_config_is_the_sessions(graph):
    with tf.Session(config=tf.ConfigProto(operation_timeout_in_ms=7)) as session:
        assert session_config(session).operation_timeout_in_ms == 7


def test_function_bodies_open_at_any_depth(graph):
    inner = tf.function(lambda value: tf.sin(value), autograph=False)
    call = tf.function(lambda value: inner(value), autograph=False)(tf.constant(1.0)).op
    body = function_body(call, "f")
    (nested,) = [op for op in body.get_operations() if op.type == "PartitionedCall"]
    assert len(body.inputs) == len(body.outputs) == 1
    assert "Sin" in {op.type for op in function_body(nested, "f").get_operations()}


def test_the_barrier_compiles_and_changes_nothing(graph):
    function = tf.function(lambda a, b: xla_barrier(a, b), autograph=False, jit_compile=True)
    with tf.Session() as session:
        assert session.run(function(tf.constant(1.5), tf.constant(2))) == [1.5, 2]
