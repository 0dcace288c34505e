"""`NumericsWatch`: running training steps so that a divergence can be explained."""

import functools
import io
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from monitrain._tf.graph import config_of
from monitrain.diagnostics.numerics.blame import Cause
from monitrain.diagnostics.numerics.plan import WatchPlan, make_plan
from monitrain.diagnostics.numerics.replay import Replay
from monitrain.diagnostics.numerics.report import describe_divergence, is_finite, is_inexact
from monitrain.graph import Fetch, Signature, changes_state, variable_ops

v1 = tf.compat.v1

_ATTEMPTS_WITH_OTHER_DRAWS = 20

Arrays = Mapping[Any, np.ndarray]


class NumericsWatch:
    """Runs steps as they are, keeping what it takes to replay one that diverges.

    Args:
        session: The session to run in. A replay runs in another, with the same config.
        directory: Where a diverging batch is saved; None for a temporary directory.
        loss: Must stay finite when fetched, like any scalar that `tf.gradients` was given.
    """

    def __init__(
        self, session: tf.compat.v1.Session, directory: str | None, *, loss: tf.Tensor | None = None
    ) -> None:
        self._session = session
        self._directory = directory
        self._plan = functools.lru_cache(64)(
            lambda feeds, fetches: make_plan(Signature(feeds, fetches), loss)
        )

    def run(
        self,
        signature: Signature,
        values: Sequence[np.ndarray],
        step: int,
        options: tf.compat.v1.RunOptions | None = None,
        run_metadata: tf.compat.v1.RunMetadata | None = None,
    ) -> list[Any]:
        """The values of the fetches, or a `DivergedError` that names the op to blame."""
        plan = self._plan(signature.feeds, signature.fetches)
        feeds = dict(zip(signature.feeds, values, strict=True))
        before = self._read(plan.reads)
        results, batch, draws = self._session.run(
            [list(signature.fetches), plan.batch, plan.draws], feeds, options, run_metadata
        )
        fetched = dict(zip(signature.fetches, results, strict=True))
        losses = {t: fetched[t] for t in plan.losses if _is_bad_scalar(fetched[t])}
        after = self._read({op: read for op, read in plan.reads.items() if is_inexact(read.dtype)})
        variables = self._newly_non_finite(before, after)
        if not (losses or variables):
            return results
        inputs = feeds | dict(zip(plan.batch, batch, strict=True))
        targets = [*losses, *(filter(changes_state, signature.ops) if variables else ())]
        try:
            replay = Replay(targets, inputs, dict(zip(plan.draws, draws, strict=True)), before)
            cause = self._find_cause(replay, plan, [*losses] or variables)
        except (tf.errors.OpError, ValueError) as error:  # The divergence must still be reported.
            reason = getattr(error, "message", str(error)).strip().splitlines()[-1]
            details = [f"The step could not be replayed to find the op: {reason}"]
        else:
            if cause and not losses and self._is_deliberate(cause, variables, after):
                return results
            details = _explain(replay, plan, cause)
        raise describe_divergence(
            step,
            {tensor.name: value for tensor, value in losses.items()},
            [op.name for op in variables],
            inputs,
            [*details, *self._save(inputs, step)],
        )

    def _read(self, reads: Mapping[tf.Operation, tf.Tensor]) -> dict[tf.Operation, np.ndarray]:
        """The values of those variables that have one."""
        try:
            return self._session.run(dict(reads)) if reads else {}
        except tf.errors.FailedPreconditionError:
            each = [self._read({op: read}) for op, read in reads.items() if len(reads) > 1]
            return {op: value for found in each for op, value in found.items()}

    def _newly_non_finite(self, before: Arrays, after: Arrays) -> list[tf.Operation]:
        """The variables with new non-finite values. Those of metrics are not the model's."""
        bad = [
            op
            for op, value in after.items()
            if op in before and not is_finite(value) and _has_new_faults(before[op], value)
        ]
        local = self._names(v1.GraphKeys.LOCAL_VARIABLES) if bad else ()
        return sorted((op for op in bad if op.name not in local), key=lambda op: op.name)

    def _names(self, collection: str) -> set[str]:
        variables = self._session.graph.get_collection(collection)
        return {op.name for variable in variables for op in variable_ops(variable)}

    def _is_deliberate(self, cause: Cause, variables: list[tf.Operation], after: Arrays) -> bool:
        """Whether the step only put a constant infinity in a variable that is not trained."""
        trained = self._names(v1.GraphKeys.TRAINABLE_VARIABLES)
        harmless = (op.name not in trained and not np.isnan(after[op]).any() for op in variables)
        return cause.given and cause.op.type == "Const" and all(harmless)

    def _find_cause(
        self, replay: Replay, plan: WatchPlan, results: Sequence[Fetch]
    ) -> Cause | None:
        if plan.hidden_reader:
            raise ValueError(
                f"{plan.hidden_reader.name} reads its batch inside a function or loop."
            )
        attempts = _ATTEMPTS_WITH_OTHER_DRAWS if plan.hidden_draws else 1
        return replay.find_cause(results, attempts, config_of(self._session))

    def _save(self, inputs: Arrays, step: int) -> list[str]:
        """Save the batch under its tensors' names, and say where."""
        if not inputs:
            return []
        content = io.BytesIO()
        arrays: dict[str, Any] = {t.name: _portable(t, value) for t, value in inputs.items()}
        np.savez(content, **arrays)
        try:
            directory = self._directory or tempfile.mkdtemp(prefix="monitrain-")
            path = tf.io.gfile.join(directory, f"diverged-step-{step}.npz")
            tf.io.gfile.makedirs(directory)
            with tf.io.gfile.GFile(path, "wb") as file:
                file.write(content.getvalue())
        except (tf.errors.OpError, OSError) as error:
            return [f"The batch could not be saved: {error}"]
        return [f"The batch is saved in {path}"]


def _is_bad_scalar(value: Any) -> bool:
    return np.ndim(value) == 0 and not is_finite(value)


def _has_new_faults(old: np.ndarray, new: np.ndarray) -> bool:
    if np.shape(old) != np.shape(new):
        return is_finite(old)
    return bool((np.isfinite(old) & ~np.isfinite(new) | ~np.isnan(old) & np.isnan(new)).any())


def _portable(tensor: tf.Tensor, value: np.ndarray) -> np.ndarray:
    """`value` in a type that NumPy loads without pickle or extensions."""
    value = np.asarray(value)
    if tensor.dtype == tf.string:
        return np.array([tf.compat.as_bytes(item) for item in value.flat]).reshape(value.shape)
    return value.astype(np.float32) if tensor.dtype == tf.bfloat16 else value


def _explain(replay: Replay, plan: WatchPlan, cause: Cause | None) -> list[str]:
    if cause is None:
        lines = ["A replay of the step, one op at a time, stayed finite, so no op can be named."]
    elif cause.given:
        lines = [f"The bad value was there from the start, in {replay.describe(cause.op)}:"]
        lines.append(f"  {cause.output}")
    else:
        lines = [f"The bad value was made by {replay.describe(cause.op)}:"]
        lines += [f"  in   {description}" for description in cause.inputs]
        lines.append(f"  out  {cause.output}")
    if plan.hidden_draws:
        lines.append("Random ops inside a cond, loop or function drew new numbers in the replay.")
    return lines
