"""Finds what makes a graph train without an error and learn the wrong thing."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Sequence

import tensorflow as tf

from monitrain._tf.graph import function_def
from monitrain._tf.model import add_control_inputs, keras_method, made_by_keras_2
from monitrain.diagnostics.step import Step
from monitrain.graph import (
    Fetch,
    called_functions,
    inner_nodes,
    is_write,
    op_of,
    source_line,
    upstream,
    walk,
)

_LISTED = 6
_CALL_LAYER = "Call the layer with mt.call_layer(layer, x, training=...)"
_ORDER_IT = "Order it against the train op with tf.control_dependencies"
_NO_GRADIENT = {
    *("StopGradient", "PreventGradient", "PyFunc", "PyFuncStateless"),
    *("Round", "Rint", "Floor", "Ceil", "ZerosLike", "OnesLike"),
}


@dataclasses.dataclass(frozen=True)
class Findings:
    """What is wrong with a training step.

    Attributes:
        updates: State updates that the train op forgets; run them with it.
        errors: Mistakes whose mending would be a guess.
        notes: What `updates` mends, and the trainable variables that get no gradient.
    """

    updates: list[tf.Operation] = dataclasses.field(default_factory=list)
    errors: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)


def find_mistakes(
    train_fetches: Sequence[Fetch], feeds: Sequence[tf.Tensor], loss: tf.Tensor | None
) -> Findings:
    """Examine the step that runs `train_fetches` with `feeds`.

    Call it before a session exists: it makes each update wait for the step's reads of its
    variable. A second call gives the same findings and changes nothing.
    """
    step = Step(train_fetches, feeds)
    findings = Findings()
    _mend_updates(step, findings)
    findings.errors.extend([*_dropped_in_functions(step), *_constant_masks(step)])
    if idle := _without_gradient(step, loss):
        findings.notes.append(
            f"These trainable variables get no gradient, so they will not change: {_listed(idle)}. "
            "If that is intended, create them with trainable=False."
        )
    return findings


def _mend_updates(step: Step, findings: Findings) -> None:
    listed = step.graph.get_collection(tf.compat.v1.GraphKeys.UPDATE_OPS)
    collected = upstream(map(step.graph.as_graph_element, listed), step.feeds)
    forgotten = {
        write: variable
        for variable, writes in step.writers
        if variable.trainable or not step.runs_any(writes)  # Else the user has seen to it.
        for write in writes
        if write not in step.ops
        and write is not variable.initializer
        and (write in collected or _is_keras_update(write, variable))
    }
    by_variable = collections.defaultdict(list)
    for write in step.own(forgotten):
        by_variable[forgotten[write].op].append(write)
    dormant = step.dormant(forgotten)
    mended = collections.defaultdict(list)
    for writes in by_variable.values():
        variable = forgotten[writes[0]]
        name, reads = variable.op.name, step.reads(variable)
        is_seed = _is_seed(variable)
        if is_seed:
            # A seed moves on the same way whichever tower it serves; the reads tell them apart.
            writes = writes[: len(reads)]
        if not writes:
            continue
        fetches = [step.fetch_for(write) for write in writes]
        if problem := _unclear(variable, writes, fetches, listed=writes[0] in collected):
            findings.errors.append(problem)
            continue
        for write, fetch in zip(writes, fetches, strict=True):
            if fetch is write:
                add_control_inputs(write, filter(step.graph.is_fetchable, reads))
        findings.updates.extend(fetches)
        if writes[0] not in dormant:
            kind = "The ops in UPDATE_OPS" if writes[0] in collected else "Keras's state updates"
            mended["Keras's new dropout masks" if is_seed else kind].append(name)
    findings.notes.extend(
        f"{kind} were not part of the train op, and now run with each step: {_listed(names)}."
        for kind, names in mended.items()
    )


def _is_seed(variable: tf.Variable) -> bool:
    return "seed_generator_state" in variable.name


def _is_keras_update(write: tf.Operation, variable: tf.Variable) -> bool:
    method = keras_method(write)
    return method == "call" or (method is not None and _is_seed(variable))


def _unclear(
    variable: tf.Variable, writes: list[tf.Operation], fetches: list[tf.Operation], *, listed: bool
) -> str | None:
    """Why the forgotten `writes` cannot simply run beside the train op, if they cannot."""
    fix = _ORDER_IT if listed or made_by_keras_2(writes[0]) else _CALL_LAYER
    if None in fetches:
        reason = "it is inside a cond or a loop"
        fix = _ORDER_IT if listed else _out_of_control_flow(variable)
    elif variable.trainable:
        reason = "it could come before or after the optimiser's own"
    elif sum(write.type == "AssignVariableOp" for write in writes) > 1 and not listed:
        reason = f"there are {len(writes)} of them, which would overwrite one another"
    else:
        return None
    return (
        f"The train op never runs the update of {variable.op.name}{_where(writes[0])}, and it "
        f"cannot be added, because {reason}. {fix}."
    )


def _dropped_in_functions(step: Step) -> Iterable[str]:
    """Keras updates inside `cond` and `while_loop` bodies, where nothing outside can run them."""
    for variable, writes in step.writers:
        if variable.trainable:
            continue
        for op in writes:
            if op in step.ops and keras_method(variable.op) and _drops_a_write(op):
                yield (
                    f"The update of {variable.op.name} never runs, because it is inside "
                    f"{op.name}{_where(op)}, which does not wait for it. "
                    f"{_out_of_control_flow(variable)}."
                )


def _out_of_control_flow(variable: tf.Variable) -> str:
    keras_2 = "Call the layer outside the cond or loop, as layer(x, training=...)"
    return f"{keras_2 if made_by_keras_2(variable.op) else _CALL_LAYER}; training may be a tensor"


def _drops_a_write(op: tf.Operation) -> bool:
    for node in (op.node_def, *inner_nodes(op)):
        for name in called_functions(node):
            function = function_def(op.graph, name)
            inputs = {inner.name: inner.input for inner in function.node_def}
            queue = [*function.ret.values(), *function.control_ret.values()]
            for source in queue:
                queue.extend(inputs.pop(source.lstrip("^").partition(":")[0], ()))
            if any(is_write(inner.op) and inner.name in inputs for inner in function.node_def):
                return True
    return False


def _constant_masks(step: Step) -> Iterable[str]:
    for op in step.ops:
        is_mask = op.type.startswith("StatelessRandom") and "dropout" in op.name.lower()
        if is_mask and "seed" in (names := [argument.name for argument in op.op_def.input_arg]):
            seed = op.inputs[names.index("seed")]
            if seed.op not in step.changing:
                yield (
                    f"{op.name}{_where(op)} has a constant seed, so it drops the same units at "
                    "every step. Give it a keras.random.SeedGenerator or a seed made from the "
                    "global step, or use tf.nn.dropout."
                )


def _without_gradient(step: Step, loss: tf.Tensor | None) -> list[str]:
    """Variables that no gradient could reach. One left out of `var_list` was left on purpose."""
    trainable = [(variable, writes) for variable, writes in step.writers if variable.trainable]
    applied = [write for _, writes in trainable for write in writes if write in step.ops]

    def sources(op: tf.Operation) -> list[tf.Operation]:
        inputs = () if op.type in _NO_GRADIENT else op.inputs
        return [t.op for t in inputs if not (t.dtype.is_integer or t.dtype.is_bool)]

    roots = [*applied, op_of(loss)] if applied and loss is not None else applied
    reached = walk(roots, sources)
    return [variable.op.name for variable, _ in trainable if variable.op not in reached]


def _where(op: tf.Operation) -> str:
    line = source_line(op)
    return f" ({line})" if line else ""


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(list(names)[:_LISTED]) + more
