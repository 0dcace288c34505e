"""`XlaLoop`: a step, compiled as a loop over the rows of some buffers."""

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from monitrain.compiler.backends.xla.call import Outcome, XlaCall
from monitrain.compiler.backends.xla.flatten import FlatStep
from monitrain.compiler.backends.xla.nodes import Value
from monitrain.compiler.backends.xla.translate import tensor_of, translate
from monitrain.compiler.step import Step
from monitrain.compiler.variables import written_by

_Tensors = dict[Value, tf.Tensor]


class XlaLoop:
    """Compiles `step`, which must have no obstacles. Making one changes no variable."""

    def __init__(
        self, session: tf.compat.v1.Session, step: Step, buffers: Mapping[tf.Tensor, np.ndarray]
    ) -> None:
        self._step, self._buffers, self._flat = step, buffers, FlatStep(step)
        specs = [tf.TensorSpec([2], tf.int32)]
        specs += [tf.TensorSpec(rows.shape, feed.dtype) for feed, rows in buffers.items()]
        self._call = XlaCall(session, self._flat, written_by(step), self._loop, specs)
        self._loss_type = None if step.loss is None else step.loss.dtype.as_numpy_dtype
        self.run(0, 0)

    def run(self, start: int, stop: int) -> Outcome:
        """Run steps `start` to `stop` of the buffers. The one result is the last loss, or None.

        A loss that is not finite makes the call unsound too. Such a call may have ended early.
        """
        bounds = np.array((start, stop), np.int32)
        (loss,), passed, is_sound, before = self._call([bounds, *self._buffers.values()])
        is_sound = is_sound and math.isfinite(loss)
        return Outcome([self._loss_type and self._loss_type(loss)], passed, is_sound, before)

    def _loop(self, handles: _Tensors, bounds: tf.Tensor, *buffers: tf.Tensor) -> list[tf.Tensor]:
        rows, (start, stop) = (
            dict(zip(map(id, self._buffers), buffers, strict=True)),
            tf.unstack(bounds),
        )
        _, *results = tf.while_loop(
            lambda number, passed, loss: (number < stop) & tf.math.is_finite(loss) & passed,
            lambda number, *_: (number + 1, *self._one_step(dict(handles), number, rows)),
            (start, True, tf.zeros([], tf.float64)),
        )
        return results

    def _one_step(
        self, tensors: _Tensors, number: tf.Tensor, rows: dict[int, tf.Tensor]
    ) -> list[tf.Tensor]:
        """Whether all checks passed, and the loss."""
        flat = self._flat
        for index, fed in enumerate(flat.feeds):
            row = number * len(flat.feeds) + index
            tensors |= {v: tf.gather(rows[id(v.tensor)], row) for v in fed if v.varies}
        passed = translate(flat.nodes, tensors)
        loss = 0 if self._step.loss is None else tensor_of(flat.fetched[self._step.loss], tensors)
        return [passed, tf.cast(tf.reshape(loss, []), tf.float64)]
