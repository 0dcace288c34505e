"""Takes requests apart and puts results together. This runs on every step.

`isinstance` and `hash` are slow on TensorFlow's classes, so the common cases test exact types,
and tensors are known by `id`.
"""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from monitrain._tf.feeds import SymbolicTensor, expand_feed

CALLER = "your run() call"

_ELEMENTS = frozenset({SymbolicTensor, tf.Operation})
_NAMES = frozenset({str, bytes})


class Request(NamedTuple):
    """What one owner wants from a run. `defaults` give way to any other feed of their tensor."""

    owner: str
    fetches: Any
    feed_dict: Mapping[Any, Any] | None
    defaults: Mapping[Any, Any] | None = None


@dataclasses.dataclass(eq=False)
class Unsplit:
    """Stands for a nested or composite key whose value does not have the key's parts."""

    key: Any
    error: Exception


class Outline(NamedTuple):
    """The fetches, feed keys and values of a step's requests, as flat lists."""

    identity: tuple[Any, ...]  # Equal for equal requests while `leaves` and `keys` are alive.
    leaves: list[Any]
    keys: list[Any]
    values: list[Any]
    ends: list[int]  # Three for each request: where its leaves, its feeds and its defaults end.


def outline(requests: Sequence[Request]) -> Outline:
    leaves: list[Any] = []
    keys: list[Any] = []
    values: list[Any] = []
    ends: list[int] = []
    owners: list[str] = []
    for owner, fetches, feed_dict, defaults in requests:
        if type(fetches) in _ELEMENTS:
            leaves.append(fetches)
        elif fetches is not None or not owners:  # Only a hook may fetch None.
            add_leaves(fetches, leaves)
        if feed_dict is not None:
            _add_feeds(feed_dict, keys, values)
        fed = len(keys)
        if defaults is not None:
            _add_feeds(defaults, keys, values)
        ends += (len(leaves), fed, len(keys))
        owners.append(owner)
    return Outline((*owners, *ends, *identify(leaves + keys)), leaves, keys, values, ends)


def identify(items: list[Any]) -> list[Any]:
    return [item if type(item) in _NAMES else id(item) for item in items]


def _add_feeds(feed_dict: Any, keys: list[Any], values: list[Any]) -> None:
    if type(feed_dict) is not dict and not hasattr(feed_dict, "items"):
        if not isinstance(feed_dict, list | tuple) or feed_dict:
            keys.append(Unsplit(feed_dict, TypeError("feed_dict must be a dict")))
            values.append(None)
        return
    for key, value in feed_dict.items():
        if type(key) is SymbolicTensor or type(key) is str:
            keys.append(key)
            values.append(value)
            continue
        try:
            pairs = _split(key, value)
        except Exception as error:  # Registered expansions may raise anything.
            pairs = [(Unsplit(key, error), value)]
        keys += [pair[0] for pair in pairs]
        values += [pair[1] for pair in pairs]


def _split(key: Any, value: Any) -> list[tuple[Any, Any]]:
    if not tf.nest.is_nested(key):
        return expand_feed(key, value)
    keys, values = tf.nest.flatten(key), tf.nest.flatten(value)
    if len(keys) != len(values):
        raise ValueError(f"the key has {len(keys)} parts and the value has {len(values)}")
    return [pair for part in zip(keys, values, strict=True) for pair in expand_feed(*part)]


def _children(fetch: Any) -> Any:
    """What a container holds, or None for a leaf. `tf.nest` differs from `Session.run` here."""
    if isinstance(fetch, list | tuple):
        return fetch
    if isinstance(fetch, Mapping):
        return fetch.values()
    fields = getattr(fetch.__class__, "__attrs_attrs__", None)
    return None if fields is None else [getattr(fetch, field.name) for field in fields]


def add_leaves(fetch: Any, leaves: list[Any]) -> None:
    kind = type(fetch)
    children = fetch.values() if kind is dict else fetch if kind is list else _children(fetch)
    if children is None:
        leaves.append(fetch)
        return
    for child in children:
        if type(child) in _ELEMENTS:
            leaves.append(child)
        else:
            add_leaves(child, leaves)


def rebuild(fetch: Any, take: Callable[[], Any]) -> Any:
    """`fetch` with each leaf replaced by `take()`, in the containers `Session.run` returns."""
    kind = type(fetch)
    if kind in _ELEMENTS:
        return take()
    if kind is dict:
        return {key: rebuild(child, take) for key, child in fetch.items()}
    children = fetch if kind is list else _children(fetch)
    if children is None:
        return take()
    results = [rebuild(child, take) for child in children]
    if isinstance(fetch, list):
        return results
    if fetch.__class__ is tuple:  # `__class__` sees through Keras's tracking wrappers.
        return tuple(results)
    if isinstance(fetch, collections.defaultdict):
        return collections.defaultdict(fetch.default_factory, zip(fetch, results, strict=True))
    if isinstance(fetch, Mapping):
        return kind(zip(fetch, results, strict=True))
    return fetch.__class__(*results)
