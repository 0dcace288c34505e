"""The global step: where it is, and which runs move it."""

import functools
from collections.abc import Collection
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain._tf.graph import editing
from monitrain.graph import Fetch, Signature, source_line, upstream, writers

_READS = ("__monitrain_step_reads",)  # Collections under a tuple stay out of saved graphs.


def find_global_step(graph: tf.Graph) -> Any:
    """The step variable or None. Unlike stock, this also finds a resource variable by name."""
    named = (v for v in graph.get_collection("variables") if v.name == "global_step:0")
    return next(iter(graph.get_collection(v1.GraphKeys.GLOBAL_STEP)), next(named, None))


def add_step_reads(graph: tf.Graph) -> None:
    """Add a read of the step behind each op that advances it, which saves a call for each step."""
    step, kept = GlobalStep(graph), graph.get_collection_ref(_READS)
    done = {op for op, _ in kept}
    with editing(graph), graph.name_scope(None), graph.control_dependencies(None):
        for op in step.increments(step.movers):
            if op not in done and graph.is_fetchable(op) and hasattr(step.variable, "read_value"):
                with graph.control_dependencies([op]), graph.name_scope("monitrain_step"):
                    kept.append((op, step.variable.read_value()))


class GlobalStep:
    """Made when the graph is complete. In a graph without one, every run counts as a step."""

    def __init__(self, graph: tf.Graph) -> None:
        self.variable = find_global_step(graph)
        self.tensor = None if self.variable is None else graph.as_graph_element(self.variable)
        self.dtype = int if self.tensor is None else self.tensor.dtype.as_numpy_dtype
        self.read = Signature((), (self.tensor,))
        self.movers = [] if self.variable is None else _movers(self.variable)
        self._reads = dict(graph.get_collection(_READS))
        self.advanced_by = functools.lru_cache(maxsize=256)(self._advanced_by)

    def moved_by(self, ops: Collection[tf.Operation]) -> list[tf.Operation]:
        return [op for op in self.movers if op in ops]

    def read_after(self, ops: Collection[tf.Operation]) -> tf.Tensor | None:
        """A tensor that gives the step after a run of `ops`, and needs no other op to run."""
        moves = self.moved_by(ops)
        return self._reads.get(moves[0]) if len(moves) == 1 else None

    def increments(self, ops: Collection[tf.Operation]) -> list[tf.Operation]:
        """Those of `ops` that add to the step on every run, not under some condition."""
        adds = (op for op in self.moved_by(ops) if op.type.startswith("AssignAdd"))
        return [op for op in adds if op.inputs[0].op.type in ("VarHandleOp", "VariableV2")]

    @staticmethod
    def double_counting(adds: Collection[tf.Operation]) -> str | None:
        """The complaint, if a step with these `increments` would count as several."""
        if len(adds) < 2:
            return None
        places = ", ".join(f"{op.name} ({source_line(op)})" for op in dict.fromkeys(adds))
        return (
            f"One step advances the global step {len(adds)} times: {places}. "
            "Pass global_step to only one of the optimisers."
        )

    def _advanced_by(self, fetches: tuple[Fetch, ...]) -> bool:
        return self.variable is None or bool(self.moved_by(upstream(fetches)))


def _movers(variable: Any) -> list[tf.Operation]:
    """The variable's writers, without those that initialise or restore it."""

    def restores(op: tf.Operation) -> bool:
        source = op.inputs[-1].op
        while source.type == "Identity":
            source = source.inputs[0].op
        return source.type == "RestoreV2" or op is getattr(variable, "initializer", None)

    return [op for op in writers(variable) if not restores(op)]
