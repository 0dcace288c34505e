"""A run's ops in an order in which each v1 loop comes as a whole."""

import graphlib
from collections.abc import Iterable

import tensorflow as tf

from monitrain.graph import EXITS, MERGES, SWITCHES, Fetch, Frames, predecessors


def in_units(ops: Iterable[tf.Operation]) -> list[list[tf.Operation]]:
    """Each op outside loops alone, and the ops of each outermost loop together, in run order."""
    frames = Frames()
    keys = {op: _outermost_frame(op, frames) or op for op in ops}
    units: dict[object, list[tf.Operation]] = {}
    order: graphlib.TopologicalSorter[object] = graphlib.TopologicalSorter()
    for op, key in keys.items():
        units.setdefault(key, []).append(op)
        order.add(key, *(k for other in predecessors(op) if (k := keys.get(other, key)) != key))
    return [units[key] for key in order.static_order()]


def in_loops(units: Iterable[list[tf.Operation]]) -> set[tf.Operation]:
    return {op for unit in units if len(unit) > 1 for op in unit}


def in_branches(units: Iterable[list[tf.Operation]]) -> set[Fetch]:
    """The ops and tensors that are there only if some branch of a v1 cond is taken."""
    branches: dict[Fetch, frozenset[tuple[tf.Tensor, int]]] = {}
    for unit in units:
        parts = (part for op in unit for part in (*op.inputs, *op.control_inputs))
        before = [branches.get(part, frozenset()) for part in parts]
        join = (
            frozenset.intersection if len(unit) == 1 and unit[0].type in MERGES else frozenset.union
        )
        inside = join(*before) if before else frozenset()
        for op in unit:
            branches[op] = inside
            for side, tensor in enumerate(op.outputs):
                is_choice = len(unit) == 1 and op.type in SWITCHES
                branches[tensor] = inside | {(op.inputs[1], side)} if is_choice else inside
    return {part for part, inside in branches.items() if inside}


def _outermost_frame(op: tf.Operation, frames: Frames) -> bytes | None:
    name, enter = None, frames.enter_of(op.inputs[0].op if op.type in EXITS else op)
    while enter is not None:
        name, enter = enter.get_attr("frame_name"), frames.enter_of(enter.inputs[0].op)
    return name
