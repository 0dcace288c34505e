"""The message for a missing feed: which placeholders, who needs them, why, and what to do."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from monitrain.feeds.needs import Unfed, hidden_in
from monitrain.feeds.problems import MAX_SHOWN, MissingFeedError, Problem, capped, origin, spoken
from monitrain.feeds.requests import CALLER
from monitrain.graph import PLACEHOLDERS, Fetch, Signature, describe, upstream

_MUST_FEED = re.compile(r"You must feed a value for placeholder tensor '(.+?)'")
_PATH_WIDTH = 50


class Asker(NamedTuple):
    """One request's owner, and its fetches as given and as resolved."""

    owner: str
    leaves: Sequence[Any]
    fetches: Sequence[Fetch]


def missing_problem(
    unfed: Sequence[Unfed],
    askers: Sequence[Asker],
    feeds: Sequence[tf.Tensor],
    *,
    can_skip_hooks: bool,
    notes: Sequence[str] = (),
) -> Problem:
    walks = [upstream(asker.fetches, feeds) for asker in askers]
    if not any(unfed[0].op in walk for walk in walks):
        inputs = [tensor for tensor in feeds if tensor.op.type in PLACEHOLDERS]
        walks = [upstream(asker.fetches, inputs) for asker in askers]
        notes = ["A fed tensor cuts this path, but the graph optimiser went round it.", *notes]

    shown = unfed[:MAX_SHOWN]
    groups: dict[tuple[int, ...], list[tuple[Unfed, str]]] = {}
    for item, row in zip(shown, _table(shown), strict=True):
        needers = tuple(i for i, walk in enumerate(walks) if item.op in walk)
        groups.setdefault(needers, []).append((item, row))
    lines = []
    for needers, members in sorted(groups.items(), key=lambda group: group[0]):
        lines += [row for _, row in members]
        first = members[0][0].op
        lines += capped([f"Needed by {askers[i].owner}: {_path(first, walks[i])}" for i in needers])
    lines += capped([item.name for item in unfed])[MAX_SHOWN:]

    only_hooks = not any(item.op in walks[0] for item in unfed)
    lines += notes
    lines += _advice(unfed, set(feeds), askers[0] if only_hooks else None, can_skip_hooks)
    count = "1 placeholder has" if len(unfed) == 1 else f"{len(unfed):,} placeholders have"
    names = tuple(item.name for item in unfed)
    return Problem(MissingFeedError, f"{count} no value.", lines, names, op=unfed[0].op)


def blamed(error: Exception, graph: tf.Graph, signature: Signature) -> Unfed | None:
    """The placeholder that TensorFlow's own "You must feed" error is about."""
    match = isinstance(error, tf.errors.InvalidArgumentError) and _MUST_FEED.search(error.message)
    if not match or isinstance(error, MissingFeedError):
        return None
    name = f"{match[1]}:0"
    try:
        op = graph.get_operation_by_name(match[1])
        if op.type in PLACEHOLDERS and op in signature.ops:
            return Unfed(name, op)
    except KeyError:
        op = None
    # Inlining puts a prefix on the names inside a function.
    hidden = (item for call in signature.ops for item in hidden_in(call))
    inner = next((item for item in hidden if f"/{name}".endswith(f"/{item.name}")), None)
    if inner is None and op in upstream(signature.fetches):
        return Unfed(name, op)
    return inner


def _table(unfed: Sequence[Unfed]) -> list[str]:
    rows = [_row(item) for item in unfed]
    names, specs = (max(len(row[column]) for row in rows) for column in (0, 1))
    return [f"{name:{names}}  {spec:{specs}}  {place}".rstrip() for name, spec, place in rows]


def _row(item: Unfed) -> tuple[str, str, str]:
    if item.node is None:
        tensor = item.op.outputs[0]
        return item.name, describe(tensor.dtype, tensor.shape), origin(item.op)
    attr = item.node.attr
    spec = describe(tf.as_dtype(attr["dtype"].type), attr["shape"].shape)
    return item.name, spec, f"inside {item.op.name}, {origin(item.op)}".rstrip(", ")


def _path(op: tf.Operation, walk: dict[tf.Operation, tf.Operation | None]) -> str:
    names = [op.name]
    while (op := walk[op]) is not None:
        names.append(op.name)
    if len(names) == 1:
        return f"it fetches {names[0]}"
    if len(names) > 5:
        names[2:-2] = ["..."]
        if len("".join(names)) > _PATH_WIDTH:
            del names[-2]
    return " -> ".join(names)


def _advice(
    unfed: Sequence[Unfed], fed: set[tf.Tensor], bystander: Asker | None, can_skip_hooks: bool
) -> list[str]:
    """`bystander` is the caller, if only hooks need these placeholders."""
    lines = []
    outer = [item for item in unfed if item.node is None]
    if len(outer) < len(unfed):
        lines.append("A placeholder made inside a function cannot be fed. Make it outside.")
    as_ops = [item for item in outer if item.op.outputs[0] in fed]
    if as_ops:
        op, name = as_ops[0].op.name, as_ops[0].name
        lines.append(f"{name} is fed, but {op!r} is its op, which cannot run. Fetch {name!r}.")
    if len(outer) == len(as_ops):
        return lines
    them = "it" if len(unfed) == 1 else "them"
    if bystander is None or bystander.owner != CALLER:
        return [*lines, f"Feed {them}."]
    other = "call run_without_hooks()" if can_skip_hooks else "change what the hooks fetch"
    return [*lines, f"{_unneeded(bystander.leaves, len(unfed))}Feed {them}, or {other}."]


def _unneeded(leaves: Sequence[Any], count: int) -> str:
    """Say that the caller's own fetches need none of `count` placeholders."""
    if not leaves:
        return ""
    names = [leaf if isinstance(leaf, str) else getattr(leaf, "name", "") for leaf in leaves[:4]]
    listed = f", {spoken(name.removesuffix(':0') for name in names)},"
    listed = listed if len(leaves) < 4 and all(names) else ""
    noun, s = ("fetch", "s") if len(leaves) == 1 else ("fetches", "")
    verbs = {1: f"{'does' if s else 'do'} not need it", 2: f"need{s} neither"}
    return f"Your own {noun}{listed} {verbs.get(count, f'need{s} none of them')}. "
