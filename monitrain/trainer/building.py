"""Calls the build function for each of a Trainer's calls."""

import functools
import gc
import itertools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from monitrain._tf.summaries import collecting_v2_summaries
from monitrain.config import Config
from monitrain.data import Source
from monitrain.errors import UsageError
from monitrain.graph import plain_variables
from monitrain.model import Model
from monitrain.model.building import Built, build_model
from monitrain.model.parameters import FACTS
from monitrain.trainer.accumulation import build_accumulating

# Earlier graphs are reference cycles whose memory lies outside Python, where the collector does
# not count it. A collection takes 0.2 s, so small graphs share one.
_BUILDS_PER_COLLECTION, _LARGE = 8, 1_000_000
_builds = itertools.count(1)


class Builder:
    """Builds afresh each time, so that changed flags and files take effect.

    Old code often numbers its layers with a module's counter, so a second call names the same
    variables differently, and their checkpoints would fit no other process. Then the first graph
    is used again.
    """

    def __init__(self, build: Any, params: Mapping[str, Any], config: Config) -> None:
        self._build, self._params, self._freeze = build, dict(params), tuple(config.freeze)
        self._accumulate = config.accumulate
        self._earlier: tuple[Built, list[str], int] | None = None

    def __call__(self, facts: Mapping[str, Any], seed: int) -> Built:
        if isinstance(self._build, Model):
            if self._params or self._freeze or self._accumulate > 1:
                raise UsageError(
                    "params, freeze and accumulate need a build function, not a built Model."
                )
            return Built(self._build, {})
        if not callable(self._build):
            raise UsageError(f"Trainer takes a build function or an mt.Model, not {self._build!r}.")
        build = functools.partial(
            build_model, self._build, self._params, seed=seed, facts=facts, freeze=self._freeze
        )
        with collecting_v2_summaries():
            built = (
                build() if self._accumulate == 1 else build_accumulating(build, self._accumulate)
            )
        graph = built.model.graph
        if next(_builds) % _BUILDS_PER_COLLECTION == 0 or _elements(graph) > _LARGE:
            gc.collect()
        names, size = [variable.name for variable in plain_variables(graph)], graph.version
        if self._earlier:
            earlier, earlier_names, earlier_size = self._earlier
            renamed = names != earlier_names and size == earlier_size
            if renamed and _computes(graph, size) == _computes(earlier.model.graph, size):
                return earlier
        self._earlier = built, names, size
        return built


class Facts(dict[str, Any]):
    """What the data tells a build function. A generator is asked for a batch only if need be."""

    def __init__(self, source: Source) -> None:
        self._source, self._known = source, source.facts() if source.reads_ahead else None
        super().__init__({name: functools.partial(self._ask, name) for name in FACTS})

    def known(self, name: str) -> Any:
        """The fact, if it can be had without making a batch."""
        return (self._known or {}).get(name)

    def _ask(self, name: str) -> Any:
        if self._known is None:
            self._known = self._source.facts()
        found = self._known.get(name)
        return found() if callable(found) else found


def _elements(graph: tf.Graph) -> int:
    constants = (op.outputs[0] for op in graph.get_operations() if op.type == "Const")
    return sum(each.shape.num_elements() or 0 for each in (*constants, *plain_variables(graph)))


def _computes(graph: tf.Graph, size: int) -> list[Any]:
    """The first `size` ops, without their names."""
    ops = graph.get_operations()[:size]
    places = {op: place for place, op in enumerate(ops)}

    def settings(op: tf.Operation) -> dict[str, Any]:
        attrs = op.node_def.attr.items()
        return {name: attr for name, attr in attrs if not _holds_a_name(name, attr)}

    return [(op.type, [places.get(t.op) for t in op.inputs], settings(op)) for op in ops]


def _holds_a_name(name: str, attr: Any) -> bool:
    is_function = attr.HasField("func") or attr.list.func
    return bool(is_function or name.startswith("_") or name.endswith(("name", "token", "metadata")))
