"""Telling diverged weights from variables that hold NaN or infinity on purpose."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.graph import is_stateful
from monitrain.checkpoints import contents
from monitrain.checkpoints.contents import Item
from monitrain.graph import is_random_type, is_statistic, upstream

Findings = dict[str, set[str]]  # For each variable, which of "nan", "inf" and "-inf" it holds.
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


def _examine(session: Any, tensors: list[tuple[str, tf.Tensor]]) -> Findings:
    """Fetch in few runs, but never a whole large model at once."""
    batches = collections.defaultdict(list)
    elements = 0
    for name, tensor in tensors:
        elements += tensor.shape.num_elements() or 0
        batches[elements // _FETCH_ELEMENTS].append((name, tensor))
    return nonfinite(
        (name, value)
        for batch in batches.values()
        for (name, _), value in zip(batch, session.run([t for _, t in batch]), strict=True)
    )


def _is_self_contained(tensor: tf.Tensor) -> bool:
    """Whether it can be computed again with no feed, no input data and no trained variable."""
    return not any(
        op.type == "Placeholder" or (is_stateful(op) and not is_random_type(op.type))
        for op in upstream([tensor])
    )


class Health:
    """Watches what training computes: weights, optimiser state and normalisation statistics.

    One of those has diverged if it holds a kind of value that it did not start with.
    """

    def __init__(self, items: Iterable[Item], graph: tf.Graph) -> None:
        self._variables = {first.op: first for first, *_ in contents.global_variables(graph)}
        self.floats: dict[str, list[Item]] = {}
        for item in items:
            if item.dtype.is_floating or item.dtype.is_complex:
                self.floats.setdefault(item.name, []).append(item)
        self.allowed: Findings = {}  # What variables hold on purpose.

    def examine(self, session: Any) -> Findings:
        """Look at the live variables."""
        items = (item for parts in self.floats.values() for item in parts)
        return _examine(session, [(item.name, item.tensor) for item in items])

    def allow(self, found: Mapping[str, Iterable[str]]) -> None:
        for name, kinds in found.items():
            self.allowed.setdefault(name, set()).update(kinds)

    def allow_initial(self, session: Any, found: Findings) -> None:
        """Accept what a run starts from: any infinity, and NaN too where the values were fed."""
        for name in self.diverged(session, found):
            was_fed = any(op.type == "Placeholder" for op in upstream(self._initial(name)))
            self.allow({name: found[name] if was_fed else found[name] - {"nan"}})

    def diverged(self, session: Any, found: Findings) -> list[str]:
        def is_unexpected(name: str) -> bool:
            return not found[name] <= self.allowed.get(name, set())

        suspects = [name for name in found if is_unexpected(name) and self._is_watched(name)]
        initial = [(n, t) for n in suspects for t in self._initial(n) if _is_self_contained(t)]
        self.allow(_examine(session, initial))
        return sorted(filter(is_unexpected, suspects))

    def _is_watched(self, name: str) -> bool:
        op = self.floats[name][0].source
        return op in self._variables and bool(
            self._variables[op].trainable or is_statistic(op) or contents.is_optimizer_state(op)
        )

    def _initial(self, name: str) -> list[tf.Tensor]:
        return [self._variables[item.source].initializer.inputs[1] for item in self.floats[name]]
