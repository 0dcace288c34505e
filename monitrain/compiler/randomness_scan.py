"""Finding the ops that hold a random generator, inside functions too."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from monitrain._tf.graph import function_def
from monitrain._tf.rewiring import callees, is_call

RANDOM_OPS = frozenset(
    {
        "RandomUniform",
        "RandomUniformInt",
        "RandomStandardNormal",
        "TruncatedNormal",
        "ParameterizedTruncatedNormal",
        "RandomShuffle",
        "RandomCrop",
        "Multinomial",
        "RandomGamma",
        "RandomPoisson",
        "RandomPoissonV2",
        "SampleDistortedBoundingBox",
        "SampleDistortedBoundingBoxV2",
        "UniformCandidateSampler",
        "LogUniformCandidateSampler",
        "FixedUnigramCandidateSampler",
        "LearnedUnigramCandidateSampler",
        "ThreadUnsafeUnigramCandidateSampler",
        "FractionalAvgPool",
        "FractionalMaxPool",
        "CudnnRNN",
        "CudnnRNNV2",
        "CudnnRNNV3",
    }
)


def is_random(node: Any) -> bool:
    """Whether each run of this `NodeDef` moves a generator inside its kernel on."""
    if node.op.startswith("CudnnRNN") and not node.attr["dropout"].f:
        return False
    return node.op in RANDOM_OPS


def nodes_within(graph: tf.Graph, node: Any) -> Iterator[tuple[str, Any]]:
    """Each `NodeDef` in the branches, loops and calls under `node`, with its function's name."""
    names = callees(graph, node)
    for name in names:
        for inner in function_def(graph, name).node_def:
            yield name, inner
            names += [callee for callee in callees(graph, inner) if callee not in names]


def draws(op: tf.Operation) -> bool:
    """Whether running `op` moves a generator on."""
    if op.type in RANDOM_OPS:
        return is_random(op.node_def)
    return is_call(op) and any(is_random(n) for _, n in nodes_within(op.graph, op.node_def))
