"""Starting a model from another's weights."""

import collections
import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from monitrain._tf.checkpoints import partition
from monitrain.checkpoints import catalog, contents, reading
from monitrain.checkpoints.contents import some
from monitrain.config import WarmStart
from monitrain.errors import UsageError, unknown_name
from monitrain.graph import describe

_FEED_BYTES = 2**28
_ABSENT = "not in the checkpoint"


@dataclasses.dataclass(frozen=True)
class WarmStartReport:
    """Which of the model's variables were loaded from `source`, and why the others were not."""

    source: str
    loaded: list[str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        groups = {"loaded": self.loaded}
        for name, reason in self.skipped.items():
            groups.setdefault(f"skipped, {reason}", []).append(name)
        lines = (f"  {label} ({len(group)}): {some(group)}" for label, group in groups.items())
        return "\n".join([f"Warm start from {self.source}", *lines])


def warm_start(session: Any, spec: WarmStart) -> WarmStartReport:
    """Load initialised variables from `spec.source`. It adds no op, so the graph may be final."""
    prefix = catalog.find_checkpoint(spec.source).prefix
    variables: dict[str, list[Any]] = collections.defaultdict(list)
    for copies in contents.global_variables(session.graph):
        part = partition(copies[0])
        variables[part.full_name if part else copies[0].op.name] += copies
    with reading.opened(prefix) as (reader, _):
        keys = _renamed(reading.graph_names(reader) | reading.variable_keys(reader), spec.rename)
        skipped = _unwanted(variables, keys, spec, session.graph)
        skipped |= {name: _ABSENT for name in variables if name not in skipped and name not in keys}
        loaded = [name for name in variables if name not in skipped]
        report = WarmStartReport(prefix, loaded, skipped)
        absent = {name for name, reason in skipped.items() if reason == _ABSENT}
        in_vain = [p for p in spec.include if absent.issuperset(_wanted(p, variables, skipped))]
        if not loaded or in_vain:
            what = f"for the include pattern {in_vain[0]!r}" if in_vain else "at all"
            raise UsageError(
                f"warm_start would load nothing {what}. {report}\nThe checkpoint holds: "
                f"{some(sorted(keys))}. If the names differ, map them with rename."
            )
        _check_shapes(reader, prefix, {name: (keys[name], variables[name][0]) for name in loaded})
        _assign(session, ((variables[name], reader.get_tensor(keys[name])) for name in loaded))
    return report


def _compiled(option: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise UsageError(
            f"warm_start's {option} pattern {pattern!r} is not a regular expression: {error}."
        ) from None


def _matching(option: str, pattern: str, names: Iterable[str]) -> set[str]:
    matched = set(filter(_compiled(option, pattern).search, names))
    if not matched:
        raise UsageError(
            f"warm_start's {option} pattern matches nothing. "
            + unknown_name("variable", pattern, names)
        )
    return matched


def _wanted(pattern: str, names: Iterable[str], skipped: dict[str, str]) -> set[str]:
    """What an include pattern matches, less what is left out by choice."""
    matched = _matching("include", pattern, names)
    return {name for name in matched if skipped.get(name, _ABSENT) == _ABSENT}


def _unwanted(
    variables: dict[str, list[Any]], saved: Iterable[str], spec: WarmStart, graph: tf.Graph
) -> dict[str, str]:
    """The variables that are not to be loaded, each with the reason."""
    included = [_matching("include", pattern, variables) for pattern in spec.include]
    known = {*variables, *saved}
    excluded = set().union(*(_matching("exclude", pattern, known) for pattern in spec.exclude))
    optimizer = {
        name
        for name, (first, *_) in variables.items()
        if not first.trainable and contents.is_optimizer_state(first.op)
    }
    # A layer's name also matches its slots; only a pattern for nothing else asks for them.
    asked_for = set().union(*(matched for matched in included if matched <= optimizer))
    step = tf.compat.v1.train.get_global_step(graph)
    reasons = {}
    for name in variables:
        if step is not None and name == step.op.name:
            reasons[name] = "the step starts afresh"
        elif name in optimizer and name not in asked_for:
            reasons[name] = "optimiser state starts afresh"
        elif name in excluded:
            reasons[name] = "excluded"
        elif included and not any(name in matched for matched in included):
            reasons[name] = "not included"
    return reasons


def _renamed(keys: dict[str, str], rules: Iterable[str]) -> dict[str, str]:
    """Apply to each name the first rule that matches it. A new name displaces an unchanged one."""
    unchanged, changed = dict(keys), dict[str, str]()
    for rule in rules:
        old, equals, new = rule.rpartition("=")
        if not equals:
            raise UsageError(f"warm_start's rename rule {rule!r} must have the form OLD=NEW.")
        for name in sorted(_matching("rename", old, keys) & unchanged.keys()):
            try:
                target = re.sub(old, new, name, count=1)
            except (re.error, IndexError) as error:
                raise UsageError(f"warm_start's rename rule {rule!r} is wrong: {error}.") from None
            key = unchanged.pop(name)
            if changed.setdefault(target, key) != key:
                raise UsageError(
                    f"warm_start's rename gives both {changed[target]!r} and {key!r} "
                    f"the name {target!r}. Make the pattern {old!r} narrower."
                )
    return unchanged | changed


def _check_shapes(reader: Any, prefix: str, pairs: dict[str, tuple[str, Any]]) -> None:
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    rows = {}
    for name, (key, variable) in pairs.items():
        part = partition(variable)
        shape = tf.TensorShape(part.full_shape if part else variable.shape)
        if variable.dtype.base_dtype != dtypes[key] or not shape.is_compatible_with(shapes[key]):
            here = describe(variable.dtype, shape)
            there = describe(dtypes[key], shapes[key])
            rows[name] = f"\n  {name}: {here} in the model, {there} in the checkpoint"
    if rows:
        raise UsageError(
            f"warm_start cannot load these variables from {prefix}:{''.join(rows.values())}\n"
            f"To start them afresh, add exclude={[f'^{re.escape(name)}$' for name in rows]}."
        )


def _assign(session: Any, values: Iterable[tuple[list[Any], Any]]) -> None:
    """Run the initialisers on fed values: in few runs, as each new kind of run is slow to start."""
    ops: list[tf.Operation] = []
    feeds: dict[tf.Tensor, Any] = {}
    size = 0
    for parts, whole in values:
        for variable in parts:
            value = whole
            if part := partition(variable):
                spans = zip(part.var_offset, part.var_shape, strict=True)
                value = whole[tuple(slice(start, start + length) for start, length in spans)]
            initial = variable.initializer.inputs[1]
            # Variables may share one initial value, which can be fed only once in a run.
            if initial in feeds or size > _FEED_BYTES:
                session.run(ops, feeds)
                ops, feeds, size = [], {}, 0
            ops.append(variable.initializer)
            feeds[initial] = value
            size += getattr(value, "nbytes", 0)
    session.run(ops, feeds)
