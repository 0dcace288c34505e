"""Users' own checks on the values of a step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain.errors import UsageError, unknown_name
from monitrain.feeds.problems import FeedValueError, Problem, quote

Rule = Callable[[Mapping[Any, np.ndarray]], str | None]


class _NotFed(KeyError):
    pass


class _Feeds(Mapping[Any, np.ndarray]):
    """Arrays by tensor, by "y:0" or by "y". It notes which ones are read."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._arrays = arrays
        self.read: list[str] = []

    def __getitem__(self, key: Any) -> np.ndarray:
        name = key if isinstance(key, str) else key.name
        name = name if ":" in name else f"{name}:0"
        if name not in self._arrays:
            raise _NotFed(key)
        self.read.append(name)
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


def broken_rules(
    graph: tf.Graph, rules: Sequence[Rule], arrays: dict[str, np.ndarray]
) -> list[Problem]:
    problems = []
    for rule in rules:
        feeds = _Feeds(arrays)
        try:
            complaint = rule(feeds)
        except _NotFed as absent:
            _require_known(graph, rule, absent.args[0])
            continue
        if complaint is None:
            continue
        if not isinstance(complaint, str):
            raise UsageError(
                f"The feed rule {_name(rule)} returned {quote(complaint)}. "
                "Return None for good feeds, or a string that says what is wrong."
            )
        summary = f"the feeds break the rule {_name(rule)}."
        problems.append(Problem(FeedValueError, summary, complaint.splitlines(), tuple(feeds.read)))
    return problems


def _require_known(graph: tf.Graph, rule: Rule, key: Any) -> None:
    """A misspelt name would otherwise switch its rule off for good."""
    if not isinstance(key, str):
        return
    try:
        graph.as_graph_element(key)
    except (KeyError, ValueError):
        names = [op.name for op in graph.get_operations() if op.type.startswith("Placeholder")]
        unknown = unknown_name("tensor", key, names)
        raise UsageError(f"The feed rule {_name(rule)} cannot run. {unknown}") from None


def _name(rule: Rule) -> str:
    named = getattr(rule, "func", rule)  # Sees through functools.partial.
    return getattr(named, "__name__", type(named).__name__)
