"""A run's ops in an order in which each v1 loop comes as a whole."""

import graphlib
from collections.abc import Iterable

import tensorflow as tf

from monitrain.graph import ENTERS, EXITS, Frames, in_run_order, predecessors


def in_units(ops: Iterable[tf.Operation]) -> list[list[tf.Operation]]:
    """Each op outside loops alone, and the ops of each outermost loop together, in run order."""
    ops, frames = list(ops), Frames()
    if not any(op.type in ENTERS for op in ops):
        return [[op] for op in in_run_order(ops)]
    keys = {op: _outermost_frame(op, frames) or op for op in ops}
    units: dict[object, list[tf.Operation]] = {}
    order: graphlib.TopologicalSorter[object] = graphlib.TopologicalSorter()
    for op, key in keys.items():
        units.setdefault(key, []).append(op)
        order.add(key, *(k for other in predecessors(op) if (k := keys.get(other, key)) != key))
    return [units[key] for key in order.static_order()]


def in_loops(units: Iterable[list[tf.Operation]]) -> set[tf.Operation]:
    return {op for unit in units if len(unit) > 1 for op in unit}


def _outermost_frame(op: tf.Operation, frames: Frames) -> bytes | None:
    name, enter = None, frames.enter_of(op.inputs[0].op if op.type in EXITS else op)
    while enter is not None:
        name, enter = enter.get_attr("frame_name"), frames.enter_of(enter.inputs[0].op)
    return name
