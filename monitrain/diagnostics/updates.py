"""Finds the state updates that a train op forgets, and decides which to run for the user.

A normalisation's statistics and a Keras layer's own state belong to the forward pass, so they are
run. Any other op in UPDATE_OPS may be meant to run only now and then, so it is named and left.
"""

import collections
from collections.abc import Collection, Iterable, Iterator

import tensorflow as tf

from monitrain._tf.model import add_control_inputs, keras_method, made_by_keras_2
from monitrain.diagnostics.findings import Findings, listing
from monitrain.diagnostics.step import Step
from monitrain.graph import (
    VARIABLES,
    functions_under,
    is_call,
    is_table,
    is_write,
    name_and_line,
    node_name,
    source_line,
    state_behind,
    state_written,
    updates_statistic,
    upstream,
    written_handles,
)

_CALL_LAYER = "Call the layer with mt.call_layer(layer, x, training=...)"
_ORDER_IT = "Order it against the train op with tf.control_dependencies"
_WAIT_INSIDE = (
    "Make the result of that branch or loop body wait for it, with tf.control_dependencies"
)
_IN_CONTROL_FLOW = "it is inside a cond or a loop"

Writes = dict[tf.Operation, tf.Variable]


def check_updates(step: Step, findings: Findings) -> None:
    """Add to `findings` the updates to run, those that are left, and those that cannot be run."""
    entries = step.graph.get_collection(tf.compat.v1.GraphKeys.UPDATE_OPS)
    ops = (getattr(entry, "op", entry) for entry in entries)
    listed = [op for op in ops if isinstance(op, tf.Operation)]
    outermost = [step.graph.as_graph_element(op) for op in listed if op.graph is step.graph]
    collected = upstream(outermost, step.feeds)
    unrun = _unrun(step, collected)
    forgotten = {write: unrun[write] for write in step.own(unrun)}
    # A statistic's update may need others, such as that of the counter that removes its bias.
    statistics = upstream(
        (w for w, v in unrun.items() if not v.trainable and updates_statistic(w, v.op)),
        step.feeds,
    )
    left = step.could_run([w for w in unrun if w in collected and w not in statistics])
    _add_to_step(
        step,
        {w: v for w, v in forgotten.items() if w not in collected or w in statistics},
        collected,
        findings,
    )
    names = [_name(unrun[write].op, write) for write in left]
    inserts = [op for op in collected if is_table(op.type) and op not in step.ops]
    names += [_name(table, op) for op in step.own(inserts) for table in state_written([op])]

    refused = dict(_dropped_by_keras(step))
    for variable, write in _dropped_in_functions(step, listed):
        if not updates_statistic(write, variable):
            names.append(_name(variable, write))
        elif variable not in refused:
            refused[variable] = _refusal(variable, write, _IN_CONTROL_FLOW, _WAIT_INSIDE)
    findings.errors.extend(refused.values())
    if names:
        findings.notes.append(
            "The train op does not run the ops in UPDATE_OPS that update "
            f"{listing(dict.fromkeys(names))}. They are left as they are. If they belong to each "
            "step, make the train op depend on them."
        )


def _unrun(step: Step, collected: Collection[tf.Operation]) -> Writes:
    """The writes in UPDATE_OPS or in Keras layers that the step does not run."""
    return {
        write: variable
        for variable, writes in step.writers
        if variable.trainable or not step.runs_any(writes)  # Else the user has seen to it.
        for write in writes
        if write not in step.ops
        and write is not variable.initializer
        and (write in collected or _is_keras_update(write, variable))
    }


def _add_to_step(
    step: Step, forgotten: Writes, collected: Collection[tf.Operation], findings: Findings
) -> None:
    by_variable = collections.defaultdict(list)
    for write, variable in forgotten.items():
        by_variable[variable.op].append(write)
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
            kind = "Normalisation statistics" if writes[0] in collected else "Keras's state updates"
            mended["Keras's new dropout masks" if is_seed else kind].append(name)
    findings.notes.extend(
        f"{kind} were not part of the train op, and now run with each step: {listing(names)}."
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
        reason = _IN_CONTROL_FLOW
        fix = _WAIT_INSIDE if listed else _out_of_control_flow(variable)
    elif variable.trainable:
        reason = "it could come before or after the optimiser's own"
    elif sum(write.type == "AssignVariableOp" for write in writes) > 1 and not listed:
        reason = f"there are {len(writes)} of them, which would overwrite one another"
    else:
        return None
    return _refusal(variable.op, writes[0], reason, fix)


def _refusal(variable: tf.Operation, write: tf.Operation, reason: str, fix: str) -> str:
    return (
        f"The train op never runs the update of {_name(variable, write)}, and it cannot be added, "
        f"because {reason}. {fix}."
    )


def _name(variable: tf.Operation, write: tf.Operation) -> str:
    line = source_line(write)
    return f"{variable.name} ({line})" if line else variable.name


def _dropped_in_functions(
    step: Step, listed: Iterable[tf.Operation]
) -> Iterator[tuple[tf.Operation, tf.Operation]]:
    """Each variable and write that a branch or loop put in UPDATE_OPS and never runs."""
    by_function = collections.defaultdict(list)
    for op in listed:
        if op.graph is not step.graph and op.graph.building_function:
            by_function[op.graph].append(op)
    written = state_written(filter(is_call, step.ops)) if by_function else set()
    for function, ops in by_function.items():
        run = upstream([*function.outputs, *function.control_outputs])
        for write in upstream(ops):
            variables = () if write in run else _captured_state(written_handles(write))
            yield from ((v, write) for v in variables if v in written and v.type in VARIABLES)


def _captured_state(handles: Iterable[tf.Tensor]) -> Iterator[tf.Operation]:
    """The state in the outermost graph that these handles inside a function stand for."""
    for op in state_behind(handles):
        if op.graph.building_function:
            yield from _captured_state(out for out, inner in op.graph.captures if inner.op is op)
        else:
            yield op


def _dropped_by_keras(step: Step) -> Iterator[tuple[tf.Operation, str]]:
    """An error for each Keras variable whose update is in a branch or loop that never runs it."""
    for variable, writes in step.writers:
        if variable.trainable:
            continue
        for op in writes:
            if op in step.ops and keras_method(variable.op) and _drops_a_write(op):
                yield (
                    variable.op,
                    (
                        f"The update of {variable.op.name} never runs, because it is inside "
                        f"{name_and_line(op)}, which does not wait for it. "
                        f"{_out_of_control_flow(variable)}."
                    ),
                )


def _out_of_control_flow(variable: tf.Variable) -> str:
    keras_2 = "Call the layer outside the cond or loop, as layer(x, training=...)"
    return f"{keras_2 if made_by_keras_2(variable.op) else _CALL_LAYER}; training may be a tensor"


def _drops_a_write(op: tf.Operation) -> bool:
    for function in functions_under(op.graph, [op.node_def]):
        unused = {node.name: node for node in function.node_def}
        pending = [*function.ret.values(), *function.control_ret.values()]
        for reference in pending:
            if node := unused.pop(node_name(reference), None):
                pending += node.input
        if any(is_write(node.op) for node in unused.values()):
            return True
    return False
