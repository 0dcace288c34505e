"""Running a step again in a copy of its graph, with a probe after every numeric op."""

import functools
import threading
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf import rewiring
from monitrain.diagnostics.numerics.blame import Cause, Ledger
from monitrain.diagnostics.numerics.report import is_finite, is_inexact, locate
from monitrain.graph import (
    CARRIERS,
    LOOPS,
    PLACEHOLDERS,
    REF_VARIABLES,
    Fetch,
    callees,
    copy_ops,
    functions_under,
    is_call,
    is_write,
    open_function,
    unplace,
    upstream,
    written_handles,
)

v1 = tf.compat.v1

_UNPROBED = CARRIERS | PLACEHOLDERS | REF_VARIABLES | {"TemporaryVariable"}


def read_variable(variable: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The value behind a resource handle or a reference."""
    if variable.dtype == tf.resource:
        return tf.raw_ops.ReadVariableOp(resource=variable, dtype=dtype)
    return variable


class Replay:
    """The part of a step that `targets` need. The original graph and session are not touched."""

    def __init__(
        self,
        targets: Sequence[Fetch],
        inputs: Mapping[tf.Tensor, np.ndarray],
        draws: Mapping[tf.Tensor, np.ndarray],
        variables: Mapping[tf.Operation, np.ndarray],
    ) -> None:
        """`draws` are what random and Python ops gave; `variables` are from before the step."""
        self._original = targets[0].graph
        self._lock = threading.Lock()
        self._callers: dict[str, list[tf.Operation]] = {}
        self._bodies: dict[str, Any] = {}
        self._constants: list[tuple[tf.Tensor, np.ndarray]] = []
        self._ledger: Ledger  # A new one for each attempt.
        needed = upstream(targets, inputs)
        self._graph = tf.Graph()
        tables = self._original.get_collection(v1.GraphKeys.TABLE_INITIALIZERS)
        rewiring.add_functions(self._graph, self._probed_functions(needed))
        with self._graph.as_default():
            ops = upstream([*targets, *tables, *inputs, *draws, *variables])
            self._copy = copy_ops(ops, edit=_run_plainly).__getitem__
            self._inputs = {self._copy(tensor): value for tensor, value in inputs.items()}
            self._draws = {self._copy(tensor): value for tensor, value in draws.items()}
            self._variables = {self._copy(op): value for op, value in variables.items()}
            self._reads = {
                op: read_variable(op.outputs[0], op.get_attr("dtype")) for op in self._variables
            }
            self._loads = dict(_loader(op, value) for op, value in self._variables.items())
            self._setup = [self._copy(op) for op in tables]
            self._targets = [self._copy(target) for target in targets]
            fed = {tensor.op for tensor in self._inputs}
            self._probes = self._add_probes(
                [c for op in needed if (c := self._copy(op)) not in fed]
            )

    def find_cause(
        self, results: Sequence[Fetch], attempts: int, config: tf.compat.v1.ConfigProto
    ) -> Cause | None:
        """Why `results`, which are targets or variables' ops, are not finite, if they are not."""
        config.allow_soft_placement = True
        config.graph_options.optimizer_options.global_jit_level = v1.OptimizerOptions.OFF
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
        watched = [self._copy(result) for result in results]
        with v1.Session(graph=self._graph, config=config) as session:
            session.run(self._setup)
            for _ in range(attempts):
                if cause := self._attempt(session, watched):
                    return cause
        return None

    def describe(self, op: tf.Operation) -> str:
        """Name an op of the copy, and say where the user made its original."""
        function = None if op.graph is self._graph else op.graph.name
        return f"{op.name} ({op.type}){locate(self._original, function, op.name)}"

    def _attempt(self, session: tf.compat.v1.Session, watched: Sequence[Fetch]) -> Cause | None:
        self._ledger = Ledger(functools.partial(_origins, self._callers, self._bodies))
        held = [(op.outputs[0], value) for op, value in self._variables.items()]
        for tensor, value in [*self._constants, *held, *self._inputs.items()]:
            self._ledger.add_given(tensor, np.asarray(value))
        session.run(list(self._loads), {op.inputs[1]: value for op, value in self._loads.items()})
        feeds = self._inputs | self._draws
        fetched, _ = session.run([self._targets, self._probes], feeds)
        values = dict(zip(self._targets, fetched, strict=True))
        values |= session.run({op: self._reads[op] for op in watched if op in self._reads})
        tensors = [w.outputs[0] if w in self._reads else w for w in watched]
        results = [np.asarray(values[w]) for w in watched]
        return self._ledger.blame(list(zip(tensors, results, strict=True)))

    def _probed_functions(self, needed: Collection[tf.Operation]) -> list[Any]:
        """The functions that the step runs, under their own names, with probes in them."""
        calls = [op.node_def for op in needed if is_call(op)]
        probed = []
        for function in functions_under(self._original, calls, in_step=True):
            name = function.signature.name
            body = self._bodies[name] = open_function(self._original, name)
            with body.as_default():
                body.control_outputs += self._add_probes(body.get_operations())
            probed.append(definition := rewiring.define(self._original, body))
            definition.signature.name = name
            definition.attr.pop("_XlaMustCompile", None)
            for node in definition.node_def:
                _run_plainly(node)
        return probed

    def _add_probes(self, ops: Sequence[tf.Operation]) -> list[tf.Operation]:
        probes = []
        for op in ops:
            if op.type == "Const":
                if is_inexact(op.outputs[0].dtype):
                    value = tf.make_ndarray(op.get_attr("value"))
                    self._constants += [] if is_finite(value) else [(op.outputs[0], value)]
            elif is_call(op):
                for name in callees(op.node_def):
                    self._callers.setdefault(name, []).append(op)
            elif op.type not in _UNPROBED and (_written(op) or _numeric([*op.inputs, *op.outputs])):
                probes.append(self._probe(op))
        return probes

    def _probe(self, op: tf.Operation) -> tf.Operation:
        """Show the ledger each run of `op`, before anything that depends on it goes ahead."""
        graph, written = op.graph, _written(op)
        passed = [tensor for tensor in op.outputs if tensor.dtype == tensor.dtype.base_dtype]
        inputs = [t for t in op.inputs if all(t is not variable for variable in written)]
        inputs = inputs if op.type in ("Select", "SelectV2") else _numeric(inputs)
        outputs = _numeric(op.outputs)
        # Tensors are known by their makers, whose probes may have put an IdentityN in between.
        names = [*written, *(t.op.inputs[t.value_index] if _is_gate(t.op) else t for t in inputs)]

        def record(*values: np.ndarray) -> None:
            before = list(zip(names, map(np.asarray, values), strict=False))
            after = list(
                zip([*written, *outputs], map(np.asarray, values[len(names) :]), strict=True)
            )
            with self._lock, np.errstate(all="ignore"):
                self._ledger.add_op(op, before, after)

        dtype = _variable_dtype(op)
        with graph.control_dependencies(
            [*op.control_inputs, *_ready(op.inputs if written else ())]
        ):
            old = [tf.raw_ops.DeepCopy(x=read_variable(variable, dtype)) for variable in written]
        for value in old:
            rewiring.add_control_input(op, value.op)
        drawn = graph is self._graph and any(tensor in self._draws for tensor in op.outputs)
        with graph.control_dependencies([] if drawn else [op]):
            new = [read_variable(variable, dtype) for variable in written]
        probe = v1.py_func(record, [*old, *inputs, *new, *outputs], [], name="probe")
        if not drawn:
            rewiring.add_control_input(probe, op)
            rewiring.move_waiters(op, probe, keep=[probe, *(value.op for value in new)])
        if passed:
            with graph.control_dependencies([probe]):
                gated = tf.identity_n(passed, name="probe_gate")
            for tensor, later in zip(passed, gated, strict=True):
                rewiring.move_consumers(tensor, later, keep=[probe, later.op])
                if graph is not self._graph:
                    graph.outputs = [later if t is tensor else t for t in graph.outputs]
        return probe


def _run_plainly(node: Any) -> None:
    """Make a `NodeDef` run in this process and without XLA, which cannot run a probe."""
    unplace(node)
    node.attr.pop("_XlaMustCompile", None)
    node.attr.pop("_XlaCompile", None)


def _numeric(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return [tensor for tensor in tensors if is_inexact(tensor.dtype)]


def _is_gate(op: tf.Operation) -> bool:
    return op.type == "IdentityN" and "probe_gate" in op.name


def _ready(tensors: Sequence[tf.Tensor]) -> list[tf.Operation]:
    """Ops that run when the numeric `tensors` have arrived, and only if their branch is taken."""
    return [tf.identity(tensor).op for tensor in _numeric(tensors)]


def _variable_dtype(op: tf.Operation) -> tf.DType:
    attrs = op.node_def.attr
    return tf.as_dtype(attrs["T"].type or attrs["dtype"].type or tf.bool)


def _written(op: tf.Operation) -> list[tf.Tensor]:
    """The handles of, or references to, the floating-point variables that `op` changes."""
    if not (is_write(op.type) and is_inexact(_variable_dtype(op))):
        return []
    return written_handles(op)


def _loader(variable: tf.Operation, value: np.ndarray) -> tuple[tf.Operation, np.ndarray]:
    """An op that sets `variable` from its second input, with the value to feed there."""
    fed = v1.placeholder(variable.get_attr("dtype"))
    if variable.type == "VarHandleOp":
        return tf.raw_ops.AssignVariableOp(resource=variable.outputs[0], value=fed), value
    return tf.raw_ops.Assign(ref=variable.outputs[0], value=fed, validate_shape=False).op, value


def _origins(
    callers: Mapping[str, Sequence[tf.Operation]], bodies: Mapping[str, Any], tensor: tf.Tensor
) -> Iterator[Hashable]:
    """The tensors whose value may arrive unchanged in `tensor`, across calls and loops."""
    pending, seen = [tensor], set()
    for current in pending:
        if current.ref() in seen:
            continue
        seen.add(current.ref())
        yield current.ref()
        op, index = current.op, current.value_index
        if op.type in CARRIERS:
            pending += [op.inputs[index]] if op.type == "IdentityN" else op.inputs
        elif is_call(op):
            names = callees(op.node_def)
            if op.type in LOOPS:
                pending += [op.inputs[index], bodies[names[0]].outputs[index]]
            else:
                pending += [bodies[name].outputs[index] for name in names]
        elif op.type == "Placeholder" and hasattr(op.graph, "inputs"):
            # Counted from the end, as a branch is not given the condition.
            place = [t is current for t in op.graph.inputs].index(True) - len(op.graph.inputs)
            for call in callers[op.graph.name]:
                pending.append((call.outputs if call.type in LOOPS else call.inputs)[place])
