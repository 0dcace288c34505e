"""`Predictor`: a model's outputs for all of some data."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compat import v1

from monitrain._tf.graph import editing
from monitrain.errors import UsageError
from monitrain.graph import VARIABLES, op_types
from monitrain.runtime.evaluation.batches import Batches
from monitrain.runtime.evaluation.runner import BatchRunner, fed_tensors
from monitrain.runtime.evaluation.setup import Feeds, Setup
from monitrain.runtime.evaluation.snapshots import Snapshots

_DRAWS_FROM_A_SEED = re.compile(
    "Rng|State(less|ful)(Random|Uniform|Standard|Truncated|Multinomial|Parameterized)"
)


class Noise:
    """How far predictions have drawn random numbers, so that each call gets new ones.

    Attributes:
        batches: How many were predicted.
        generators: The states of `tf.random.Generator`s and Keras seed generators, by name.
    """

    def __init__(self) -> None:
        self.batches = 0
        self.generators: dict[str, Any] = {}


class Predictor:
    """Joins the batches' outputs.

    Args:
        draw: Gives the feed that decides the random numbers of the nth batch ever predicted.

    Attributes:
        fetches: What the outputs run on each batch.
    """

    def __init__(
        self, outputs: Mapping[str, Any], setup: Setup, draw: Callable[[int], Feeds]
    ) -> None:
        if not outputs:
            raise UsageError(
                'There is nothing to predict. Give the Model outputs={"name": tensor}.'
            )
        self._outputs, self.setup, self._draw = outputs, setup, draw
        self.fetches = setup.checker.flatten(dict(outputs))
        self._prepared: dict[frozenset[int], tuple[BatchRunner, dict[str, Snapshots]]] = {}

    def runner(self, batches: Batches) -> BatchRunner:
        return self._prepare(batches)[0]

    def predict(self, session: v1.Session, batches: Batches, noise: Noise) -> dict[str, np.ndarray]:
        runner, generators = self._prepare(batches)

        def feeds(index: int) -> Feeds:
            noise.batches += 1
            return {**self.setup.feeds(index), **self._draw(noise.batches - 1)}

        with runner.running(session, batches):
            for name in generators.keys() & noise.generators.keys():
                generators[name].put(session, noise.generators[name])
            rows = [results for _, results in runner.results(session, batches, feeds)]
            noise.generators |= {name: each.take(session) for name, each in generators.items()}
        columns = zip(self._outputs, zip(*rows, strict=True), strict=True)
        return {name: _joined(name, parts) for name, parts in columns}

    def _prepare(self, batches: Batches) -> tuple[BatchRunner, dict[str, Snapshots]]:
        setup, sample = self.setup, batches.samples[0]
        key = frozenset(map(id, fed_tensors(sample, setup)))
        if key not in self._prepared:
            with editing(setup.graph), setup.graph.name_scope(None):
                runner = BatchRunner(list(self._outputs.values()), sample, setup)
                seeded = any(map(_DRAWS_FROM_A_SEED.match, op_types(runner.ops)))
                states = filter(_may_hold_a_seed, runner.written if seeded else ())
                self._prepared[key] = runner, {op.name: Snapshots([op]) for op in states}
        return self._prepared[key]


def _may_hold_a_seed(state: tf.Operation) -> bool:
    if state.type not in VARIABLES:
        return False
    return state.get_attr("dtype").is_integer and len(state.get_attr("shape").dim) == 1


def _joined(name: str, parts: Sequence[np.ndarray]) -> np.ndarray:
    """Batches one after another; a scalar output gives one value for each batch."""
    shapes = {np.shape(part)[1:] for part in parts}
    if len(shapes) > 1:
        raise UsageError(
            f"The output {name!r} has rows of different shapes, {sorted(shapes)[:2]}, so they make "
            "no single array. Call predict on each batch."
        )
    return np.concatenate([np.atleast_1d(part) for part in parts])
