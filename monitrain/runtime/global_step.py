"""The global step: where it is, which ops move it, and by how much."""

import functools
from collections.abc import Collection
from typing import Any

import tensorflow as tf
from tensorflow.compat import v1

from monitrain._tf.graph import editing
from monitrain.graph import (
    VARIABLES,
    Fetch,
    Signature,
    is_write,
    name_and_line,
    upstream,
    variable_ops,
    variable_parts,
    writers,
)

_READS = ("__monitrain_step_reads",)  # Collections under a tuple stay out of saved graphs.
_COPIES = ("Identity", "ReadVariableOp", "Cast")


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
    """Made when the graph is complete. In a graph without one, every run counts as a step.

    Attributes:
        movers: The ops that write to the variable, other than to initialise or restore it.
    """

    def __init__(self, graph: tf.Graph) -> None:
        self._graph = graph
        self.variable = find_global_step(graph)
        self.tensor = None if self.variable is None else graph.as_graph_element(self.variable)
        self.dtype = int if self.tensor is None else self.tensor.dtype.as_numpy_dtype
        self.read = Signature((), (self.tensor,))
        self.movers = [] if self.variable is None else _movers(self.variable)
        self._reads = dict(graph.get_collection(_READS))
        self.advance_of = functools.lru_cache(maxsize=256)(self._advance_of)

    def moved_by(self, ops: Collection[tf.Operation]) -> list[tf.Operation]:
        return [op for op in self.movers if op in ops]

    @functools.cached_property
    def moves_in_background(self) -> bool:
        """Whether a queue runner advances it, as that of a `SyncReplicasOptimizer` does."""
        runners = self._graph.get_collection(v1.GraphKeys.QUEUE_RUNNERS)
        targets = [op for runner in runners for op in runner.enqueue_ops]
        # Such a runner may be known only to a hook, but the step then goes into a queue.
        targets += [op for op in self._graph.get_operations() if op.type.startswith("QueueEnqueue")]
        return bool(self.moved_by(upstream(t for t in targets if isinstance(t, Fetch))))

    def read_after(self, ops: Collection[tf.Operation]) -> tf.Tensor | None:
        """A tensor that gives the step after a run of `ops`, and needs no other op to run."""
        moves = self.moved_by(ops)
        return self._reads.get(moves[0]) if len(moves) == 1 else None

    def increments(self, ops: Collection[tf.Operation]) -> list[tf.Operation]:
        """Those of `ops` that add to the step on every run, not under some condition."""
        return [op for op in self.moved_by(ops) if self._added_by(op) is not None]

    def fixed_advance(self, moves: Collection[tf.Operation]) -> int | None:
        """What these movers add to the step together, or None if that depends on the run."""
        amounts = [_constant(added) for added in map(self._added_by, moves)]
        return None if None in amounts else sum(filter(None, amounts))

    def double_counting(self, adds: Collection[tf.Operation]) -> str | None:
        """The complaint, if a step with these `increments` would count as several."""
        # The copies of a mirrored variable each have an increment of their own.
        if len(adds) <= len(variable_ops(self.variable)):
            return None
        places = ", ".join(map(name_and_line, dict.fromkeys(adds)))
        return (
            f"One step advances the global step {len(adds)} times: {places}. "
            "Pass global_step to only one of the optimisers, and do not also assign it."
        )

    def _advance_of(self, fetches: tuple[Fetch, ...]) -> int | None:
        if self.variable is None:
            return 1
        ops = upstream(fetches)
        if moves := self.moved_by(ops):
            return self.fixed_advance(moves) if len(moves) == 1 else None
        waits = any(op.type.startswith("QueueDequeue") for op in ops)
        return None if waits and self.moves_in_background else 0

    def _added_by(self, op: tf.Operation) -> tf.Tensor | None:
        """The `n` of `step.assign_add(n)` or `step.assign(step + n)`, outside any cond or loop."""
        if not is_write(op.type) or len(op.inputs) != 2 or op.inputs[0].op.type not in VARIABLES:
            return None
        value = op.inputs[1]
        if op.type.startswith("AssignAdd"):
            return value
        total = _origin(value)
        if op.type in ("Assign", "AssignVariableOp") and total.type in ("Add", "AddV2"):
            for old, added in (total.inputs, reversed(total.inputs)):
                if _origin(old) is op.inputs[0].op:
                    return added
        return None


def _origin(tensor: tf.Tensor) -> tf.Operation:
    op = tensor.op
    while op.type in _COPIES:
        op = op.inputs[0].op
    return op


def _constant(tensor: tf.Tensor | None) -> int | None:
    if tensor is None or (op := _origin(tensor)).type != "Const":
        return None
    return int(tf.make_ndarray(op.get_attr("value")))


def _movers(variable: Any) -> list[tf.Operation]:
    def restores(op: tf.Operation) -> bool:
        initialises = any(
            op is getattr(part, "initializer", None) for part in variable_parts(variable)
        )
        return initialises or _origin(op.inputs[-1]).type == "RestoreV2"

    return [op for op in writers(variable) if not restores(op)]
