"""Tells the seeds that TensorFlow chose from those that the user chose.

With a graph seed, the unseeded ops of each graph and function get the op seeds 0, 1, 2 and so on.
They look as if the user had written `seed=1`, so the moment of each choice is noted.
"""

import weakref
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import random_seed

# For each graph and automatic seed, how many ops the graph had when the seed was chosen.
_chosen_at = weakref.WeakKeyDictionary[Any, dict[int, int]]()


class _NotingCounters(weakref.WeakKeyDictionary[Any, int]):
    """TensorFlow's seed counter for each graph. It counts as before."""

    def __setitem__(self, graph: Any, count: int) -> None:
        _chosen_at.setdefault(graph, {})[count - 1] = graph.version
        super().__setitem__(graph, count)


random_seed._graph_to_seed_dict.__class__ = _NotingCounters


def automatically_seeded(graph: tf.Graph | None) -> set[str]:
    """The names of the ops in a graph or traced function that were given no seed of their own."""
    if graph is None:
        return set()
    noted = _chosen_at.get(graph, {})
    by_seed: dict[int, list[tf.Operation]] = {}
    for op in graph.get_operations():
        if any(attr.name == "seed2" for attr in op.op_def.attr):
            by_seed.setdefault(op.get_attr("seed2"), []).append(op)
    names = set()
    for seed in range(random_seed._graph_to_seed_dict.get(graph, 0)):
        ops = by_seed.get(seed, [])
        if seed in noted:
            names.update([op.name for op in ops if op._id > noted[seed]][:1])
        elif len(ops) == 1:  # Traced before this module was imported.
            names.add(ops[0].name)
    return names
