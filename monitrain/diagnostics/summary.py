"""The table of a graph's variables that is shown when training starts."""

from collections.abc import Collection, Sequence

import tensorflow as tf
from rich import box
from rich.table import Table
from rich.text import Text

from monitrain._tf.model import made_by_optimizer
from monitrain.graph import describe, variable_ops
from monitrain.graph.averages import shadows

_ROWS = 30
_KEYS = tf.compat.v1.GraphKeys


def model_summary(graph: tf.Graph) -> Table:
    """List the model's variables with their totals, which leave out the last two lines."""
    step = {variable.name for variable in graph.get_collection(_KEYS.GLOBAL_STEP)}
    weights: list[tf.Variable] = []
    state: list[tf.Variable] = []
    averages: list[tf.Variable] = []
    shadow_ops = shadows(graph)
    for variable in graph.get_collection(_KEYS.GLOBAL_VARIABLES):
        if variable_ops(variable)[0] in shadow_ops:
            averages.append(variable)
        elif variable.name not in step and "seed_generator_state" not in variable.name:
            (state if _is_optimizer_state(variable) else weights).append(variable)
    table = Table("Variable", "Shape", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("Values", justify="right", no_wrap=True)
    table.add_column("Role", no_wrap=True)
    table.columns[0].overflow = "fold"

    def add_row(*cells: str, style: str | None = None) -> None:
        table.add_row(*map(Text, cells), style=style)

    folded = weights[_ROWS // 2 : -_ROWS // 2 + 1] if len(weights) > _ROWS else []
    for variable in weights[: _ROWS // 2] if folded else weights:
        add_row(*_cells(variable))
    if folded:
        add_row(f"... {len(folded):,} more", "", _count(folded), "", style="dim")
        for variable in weights[-_ROWS // 2 + 1 :]:
            add_row(*_cells(variable))
    table.add_section()
    trainable = [variable for variable in weights if variable.trainable]
    add_row("Total", "", _count(weights), "", style="bold")
    add_row("Trainable", "", _count(trainable), "")
    if len(trainable) < len(weights):
        add_row("Not trainable", "", _count([v for v in weights if not v.trainable]), "")
    for title, others in (("Moving averages", averages), ("Optimiser state", state)):
        if others:
            add_row(f"{title} ({len(others):,} variables)", "", _count(others), "", style="dim")
    return table


def _cells(variable: tf.Variable) -> Sequence[str]:
    name = variable.name.removesuffix(":0")
    role = "trainable" if variable.trainable else "statistics" if "moving_" in name else "frozen"
    shape = describe(variable.dtype, variable.shape).removeprefix("float32")
    return name, shape, _count([variable]), role


def _count(variables: Collection[tf.Variable]) -> str:
    return f"{sum(variable.shape.num_elements() or 0 for variable in variables):,}"


def _is_optimizer_state(variable: tf.Variable) -> bool:
    return not variable.trainable and made_by_optimizer(variable.initializer)
