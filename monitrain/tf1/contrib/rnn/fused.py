"""Layers that take a whole time-major sequence at once."""

import abc
from typing import Any

import tensorflow as tf

from monitrain.tf1.contrib.rnn.parts import LSTMStateTuple, skip_autograph

v1 = tf.compat.v1


class FusedRNNCell(abc.ABC):
    @abc.abstractmethod
    def __call__(
        self,
        inputs: Any,
        initial_state: Any = None,
        dtype: Any = None,
        sequence_length: Any = None,
        scope: Any = None,
    ) -> tuple[Any, Any]:
        """The outputs and the last state. `inputs` is [time, batch, depth], or a list of steps."""


class FusedRNNCellAdaptor(FusedRNNCell):
    """Runs an ordinary cell over the sequence."""

    def __init__(self, cell: Any, use_dynamic_rnn: bool = False) -> None:
        self._cell, self._dynamic = cell, use_dynamic_rnn

    def __call__(
        self,
        inputs: Any,
        initial_state: Any = None,
        dtype: Any = None,
        sequence_length: Any = None,
        scope: Any = None,
    ) -> tuple[Any, Any]:
        start = {"initial_state": initial_state, "dtype": dtype, "scope": scope}
        steps = tf.stack(inputs)
        if self._dynamic:
            outputs, state = v1.nn.dynamic_rnn(
                self._cell, steps, sequence_length, time_major=True, **start
            )
        else:
            outputs, state = v1.nn.static_rnn(
                self._cell, tf.unstack(steps), sequence_length=sequence_length, **start
            )
        return _shaped_like(inputs, tf.stack(outputs)), state


class TimeReversedFusedRNN(FusedRNNCell):
    """Runs a fused cell from the end of each sequence to its start."""

    def __init__(self, cell: Any) -> None:
        self._cell = cell

    def __call__(
        self,
        inputs: Any,
        initial_state: Any = None,
        dtype: Any = None,
        sequence_length: Any = None,
        scope: Any = None,
    ) -> tuple[Any, Any]:
        def reverse(steps: Any) -> Any:
            if sequence_length is None:
                return steps[::-1]
            return _shaped_like(steps, tf.reverse_sequence(tf.stack(steps), sequence_length, 0, 1))

        outputs, state = self._cell(
            reverse(inputs),
            initial_state=initial_state,
            dtype=dtype,
            sequence_length=sequence_length,
            scope=scope,
        )
        return reverse(outputs), state


class LSTMBlockFusedCell(v1.layers.Layer):  # type: ignore[name-defined]
    """An LSTM over the sequence as one op."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        cell_clip: float | None = None,
        use_peephole: bool = False,
        reuse: Any = None,
        dtype: Any = None,
        name: str = "lstm_fused_cell",
    ) -> None:
        super().__init__(_reuse=reuse, name=name, dtype=dtype)
        self.num_units, self._forget_bias, self._peephole = num_units, forget_bias, use_peephole
        self._cell_clip = -1 if cell_clip is None else cell_clip

    def build(self, input_shape: Any) -> None:
        units = self.num_units
        self._kernel = self.add_weight("kernel", [int(input_shape[2]) + units, 4 * units])
        self._bias = self.add_weight("bias", [4 * units], initializer=v1.zeros_initializer())
        gates = "ifo" if self._peephole else ""
        self._peepholes = [self.add_weight(f"w_{gate}_diag", [units]) for gate in gates]
        self.built = True

    @skip_autograph
    def call(
        self, inputs: Any, initial_state: Any = None, dtype: Any = None, sequence_length: Any = None
    ) -> tuple[Any, Any]:
        time, batch = tf.shape(inputs)[0], tf.shape(inputs)[1]
        zeros = tf.zeros([batch, self.num_units], inputs.dtype)
        first = (zeros, zeros) if initial_state is None else initial_state
        lengths = tf.fill([batch], time) if sequence_length is None else sequence_length
        lengths = tf.cast(lengths, tf.int32)
        wci, wcf, wco = self._peepholes or [tf.zeros([self.num_units], inputs.dtype)] * 3
        result = tf.raw_ops.BlockLSTM(
            seq_len_max=tf.cast(tf.reduce_max(lengths), tf.int64),
            x=inputs,
            cs_prev=first[0],
            h_prev=first[1],
            w=self._kernel,
            wci=wci,
            wcf=wcf,
            wco=wco,
            b=self._bias,
            forget_bias=self._forget_bias,
            cell_clip=self._cell_clip,
            use_peephole=self._peephole,
        )
        ends = tf.stack([lengths, tf.range(batch)], 1)
        last = [
            tf.ensure_shape(tf.gather_nd(tf.concat([[start], steps], 0), ends), steps.shape[1:])
            for start, steps in zip(first, (result.cs, result.h), strict=True)
        ]
        within = tf.transpose(tf.sequence_mask(lengths, time, inputs.dtype))
        return result.h * within[..., None], LSTMStateTuple(*last)


def _shaped_like(inputs: Any, steps: Any) -> Any:
    return tf.unstack(steps) if isinstance(inputs, list) else steps
