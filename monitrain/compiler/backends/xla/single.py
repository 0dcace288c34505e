"""`XlaRun`: one run of a session, compiled. Its random numbers are still the session's own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.compiler import Endpoints, PreparedRun
from monitrain._tf.graph import is_stateful
from monitrain.compiler.agreement import first_difference, nudge
from monitrain.compiler.backends.xla import ops
from monitrain.compiler.backends.xla.call import XlaCall
from monitrain.compiler.backends.xla.flatten import FlatStep
from monitrain.compiler.backends.xla.nodes import Value
from monitrain.compiler.backends.xla.translate import tensor_of, translate
from monitrain.compiler.step import Step
from monitrain.compiler.variables import WrittenVariables, written_by
from monitrain.graph import PLACEHOLDERS, upstream


class XlaRun:
    """The one run of `step`, which must have no obstacles but the random ops of `ops.DRAWN`.

    The first call is a plain run, with which the compiled one is compared. A call that meets a bad
    input, or makes a NaN or an infinity, is undone and made plainly with the same random numbers.

    Attributes:
        fallback: Why it must not be called again, or None.
        compiled_runs: How many calls got their results from XLA.
    """

    def __init__(self, session: tf.compat.v1.Session, step: Step) -> None:
        self._session, self._step, self._flat = session, step, FlatStep(step)
        (self._run,) = step.runs
        self._random = [node for node in self._flat.nodes if node.kind in ops.DRAWN]
        self._drawn = [node.op.outputs[0] for node in self._random]
        self._tensors = list(self._flat.fetched)
        self._targets = [f for f in self._run.fetches if isinstance(f, tf.Operation)]
        places = {tensor: place for place, tensor in enumerate(self._tensors)}
        self._places = [places.get(fetch, -1) for fetch in self._run.fetches]
        self._call: XlaCall | None = None
        self.compiled_runs = 0
        self.fallback = None if self._draws_apart() else "A random op cannot run by itself."

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        """What `Session.run` returns for the fetches."""
        found = self._run_first(values) if self._call is None else self._run_compiled(values)
        found = [*(v.copy() if type(v) is np.ndarray else v for v in found), None]
        return [found[place] for place in self._places]

    def _run_compiled(self, values: Sequence[Any]) -> list[Any]:
        assert self._call
        values = [*values, *(self._draw.run(self._draw_feeds) if self._drawn else ())]
        results, _, is_sound, before = self._call(values)
        if is_sound and all(np.isfinite(result).all() for result in results):
            self.compiled_runs += 1
            return results
        self._variables.write(before())
        self.fallback = "An op got a value that XLA and TensorFlow's kernels treat differently."
        return self._run_with_draws(values)

    def _run_first(self, values: Sequence[Any]) -> list[Any]:
        self._variables = variables = WrittenVariables(self._session, self._step)
        try:
            before = variables.read()
        except tf.errors.FailedPreconditionError:
            self.fallback = "A variable that the run writes has no value yet."
            return self._prepare(self._run.feeds, [*self._tensors, *self._targets]).run(values)
        fetches = [*self._tensors, *self._drawn, *self._targets]
        found = list(map(np.array, self._prepare(self._run.feeds, fetches).run(values)))
        results, draws = found[: len(self._tensors)], found[len(self._tensors) :]
        after = variables.read()
        try:
            self._compile(draws)
            self._compare([*values, *draws], before, [*after, *results])
        except Exception as error:  # Tracing and compiling fail in many ways, all harmless.
            self.fallback = f"XLA cannot compile the run: {error}"
        finally:
            variables.write(after)
        return [result[()] for result in results]

    def _compile(self, draws: list[np.ndarray]) -> None:
        step, flat = self._step, self._flat
        sizes = [node.op.inputs[0] for node in self._random]
        shapes = (
            np.array(d.shape, t.dtype.as_numpy_dtype) for t, d in zip(sizes, draws, strict=True)
        )
        feeds = {**step.constants, **dict(zip(sizes, shapes, strict=True))}
        if draws:
            self._draw, self._draw_feeds = self._prepare(feeds, self._drawn), list(feeds.values())
        given = [*flat.feeds[0], *(node.outputs[0] for node in self._random)]
        dimensions = [*(step.shapes[feed] for feed in self._run.feeds), *(d.shape for d in draws)]
        specs = list(map(tf.TensorSpec, dimensions, (v.tensor.dtype.base_dtype for v in given)))

        def body(tensors: dict[Value, tf.Tensor], *arguments: tf.Tensor) -> list[tf.Tensor]:
            tensors.update(zip(given, arguments, strict=True))
            passed = translate((n for n in flat.nodes if n.kind not in ops.DRAWN), tensors)
            return [passed, *(tensor_of(value, tensors) for value in flat.fetched.values())]

        self._call = XlaCall(self._session, flat, written_by(step), body, specs)

    def _compare(self, values: list[Any], before: list[Any], plain: list[Any]) -> None:
        assert self._call
        variables, count = self._variables, len(before)
        variables.write(before)
        outcome = self._call(values)
        compiled = [*map(np.array, [*variables.read(), *outcome.results])]
        start = [*before, *map(np.zeros_like, plain[count:])]
        differs = first_difference(start, plain, compiled)
        if differs is not None:
            variables.write(nudge(before))
            results = list(map(np.array, self._run_with_draws(values)))
            differs = first_difference(start, plain, compiled, [*variables.read(), *results])
        if differs is not None or not outcome.checks_passed:
            self.fallback = "XLA and TensorFlow's own kernels gave different values."

    def _run_with_draws(self, values: Sequence[Any]) -> list[Any]:
        feeds = [*self._run.feeds, *self._drawn]
        return self._prepare(feeds, [*self._tensors, *self._targets]).run(values)

    def _prepare(self, feeds: Any, fetches: Sequence[Any]) -> PreparedRun:
        return PreparedRun(self._session, Endpoints.of(feeds, fetches), inline=True)

    def _draws_apart(self) -> bool:
        """Whether each random op runs exactly once, and can run without the rest of the run."""
        random = {node.op for node in self._random}
        if any(node.guard or node.op.graph is not self._session.graph for node in self._random):
            return False
        alone = upstream(random, [*self._step.constants, *(op.inputs[0] for op in random)])
        without = upstream(self._run.fetches, [*self._run.feeds, *self._drawn])
        needs_more = (is_stateful(op) or op.type in PLACEHOLDERS for op in alone.keys() - random)
        return random.isdisjoint(without) and not any(needs_more)
