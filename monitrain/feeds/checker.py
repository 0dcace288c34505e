"""The feed checker: turns a step's requests into one flat, checked run."""

import collections
import logging
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.feeds import expand_fetch, stock_feeds
from monitrain.errors import UsageError, unknown_name
from monitrain.feeds.missing import blamed, missing_problem
from monitrain.feeds.needs import Needs, Unfed, unmet_needs
from monitrain.feeds.plan import NOT_IN_GRAPH, FeedPlan, resolve
from monitrain.feeds.problems import FeedValueError, Problem, StepRefused, capped, quote, refusal
from monitrain.feeds.requests import Outline, Request, add_leaves, identify, outline, rebuild
from monitrain.feeds.rules import Rule, broken_rules
from monitrain.feeds.stock import merge_as_stock
from monitrain.feeds.values import Unfit
from monitrain.graph import Fetch, Signature, upstream

_MODES = ("error", "warn", "off")
_CACHE_SIZE = 128

_log = logging.getLogger("monitrain")


class _Recent(collections.OrderedDict[Any, Any]):
    """A cache that forgets what was used longest ago. Pop an entry to read it, then `keep` it."""

    def keep(self, key: Any, value: Any) -> None:
        self[key] = value
        if len(self) > _CACHE_SIZE:
            self.popitem(last=False)


class FeedChecker:
    """Checks the steps of one graph.

    In mode "error" a step with a problem is refused. In "warn" each problem is logged once and the
    step goes on as in stock; "off" does the same in silence. `can_skip_hooks` says whether the
    user has `run_without_hooks`, so that messages may suggest it.
    """

    def __init__(
        self,
        graph: tf.Graph,
        *,
        mode: str = "error",
        rules: Iterable[Rule] = (),
        can_skip_hooks: bool = True,
    ) -> None:
        if mode not in _MODES:
            raise UsageError(unknown_name("check_feeds value", mode, _MODES))
        self.rules: tuple[Rule, ...] = tuple(rules) if isinstance(rules, Iterable) else ()
        if callable(rules) or not all(map(callable, self.rules)):
            raise UsageError(f"feed_rules must be a list of functions, not {quote(rules)}.")
        self._graph = graph
        self.mode = mode
        self._rules = () if mode == "off" else self.rules
        self._can_skip_hooks = can_skip_hooks
        self._plans = _Recent()
        self._flattened = _Recent()
        self._logged: set[object] = set()
        self._signatures = weakref.WeakValueDictionary[Any, Signature]()
        self._needs = weakref.WeakKeyDictionary[Signature, Needs]()

    def prepare(self, requests: Sequence[Request], step: int | None) -> "Prepared":
        """Merge `requests`, the caller's first, or raise one error that lists every problem."""
        shape = outline(requests)
        plan = self._plan(requests, shape)
        given = shape.values
        if not plan.problems:
            try:
                values = [convert(given[place]) for convert, place in plan.converters]
            except Unfit:
                pass
            else:
                if self._rules:
                    arrays = dict(zip(plan.feed_names, values, strict=True))
                    self._object(broken_rules(self._graph, self._rules, arrays), step)
                return Prepared(self, plan, requests, values, step)
        if self.mode != "off":
            self._object(self._diagnose(plan, given), step)
        return Prepared(self, plan, requests, self._as_stock(plan, requests, given), step)

    def problems(self, requests: Sequence[Request]) -> StepRefused | None:
        """The error that lists what is wrong with `requests`, or None."""
        if self.mode == "off":
            return None
        shape = outline(requests)
        found = self._diagnose(self._plan(requests, shape), shape.values)
        return refusal("the step would not run", found) if found else None

    def resolve(self, key: Any) -> tuple[tf.Tensor, ...]:
        """The dense tensors behind any feed key."""
        try:
            return resolve(self._graph, key)
        except NOT_IN_GRAPH as error:
            summary = f"{quote(key)} is not a tensor of this graph."
            problem = Problem(FeedValueError, summary, [str(error.args[0])], stock=TypeError)
        raise refusal("the key was refused", [problem])

    def flatten(self, fetches: Any) -> tuple[Fetch, ...]:
        """The distinct tensors and ops in `fetches`. Empty if one is bad, which `prepare` names."""
        leaves: list[Any] = []
        add_leaves(fetches, leaves)
        key = tuple(identify(leaves))
        entry = self._flattened.pop(key, None)
        if entry is None:
            try:
                parts = [part for leaf in leaves for part in expand_fetch(self._graph, leaf)[0]]
            except NOT_IN_GRAPH:
                return ()
            entry = (tuple(dict.fromkeys(parts)), leaves)
        self._flattened.keep(key, entry)
        return entry[0]

    def _plan(self, requests: Sequence[Request], shape: Outline) -> FeedPlan:
        plan = self._plans.pop(shape.identity, None)
        if plan is None:
            plan = FeedPlan(self._graph, requests, shape, self._intern)
            if self.mode != "off":
                self._check_needs(plan)
        if plan.resolved:
            self._plans.keep(shape.identity, plan)
        return plan

    def _intern(self, feeds: Sequence[tf.Tensor], fetches: Sequence[Fetch]) -> Signature:
        key = (frozenset(map(id, feeds)), frozenset(map(id, fetches)))
        return self._signatures.setdefault(key, Signature(tuple(feeds), tuple(fetches)))

    def _check_needs(self, plan: FeedPlan) -> None:
        signature = plan.signature
        if plan.intended:
            signature = self._intern([*signature.feeds, *plan.intended], signature.fetches)
        needs = self._needs.get(signature)
        if needs is None:
            needs = self._needs[signature] = unmet_needs(signature)
        plan.problems += plan.ignored_feeds()
        if needs.certain:
            notes = _also_perhaps(needs.doubtful)
            plan.problems.insert(0, self._missing(plan, needs.certain, notes))
        elif needs.doubtful and not plan.problems:
            note = "The step goes ahead, as TensorFlow may optimise this need away."
            self._warn([self._missing(plan, needs.doubtful, [note])], "A step may fail")

    def _missing(self, plan: FeedPlan, unfed: Sequence[Unfed], notes: Sequence[str]) -> Problem:
        feeds = [*plan.signature.feeds, *plan.intended]
        return missing_problem(
            unfed, plan.askers, feeds, can_skip_hooks=self._can_skip_hooks, notes=notes
        )

    def _diagnose(self, plan: FeedPlan, given: list[Any]) -> list[Problem]:
        found = list(plan.problems)
        arrays = {}
        for claim in plan.claims:
            try:
                arrays[claim.slot.tensor.name] = claim.slot.convert(given[claim.place])
            except Unfit as reason:
                found.append(claim.slot.problem(given[claim.place], claim.owner, reason))
        return found + broken_rules(self._graph, self._rules, arrays)

    def _object(self, problems: list[Problem], step: int | None) -> None:
        if problems and self.mode == "error":
            raise refusal(f"{_step(step)} was not run", problems)
        self._warn(problems, f"Feed problem in {_step(step)}")

    def _warn(self, problems: list[Problem], headline: str) -> None:
        for problem in problems:
            key = (problem.summary, problem.names)
            if key not in self._logged:
                self._logged.add(key)
                _log.warning("%s: %s", headline, problem)

    def _as_stock(
        self, plan: FeedPlan, requests: Sequence[Request], given: list[Any]
    ) -> list[np.ndarray]:
        arrays = merge_as_stock(self._graph, requests)
        arrays |= stock_feeds(self._graph, {c.slot.tensor: given[c.place] for c in plan.defaults})
        if plan.fetch_error:
            raise plan.fetch_error
        return [arrays[tensor] for tensor in plan.signature.feeds]

    def _explain(self, plan: FeedPlan, error: Exception, step: int | None) -> Exception:
        unfed = blamed(error, self._graph, plan.signature) if self.mode == "error" else None
        if unfed is None:
            return error
        doubtful = self._needs[plan.signature].doubtful
        notes = _also_perhaps([other for other in doubtful if other.name != unfed.name])
        notes.append("This showed only as the step ran, so it may have changed variables.")
        return refusal(f"{_step(step)} failed", [self._missing(plan, [unfed], notes)])


class Prepared:
    """One checked run: feed `values` to `signature.feeds`, and fetch `signature.fetches`."""

    __slots__ = ("_checker", "_plan", "_requests", "_step", "signature", "values")

    def __init__(
        self,
        checker: FeedChecker,
        plan: FeedPlan,
        requests: Sequence[Request],
        values: list[np.ndarray],
        step: int | None,
    ) -> None:
        self.signature = plan.signature
        self.values = values
        self._checker = checker
        self._plan = plan
        self._requests = requests
        self._step = step

    def results(self, flat: Sequence[Any]) -> list[Any]:
        """Each request's result, from those of `signature.fetches`."""
        plan = self._plan
        leaves = [flat[i] for i in plan.firsts]
        for leaf, build, parts in plan.composites:
            leaves[leaf] = build([flat[i] for i in parts])
        take = iter(leaves).__next__
        return [None if r[1] is None else rebuild(r[1], take) for r in self._requests]

    def explain(self, error: Exception) -> Exception:
        """TensorFlow's "You must feed" as a `MissingFeedError`; any other error as it is."""
        return self._checker._explain(self._plan, error, self._step)

    def owners_of(self, op: tf.Operation) -> list[int]:
        """The indexes of the requests whose fetches need `op`."""
        feeds = self.signature.feeds
        askers = enumerate(self._plan.askers)
        return [i for i, asker in askers if op in upstream(asker.fetches, feeds)]


def _step(step: int | None) -> str:
    return "the step" if step is None else f"step {step}"


def _also_perhaps(doubtful: Sequence[Unfed]) -> list[str]:
    names = ", ".join(capped([unfed.name for unfed in doubtful]))
    return [f"The step may also need {names}."] if doubtful else []
