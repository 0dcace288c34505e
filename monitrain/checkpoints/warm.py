"""Starting a model from another's weights."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import tensorflow as tf

from monitrain import files
from monitrain._tf.checkpoints import partition
from monitrain._tf.graph import editing
from monitrain.checkpoints import catalog, contents, reading
from monitrain.checkpoints.checkpoint import Checkpoint
from monitrain.checkpoints.contents import some
from monitrain.config import WarmStart
from monitrain.errors import UsageError, unknown_name
from monitrain.graph import describe, upstream

_FEED_BYTES = 2**28
_ABSENT = "not in the checkpoint"


@dataclasses.dataclass(frozen=True)
class WarmStartReport:
    """Which variables and tables were loaded from `source`, and why the others were not."""

    source: str
    loaded: list[str]
    skipped: dict[str, str]

    def __str__(self) -> str:
        groups = {"loaded": self.loaded}
        for name, reason in self.skipped.items():
            groups.setdefault(f"skipped, {reason}", []).append(name)
        lines = (f"  {label} ({len(group)}): {some(group)}" for label, group in groups.items())
        return "\n".join([f"Warm start from {self.source}", *lines])


def source_of(spec: WarmStart) -> Checkpoint:
    """The checkpoint that `spec.source` names, or that is in it if it is a SavedModel."""
    source = files.absolute(spec.source)
    with files.explained(f"read {source}"):
        is_export = {"saved_model.pb", "saved_model.pbtxt"} & set(files.names_in(source))
    return catalog.find_checkpoint(files.join(source, "variables") if is_export else source)


def warm_start(
    session: Any,
    spec: WarmStart,
    feeds: Mapping[tf.Tensor, Any] | None = None,
    keep: Collection[str] = (),
) -> WarmStartReport:
    """Load initialised variables and tables from `spec.source`. The graph may be final.

    Args:
        feeds: What the initialisers need. Those that read a loaded variable are run again.
        keep: Variables that keep their initial value, unless `spec.include` asks for just them.
    """
    prefix = source_of(spec).prefix
    variables: dict[str, list[Any]] = collections.defaultdict(list)
    for copies in contents.global_variables(session.graph):
        part = partition(copies[0])
        variables[part.full_name if part else copies[0].op.name] += copies
    tables = _tables(session.graph)
    needs = {name: [name] for name in variables}  # The tensors that each is loaded from.
    needs |= {name: [part.name for part in table.specs] for name, table in tables.items()}
    with reading.opened(prefix) as (reader, _):
        keys = _renamed(reading.graph_names(reader) | reading.variable_keys(reader), spec.rename)
        skipped = _unwanted(variables, [*needs], keys, spec, keep)
        skipped |= {n: _ABSENT for n in needs if n not in skipped and {*needs[n]} - keys.keys()}
        loaded = [name for name in needs if name not in skipped]
        report = WarmStartReport(prefix, loaded, skipped)
        absent = {name for name, reason in skipped.items() if reason == _ABSENT}
        in_vain = [p for p in spec.include if absent.issuperset(_wanted(p, needs, skipped))]
        if not loaded or in_vain:
            what = f"for the include pattern {in_vain[0]!r}" if in_vain else "at all"
            raise UsageError(
                f"warm_start would load nothing {what}. {report}\nThe checkpoint holds: "
                f"{some(sorted(keys))}. If the names differ, map them with rename."
            )
        wanted = {name: _dtype_and_shape(variables[name][0]) for name in variables.keys() & loaded}
        parts = [part for name in tables.keys() & loaded for part in tables[name].specs]
        wanted |= {part.name: (part.dtype, tf.TensorShape(None)) for part in parts}
        _check_shapes(reader, prefix, keys, wanted)
        names = [name for name in loaded if name in variables]
        with files.session_runs(session):
            _assign(session, ((variables[name], reader.get_tensor(keys[name])) for name in names))
            for name in tables.keys() & loaded:
                _fill(session, tables[name], [reader.get_tensor(keys[n]) for n in needs[name]])
    rest = [variable for name in variables if name in skipped for variable in variables[name]]
    _initialise_again(session, rest, {v.op for name in names for v in variables[name]}, feeds)
    return report


def _tables(graph: tf.Graph) -> dict[str, Any]:
    """The saveable objects that hold arrays, by name. An iterator's position is not a weight."""
    saveables = graph.get_collection(tf.compat.v1.GraphKeys.SAVEABLE_OBJECTS)
    return {
        saveable.name: saveable
        for saveable in saveables
        if hasattr(saveable, "specs") and all(part.dtype != tf.variant for part in saveable.specs)
    }


def _fill(session: Any, table: Any, values: list[Any]) -> None:
    with editing(session.graph):
        inputs = [tf.compat.v1.placeholder(part.dtype) for part in table.specs]
        restore = table.restore(inputs, None)
    session.run(restore, dict(zip(inputs, values, strict=True)))


def _sources(variable: Any) -> Collection[tf.Operation]:
    """The ops that a variable's initial value comes from, other variables among them."""
    return upstream(variable.initializer.inputs[1:]).keys()


def _initialise_again(
    session: Any, variables: list[Any], loaded: set[tf.Operation], feeds: Any
) -> None:
    """Start moving averages, target networks and other copies from the loaded weights."""
    rounds = dict.fromkeys(loaded, 0)  # A copy of a copy comes a round later.
    initialisers = collections.defaultdict(list)
    for variable in variables:  # In the order of their making, so a source comes before its copy.
        if earlier := [rounds[op] for op in _sources(variable) if op in rounds]:
            rounds[variable.op] = 1 + max(earlier)
            initialisers[rounds[variable.op]].append(variable.initializer)
    for number in sorted(initialisers):
        session.run(initialisers[number], feeds)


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
    variables: dict[str, list[Any]],
    names: list[str],
    saved: Iterable[str],
    spec: WarmStart,
    keep: Collection[str],
) -> dict[str, str]:
    """Those of the model's `names` that are not to be loaded, each with the reason."""
    included = [_matching("include", pattern, names) for pattern in spec.include]
    known = {*names, *saved}
    excluded = set().union(*(_matching("exclude", pattern, known) for pattern in spec.exclude))
    excluded_ops = {variable.op for name in excluded for variable in variables.get(name, ())}
    afresh = dict.fromkeys(keep, "set by a parameter")
    reasons = {}
    for name, (first, *_) in variables.items():
        step = tf.compat.v1.train.get_global_step(first.graph)
        if step is not None and name == step.op.name:
            reasons[name] = "the step starts afresh"
        elif not first.trainable and contents.is_optimizer_state(first.op):
            afresh[name] = "optimiser state starts afresh"
        elif excluded_ops and not first.trainable and not excluded_ops.isdisjoint(_sources(first)):
            afresh[name] = "a copy of an excluded variable"
    # A layer's name also matches its slots; only a pattern for nothing else asks for them.
    asked_for = set().union(*(matched for matched in included if matched <= afresh.keys()))
    for name in names:
        if name in reasons:
            continue
        if name in afresh and name not in asked_for:
            reasons[name] = afresh[name]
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


def _dtype_and_shape(variable: Any) -> tuple[tf.DType, tf.TensorShape]:
    part = partition(variable)
    return variable.dtype.base_dtype, tf.TensorShape(part.full_shape if part else variable.shape)


def _check_shapes(reader: Any, prefix: str, keys: dict[str, str], wanted: dict[str, Any]) -> None:
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    rows = {}
    for name, (dtype, shape) in sorted(wanted.items()):
        key = keys[name]
        if dtype != dtypes[key] or not shape.is_compatible_with(shapes[key]):
            here = describe(dtype, shape)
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
