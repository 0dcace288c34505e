"""Finds what makes a graph train without an error and learn the wrong thing."""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from monitrain.diagnostics.findings import Findings, listing
from monitrain.diagnostics.step import Step
from monitrain.diagnostics.updates import check_updates
from monitrain.graph import (
    Fetch,
    name_and_line,
    op_of,
    predecessors,
    walk,
)

_NO_GRADIENT = {
    *("StopGradient", "PreventGradient", "PyFunc", "PyFuncStateless"),
    *("Round", "Rint", "Floor", "Ceil", "ZerosLike", "OnesLike"),
}


def find_mistakes(
    train_fetches: Sequence[Fetch],
    feeds: Sequence[tf.Tensor],
    loss: tf.Tensor | None,
    *,
    hooked: bool = True,
) -> Findings:
    """Examine the step that runs `train_fetches` with `feeds`.

    Call it before a session exists: it makes each update wait for the step's reads of its
    variable. A second call gives the same findings and changes nothing.

    Args:
        hooked: Whether the user's hooks may run updates that the step does not.
    """
    step = Step(train_fetches, feeds)
    findings = Findings()
    check_updates(step, findings)
    findings.errors.extend(_constant_masks(step))
    if idle := _without_gradient(step, loss, hooked):
        findings.notes.append(
            "These trainable variables get no gradient, so the train op does not change them: "
            f"{listing(idle)}. If that is intended, create them with trainable=False."
        )
    return findings


def _constant_masks(step: Step) -> Iterable[str]:
    for op in step.ops:
        is_mask = op.type.startswith("StatelessRandom") and "dropout" in op.name.lower()
        if is_mask and "seed" in (names := [argument.name for argument in op.op_def.input_arg]):
            seed = op.inputs[names.index("seed")]
            if seed.op not in step.changing:
                yield (
                    f"{name_and_line(op)} has a constant seed, so it drops the same units at "
                    "every step. Give it a keras.random.SeedGenerator or a seed made from the "
                    "global step, or use tf.nn.dropout."
                )


def _without_gradient(step: Step, loss: tf.Tensor | None, hooked: bool) -> list[str]:
    """Variables that no gradient could reach. One left out of `var_list` was left on purpose."""
    trainable = [(variable, writes) for variable, writes in step.writers if variable.trainable]
    applied = [write for _, writes in trainable for write in writes if write in step.ops]

    def sources(op: tf.Operation) -> list[tf.Operation]:
        inputs = () if op.type in _NO_GRADIENT else op.inputs
        return [t.op for t in inputs if not (t.dtype.is_integer or t.dtype.is_bool)]

    roots = [*applied, op_of(loss)] if applied and loss is not None else applied
    reached = walk(roots, sources)
    return [
        variable.op.name
        for variable, writes in trainable
        if variable.op not in reached
        and not (hooked and any(_could_train(write, variable) for write in writes))
    ]


def _could_train(write: tf.Operation, variable: tf.Variable) -> bool:
    """Whether `write` does something other than initialise or restore `variable`."""
    makers = walk(
        [write], lambda op: predecessors(op) if op is write or op.type == "Identity" else ()
    )
    return write is not variable.initializer and all(op.type != "RestoreV2" for op in makers)
