"""Telling diverged weights from variables that hold NaN or infinity on purpose."""

import collections
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain import graphs
from monitrain.checkpoints import contents
from monitrain.checkpoints.contents import Item

Findings = dict[str, set[str]]  # For each variable, which of "nan", "inf" and "-inf" it holds.
_STATISTICS = re.compile(r"(moving|running)_(mean|var)")
_FETCH_ELEMENTS = 2**26


def nonfinite(values: Iterable[tuple[str, Any]]) -> Findings:
    found: Findings = collections.defaultdict(set)
    for name, value in values:
        with np.errstate(all="ignore"):
            if np.isfinite(np.sum(value)):  # One pass and no temporary array, in the usual case.
                continue
            for part in (value.real, value.imag) if np.iscomplexobj(value) else (value,):
                tests = {"nan": np.isnan(part), "inf": part == np.inf, "-inf": part == -np.inf}
                found[name] |= {kind for kind, hits in tests.items() if hits.any()}
    return {name: kinds for name, kinds in found.items() if kinds}


class Health:
    """Watches what training computes: weights, optimiser state and normalisation statistics.

    One of those has diverged if it holds a kind of value that it did not start with.
    """

    def __init__(self, items: Iterable[Item], graph: tf.Graph) -> None:
        self._graph = graph
        self.floats: dict[str, list[Item]] = {}
        for item in items:
            if item.dtype.is_floating or item.dtype.is_complex:
                self.floats.setdefault(item.name, []).append(item)
        self.excused: Findings = {}

    def examine(self, session: Any) -> Findings:
        """Look at the live variables, a bounded amount at a time."""
        batches: list[list[Item]] = [[]]
        size = 0
        for item in (item for parts in self.floats.values() for item in parts):
            if size > _FETCH_ELEMENTS:
                batches.append([])
                size = 0
            batches[-1].append(item)
            size += item.tensor.shape.num_elements() or 0
        return nonfinite(
            (item.name, value)
            for batch in batches
            for item, value in zip(batch, session.run([i.tensor for i in batch]), strict=True)
        )

    def excuse(self, found: Mapping[str, Iterable[str]]) -> None:
        for name, kinds in found.items():
            self.excused.setdefault(name, set()).update(kinds)

    def excuse_start(self, session: Any, found: Findings) -> None:
        """Accept what a run starts from, which may have been fed or loaded, unless it is a NaN
        that the variable's own initial value cannot account for."""
        for name in self.diverged(session, found):
            was_fed = self._initial_kinds(session, name) is None
            self.excuse({name: found[name] if was_fed else found[name] - {"nan"}})

    def diverged(self, session: Any, found: Findings) -> list[str]:
        suspects = [name for name in found if self._unexcused(name, found) and self._watched(name)]
        for name in suspects:
            self.excuse({name: self._initial_kinds(session, name) or ()})
        return sorted(name for name in suspects if self._unexcused(name, found))

    def _unexcused(self, name: str, found: Findings) -> set[str]:
        return found[name] - self.excused.get(name, set())

    def _watched(self, name: str) -> bool:
        op = self.floats[name][0].source
        variable = self._variables().get(op)
        if variable is None:
            return False
        return bool(
            variable.trainable or _STATISTICS.search(op.name) or contents.is_optimizer_state(op)
        )

    def _variables(self) -> dict[tf.Operation, Any]:
        return contents.variables_by_op(self._graph, tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)

    def _initial_kinds(self, session: Any, name: str) -> set[str] | None:
        """What the initial value holds, or None if it has to be fed."""
        variables = self._variables()
        initial = [variables[item.source].initializer.inputs[1] for item in self.floats[name]]
        types = {op.type for op in graphs.upstream(initial)}
        if "Placeholder" in types:
            return None
        if types & contents.VARIABLES:  # It would now give another variable's present value.
            return set()
        return nonfinite((name, value) for value in session.run(initial)).get(name, set())
