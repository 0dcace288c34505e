"""Each op that may run under XLA gives what its CPU kernel gives."""

import functools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from monitrain.compiler.backends.xla.flatten import FlatStep
from monitrain.compiler.backends.xla.ops import ALLOWED
from monitrain.compiler.backends.xla.translate import tensor_of, translate
from monitrain.compiler.step import Step
from monitrain.graph import Signature, op_types, upstream
from tests.compiler import op_cases

GROUPS = {
    "float32": functools.partial(op_cases.on_floats, dtype=np.float32),
    "float64": functools.partial(op_cases.on_floats, dtype=np.float64),
    "int32": functools.partial(op_cases.on_integers, dtype=np.int32),
    "int64": functools.partial(op_cases.on_integers, dtype=np.int64),
    "exact multiples": op_cases.exact_multiples,
    "shapes": op_cases.on_shapes,
    "control flow": op_cases.on_control_flow,
    "variables": functools.partial(op_cases.on_variables, resource=True),
    "reference variables": functools.partial(op_cases.on_variables, resource=False),
    "embeddings": op_cases.on_embeddings,
    "batch norm": op_cases.on_batch_norm,
}


def handle_for(op):
    """A reference variable's stand-in starts from the same value."""
    if op.type == "VarHandleOp":
        return op.outputs[0]
    (variable,) = (variable for variable in tf.global_variables() if variable.op is op)
    return tf.Variable(variable.initial_value, use_resource=True).handle


def compiled(groups, feeds):
    """For each group of fetches, whether its checks pass and its values, all in one function."""
    flats = [FlatStep(Step((Signature(tuple(feeds), tuple(group)),), {})) for group in groups]
    assert [finding for flat in flats for finding in flat.findings] == []
    handles = {op: handle_for(op) for flat in flats for op in flat.variables}

    def function(*arguments):
        given, results = dict(zip(map(id, feeds), arguments, strict=True)), []
        for flat in flats:
            tensors = {value: given[id(value.tensor)] for value in flat.feeds[0]}
            tensors |= {value: handles[op] for op, value in flat.variables.items()}
            passed = translate(flat.nodes, tensors)
            results.append((passed, [tensor_of(v, tensors) for v in flat.fetched.values()]))
        return results

    return tf.function(function, autograph=False, jit_compile=True)(*feeds)


def differences(tensor, plain, ours, fed):
    if plain.shape != ours.shape:
        return [f"{tensor.name}: shape {ours.shape}, not {plain.shape}"]
    same = plain == ours
    if tensor.dtype.is_floating and tensor.op.type not in ("Floor", "Ceil", "Round", "FloorDiv"):
        same = np.isclose(ours, plain, rtol=1e-5, atol=1e-6, equal_nan=True)
    elif tensor.dtype.is_floating:
        same |= np.isnan(plain) & np.isnan(ours)
    sources = upstream([tensor])
    inputs = [v for t, v in fed.items() if t.op in sources and v.shape[:1] == plain.shape[:1] != ()]
    return [
        f"{tensor.name}{[v[index[0]].tolist() for v in inputs]}: {ours[index]}, not {plain[index]}"
        for index in map(tuple, np.argwhere(~np.asarray(same))[:4])
    ]


@pytest.mark.parametrize("group", GROUPS)
def test_xla_gives_what_the_cpu_kernels_give(graph, group):
    fed = op_cases.Inputs()
    tensors = list(dict.fromkeys(GROUPS[group](fed)))
    (under_xla,) = compiled([tensors], list(fed.feeds))
    results = []
    with tf.Session() as session:
        for fetches in (tensors, under_xla):
            session.run(tf.global_variables_initializer())
            results.append(session.run(fetches, fed.feeds))
    plain, (passed, ours) = results
    found = [
        line
        for compared in zip(tensors, plain, ours, strict=True)
        for line in differences(*compared, fed.feeds)
    ]
    assert not found, "\n".join(found)
    assert passed


def test_every_allowed_op_is_compared(graph):
    fed = op_cases.Inputs()
    tensors = [tensor for cases in GROUPS.values() for tensor in cases(fed)]
    assert ALLOWED - set(op_types(upstream(tensors))) == set()


def test_an_input_that_the_kernels_refuse_or_leave_undefined_fails_a_check(graph):
    fed = op_cases.Inputs()
    fetches = list(op_cases.refused(fed))
    checks = [passed for passed, _ in compiled([[fetch] for fetch in fetches], list(fed.feeds))]
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        passed = session.run(checks, fed.feeds)
    assert [fetch.name for fetch, ok in zip(fetches, passed, strict=True) if ok] == []
