"""Resolves one shape of requests against the graph, once, for every step of that shape."""

import contextlib
import difflib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from monitrain._tf.feeds import Build, expand_fetch, expand_key
from monitrain.feeds.missing import Asker
from monitrain.feeds.problems import (
    FeedConflictError,
    FeedValueError,
    Problem,
    introduce,
    quote,
    spoken,
)
from monitrain.feeds.requests import Outline, Request, Unsplit
from monitrain.feeds.values import Slot
from monitrain.graph import Fetch, Signature, is_write

# What `Graph.as_graph_element` raises; AttributeError is for an eager tensor.
NOT_IN_GRAPH = (TypeError, ValueError, KeyError, AttributeError)

Intern = Callable[[Sequence[tf.Tensor], Sequence[Fetch]], Signature]


class Claim(NamedTuple):
    """One owner's feed of one tensor. `place` is its place in the outline's keys and values."""

    request: int
    owner: str
    key: Any
    place: int
    slot: Slot


class FeedPlan:
    """Where each feed comes from and each result goes, and what is wrong whatever the values."""

    def __init__(
        self, graph: tf.Graph, requests: Sequence[Request], shape: Outline, intern: Intern
    ) -> None:
        self._graph = graph
        self._alive = (shape.leaves, shape.keys)  # The outline's identity holds their ids.
        self.problems: list[Problem] = []
        self.fetch_error: Exception | None = None  # What stock raises for the first bad fetch.
        self.resolved = True  # False if a key or fetch is invalid, which may change.
        self.askers: list[Asker] = []
        self.claims: list[Claim] = []
        self.intended: list[tf.Tensor] = []  # Behind a bad key or value, so not also "missing".
        self._expanded: list[tuple[list[Fetch], Build | None]] = []

        defaults: list[Claim] = []
        leaf_start = start = 0
        for i, (owner, *_) in enumerate(requests):
            leaf_end, middle, end = shape.ends[3 * i : 3 * i + 3]
            self._add_fetches(owner, shape.leaves[leaf_start:leaf_end])
            self.claims += self._claim(i, owner, shape.keys, range(start, middle))
            defaults += self._claim(i, owner, shape.keys, range(middle, end))
            leaf_start, start = leaf_end, end
        rivals: dict[tf.Tensor, list[Claim]] = {}
        for claim in self.claims:
            rivals.setdefault(claim.slot.tensor, []).append(claim)
        self.defaults = [c for c in defaults if rivals.setdefault(c.slot.tensor, [c])[0] is c]
        self.claims += self.defaults
        self.problems += [_conflict(claims) for claims in rivals.values() if len(claims) > 1]

        fetches = dict.fromkeys(fetch for asker in self.askers for fetch in asker.fetches)
        self.signature = intern(list(rivals), list(fetches))
        winners = [rivals[tensor][0] for tensor in self.signature.feeds]
        for claim in winners:
            claim.slot.is_read = functools.partial(_reads, self.signature, claim.slot.tensor)
        self.converters = [(claim.slot.convert, claim.place) for claim in winners]
        self.feed_names = [tensor.name for tensor in self.signature.feeds]

        position = {fetch: i for i, fetch in enumerate(self.signature.fetches)}
        self.firsts = [position[parts[0]] for parts, _ in self._expanded]
        self.composites = [
            (leaf, build, [position[part] for part in parts])
            for leaf, (parts, build) in enumerate(self._expanded)
            if build is not None
        ]

    def ignored_feeds(self) -> Iterator[Problem]:
        """Feeds of resource variables that the step reads without looking at the feed."""
        for claim in self.claims:
            variable, tensor = claim.key, claim.slot.tensor
            if not isinstance(variable, tf.Variable) or tensor.op.type != "ReadVariableOp":
                continue
            users = (op for op in tensor.op.inputs[0].consumers() if op in self.signature.ops)
            if any(not is_write(op.type) for op in users):
                summary = f"{claim.owner} feeds the variable {variable.name}, to no effect."
                lines = [
                    "Each use of a resource variable reads it afresh, so the feed is ignored.",
                    "Assign the value, or use the variable through placeholder_with_default.",
                ]
                yield Problem(FeedValueError, summary, lines, (tensor.name,))

    def _add_fetches(self, owner: str, leaves: list[Any]) -> None:
        fetches = []
        for leaf in leaves:
            try:
                parts, build = expand_fetch(self._graph, leaf)
            except NOT_IN_GRAPH as error:
                self.fetch_error = self.fetch_error or error
                self._invalid(f"{owner} fetches {quote(leaf)}", leaf, error)
            else:
                self._expanded.append((parts, build))
                fetches += parts
        self.askers.append(Asker(owner, leaves, fetches))

    def _claim(self, request: int, owner: str, keys: list[Any], places: range) -> list[Claim]:
        claims = []
        for place in places:
            key = keys[place]
            if isinstance(key, Unsplit):
                self._unsplit(owner, key)
                continue
            try:
                tensor = self._graph.as_graph_element(key, allow_operation=False)
            except NOT_IN_GRAPH as error:
                self._invalid(f"{owner} feeds the key {quote(key)}", key, TypeError(error.args[0]))
                continue
            claims.append(Claim(request, owner, key, place, Slot(tensor)))
            if not self._graph.is_feedable(tensor):
                summary = f"{owner} feeds {tensor.name}, which may not be fed."
                why = "The graph was built on its constant value. Make it a placeholder."
                lines = [introduce(tensor), why]
                self.problems.append(Problem(FeedValueError, summary, lines, (tensor.name,)))
        return claims

    def _unsplit(self, owner: str, bad: Unsplit) -> None:
        tensors: tuple[tf.Tensor, ...] = ()
        with contextlib.suppress(*NOT_IN_GRAPH):
            tensors = resolve(self._graph, bad.key)
        self.intended += tensors
        self.resolved = False
        names = tuple(tensor.name for tensor in tensors)
        what = spoken(names) if names else quote(bad.key)
        summary = f"{owner} feeds {what} in the wrong form."
        lines = [f"{type(bad.error).__name__}: {bad.error}"]
        self.problems.append(Problem(FeedValueError, summary, lines, names, type(bad.error)))

    def _invalid(self, action: str, item: Any, error: Exception) -> None:
        self.resolved = False
        lines = [self._why_invalid(item) or str(error)]
        summary = f"{action}, which is invalid."
        self.problems.append(Problem(FeedValueError, summary, lines, stock=type(error)))

    def _why_invalid(self, item: Any) -> str | None:
        if item is None:
            return "None is not a tensor. Did a function forget to return one?"
        if isinstance(item, tf.Operation) or tf.is_symbolic_tensor(item):
            foreign = item.graph is not self._graph
            return "It belongs to another graph than the session's." if foreign else None
        if not isinstance(item, str):
            return None
        ops = {op.name: op for op in self._graph.get_operations()}
        if item in ops and ops[item].outputs and self._graph.is_fetchable(ops[item]):
            self.intended.append(ops[item].outputs[0])
            return f"That names an op. Its tensor is '{item}:0'."
        name, colon, index = item.partition(":")
        if name in ops:
            return None
        inputs = [other for other, op in ops.items() if op.type.startswith("Placeholder")]
        close = difflib.get_close_matches(name, inputs, n=1)
        guess = f" Did you mean '{close[0]}:{index if colon else 0}'?" if close else ""
        return f"The graph has nothing of that name.{guess}"


def resolve(graph: tf.Graph, key: Any) -> tuple[tf.Tensor, ...]:
    """The dense tensors behind a feed key."""
    parts = (dense for part in tf.nest.flatten(key) for dense in expand_key(part))
    return tuple(graph.as_graph_element(part, allow_operation=False) for part in parts)


def _reads(run: Signature, tensor: tf.Tensor) -> bool:
    return tensor in set(run.fetches) or any(op in run.ops for op in tensor.consumers())


def _conflict(claims: list[Claim]) -> Problem:
    tensor = claims[0].slot.tensor
    times = "twice" if len(claims) == 2 else f"{len(claims)} times"
    feeders = (
        f"by {claim.owner}" + (f" (as {claim.key!r})" if isinstance(claim.key, str | bytes) else "")
        for claim in claims
    )
    fix = "Keep one of these feeds."
    if len({claim.request for claim in claims}) > 1:
        fix = "Keep one of these feeds, or let a hook's give way: FeedHook(feeds, default=True)."
    lines = [introduce(tensor), f"Fed {spoken(feeders)}.", fix]
    return Problem(FeedConflictError, f"{tensor.name} is fed {times}.", lines, (tensor.name,))
